"""The vocabulary of tokenizer.json, of vocab.json with merges.txt, or of vocab.txt."""

import re
from collections.abc import Iterable, Mapping

from refold.basics.errors import RefoldError
from refold.containers.documents import Document, read_json, read_whole, refuse_impostor
from refold.storage.blob import Blob
from refold.tokenizers import pre_tokenizers, stages
from refold.tokenizers.keys import BYTE, CONTROL, MODEL, NONE, NORMAL, UNKNOWN, UNUSED
from refold.tokenizers.tokenizer import Algorithm, Tokenizer, gap
from refold.tokenizers.tokenizer_json import TokenizerJson

WITHOUT = f"To leave the tokenizer out, give --set {MODEL}={NONE}."
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_PRE_OF_CLASS = {
    "GPT2Tokenizer": "gpt-2",
    "CodeGenTokenizer": "phi-2",
    "Qwen2Tokenizer": "qwen2",
    "Qwen3_5Tokenizer": "qwen35",
    "RobertaTokenizer": "roberta-bpe",
}
# What the tokenizer classes of encoders call their tokens, where no file does.
_BERT_NAMES = {
    "bos": "[CLS]",
    "eos": "[SEP]",
    "unk": "[UNK]",
    "sep": "[SEP]",
    "pad": "[PAD]",
    "mask": "[MASK]",
}
_FAIRSEQ_NAMES = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}


def model_type(file: TokenizerJson) -> str:
    """Return the type of the file's model, which old files leave to be told from its fields."""
    model = file.outline["model"]
    told = "Unigram" if "unk_id" in model else "BPE" if "merges" in model else "WordPiece"
    return str(model.get("type", told))


def read_definition(file: TokenizerJson, rows: int, preferred_pre: str | None) -> Tokenizer:
    outline, kind = file.outline, model_type(file)
    model, byte_level = outline["model"], stages.is_byte_level(outline)
    affixed = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if kind == "BPE" and byte_level and not affixed:
        return _byte_level(file, rows, preferred_pre)
    if kind == "BPE" and model.get("byte_fallback") and not affixed:
        tokens, types = by_id(file.batches("vocab"), rows)
        types = _piece_types(tokens, types, model.get("unk_token"))
        return Tokenizer(Algorithm.SENTENCEPIECE, tokens, types, merges=file.merges)
    if kind == "WordPiece" and model.get("continuing_subword_prefix") == "##":
        bert = next((s for s in stages.text_steps(outline) if s["type"] == "BertNormalizer"), {})
        tokenizer = _word_piece(*by_id(file.batches("vocab"), rows))
        tokenizer.ids |= ids_of(tokenizer.tokens, {"unk": model["unk_token"]})
        return with_case(tokenizer, bool(bert.get("lowercase")), bert.get("strip_accents"))
    if kind == "Unigram" and not byte_level:
        return _unigram(file)
    raise RefoldError(
        f"tokenizer.json: llama.cpp has nothing like this {kind:.40} tokenizer. It has byte-level "
        f"BPE, SentencePiece's BPE and Unigram, and BERT's WordPiece. {WITHOUT}"
    )


def _byte_level(file: TokenizerJson, rows: int, preferred_pre: str | None) -> Tokenizer:
    tokens, types = by_id(file.batches("vocab"), rows)
    # Where training gave each token one merge, the merges lead to every token anyway.
    whole_words = bool(file.outline["model"].get("ignore_merges")) or file.merge_count < len(tokens)
    patterns = pre_tokenizers.patterns_of(file.outline.get("pre_tokenizer"))
    pre = pre_tokenizers.recognise(patterns, whole_words, preferred_pre)
    tokenizer = Tokenizer(Algorithm.BYTE_LEVEL, tokens, types, merges=file.merges, pre=pre)
    if (file.outline.get("post_processor") or {}).get("type") == "RobertaProcessing":
        tokenizer.ids = ids_of(tokens, _FAIRSEQ_NAMES)
    return tokenizer


def _unigram(file: TokenizerJson) -> Tokenizer:
    tokens, scores, model = [], [], file.outline["model"]
    for batch in file.batches("vocab"):
        tokens += [token for token, _ in batch]
        scores += [float(score) for _, score in batch]
    unknown = model.get("unk_id")
    types = _piece_types(
        tokens, [NORMAL] * len(tokens), None if unknown is None else tokens[unknown]
    )
    return Tokenizer(
        Algorithm.UNIGRAM,
        tokens,
        types,
        scores,
        trims_spaces=stages.trims_spaces(file.outline),
        character_map=stages.character_map(file.outline),
        ids=ids_of(tokens, _FAIRSEQ_NAMES) | ({} if unknown is None else {"unk": unknown}),
    )


def read_pair(vocabulary: Blob, merges: Blob, rows: int, tokenizer_class: str) -> Tokenizer:
    """Read vocab.json and merges.txt. Only the name of its class says how such a one cuts text."""
    tokens, types = by_id([read_json(vocabulary)], rows)
    lines = read_whole(merges).decode("utf-8-sig").splitlines()
    pairs = [line for line in lines if line and not line.startswith("#version")]
    pre = _PRE_OF_CLASS.get(tokenizer_class)
    tokenizer = Tokenizer(Algorithm.BYTE_LEVEL, tokens, types, merges=lambda: pairs, pre=pre)
    if pre == "roberta-bpe":
        ids = tokenizer.ids = ids_of(tokens, _FAIRSEQ_NAMES)
        tokenizer.starts, tokenizer.ends, tokenizer.separates = [ids["bos"]], [ids["eos"]], True
    return tokenizer


def read_word_list(blob: Blob) -> Tokenizer:
    """Read BERT's vocab.txt."""
    refuse_impostor(blob)
    lines = read_whole(blob).decode("utf-8-sig").removesuffix("\n").split("\n")
    ids = {line.removesuffix("\r"): number for number, line in enumerate(lines)}
    tokenizer = with_case(_word_piece(*by_id([ids], len(lines))), True, None)
    tokenizer.starts, tokenizer.ends = [tokenizer.ids["bos"]], [tokenizer.ids["eos"]]
    return tokenizer


def _word_piece(tokens: list[str], types: list[int]) -> Tokenizer:
    ids = ids_of(tokens, _BERT_NAMES)
    for number in ids.values():
        types[number] = CONTROL
    return Tokenizer(Algorithm.WORD_PIECE, tokens, types, ids=ids, separates=False)


def with_case(tokenizer: Tokenizer, lowercase: bool, strip_accents: object) -> Tokenizer:
    """Set BERT's two switches. Accents go with the capitals unless something says otherwise."""
    tokenizer.lowercase = lowercase
    tokenizer.strips_accents = lowercase if strip_accents is None else bool(strip_accents)
    return tokenizer


def require_room(count: int, rows: int) -> None:
    if count > rows:
        raise RefoldError(
            f"The tokenizer has {count:,} tokens and the model only {rows:,} rows for them, so "
            f"they do not belong together. {WITHOUT}"
        )


def by_id(batches: Iterable[Document], rows: int) -> tuple[list[str], list[int]]:
    """Return the texts and the types of a vocabulary that maps texts to ids."""
    texts: dict[int, str] = {}
    for batch in batches:
        texts.update(zip(batch.values(), batch, strict=True))
    count = max(texts) + 1
    require_room(count, rows)
    tokens = [texts[number] if number in texts else gap(number) for number in range(count)]
    return tokens, [NORMAL if number in texts else UNUSED for number in range(count)]


def ids_of(tokens: list[str], names: Mapping[str, object]) -> dict[str, int]:
    """Look up the names that the vocabulary has."""
    return {k: tokens.index(n) for k, n in names.items() if isinstance(n, str) and n in tokens}


def _piece_types(tokens: list[str], types: list[int], unknown: str | None) -> list[int]:
    return [
        BYTE if _BYTE_TOKEN.fullmatch(token) else UNKNOWN if token == unknown else kind
        for token, kind in zip(tokens, types, strict=True)
    ]
