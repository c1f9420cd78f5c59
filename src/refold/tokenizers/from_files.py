"""From the tokenizer files beside a model to a tokenizer."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from refold.basics.errors import RefoldError, TransientError, listed
from refold.containers.documents import Document
from refold.storage.blob import Blob
from refold.tensors.notes import Notes
from refold.tokenizers import hf_files, hf_settings, keys, rank_files, sentencepiece_file, stages
from refold.tokenizers.hf_settings import AddedToken, document, token_text
from refold.tokenizers.special_ids import IDS, valid_ids
from refold.tokenizers.tokenizer import ADDED_SCORE, GAP_SCORE, Algorithm, Tokenizer, gap
from refold.tokenizers.tokenizer_json import TokenizerJson

# llama.cpp stops at, and hides, only control tokens; many releases forget to mark theirs special.
LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
_CLASS_OF_MODEL = {  # transformers' choice where tokenizer_config.json names no class
    "gpt2": "GPT2Tokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "t5": "T5Tokenizer",
}
# What a release's own code puts before a text.
_STARTS_OF_CLASS = {
    "ChatGLMTokenizer": ("[gMASK]", "sop"),
    "ChatGLM4Tokenizer": ("[gMASK]", "<sop>"),
}


@contextmanager
def refusing_damage() -> Iterator[None]:
    """Turn what goes wrong with oddly shaped files into one message."""
    try:
        yield
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise RefoldError(
            f"The tokenizer's files are damaged, or in a form that refold does not know "
            f"({type(error).__name__}: {error!s:.100}). {hf_files.WITHOUT}"
        ) from error


def read_files(
    files: Mapping[str, Blob],
    config: Document,
    rows: int | None,
    notes: Notes,
    preferred_pre: str | None = None,
) -> Tokenizer | None:
    """Return the files' tokenizer, if they have one, with a token for each of `rows`."""
    settings = hf_settings.read_settings(files)
    usual_class = _CLASS_OF_MODEL.get(str(config.get("model_type")))
    kind = str(settings.get("tokenizer_class") or usual_class).removesuffix("Fast")
    definition = TokenizerJson(files["tokenizer.json"]) if "tokenizer.json" in files else None
    outline = definition.outline if definition else {}
    added, bound = (
        list(hf_settings.added_tokens(files, outline, settings)),
        rows or keys.MOST_TOKENS,
    )
    tokenizer = (
        _from_definition(definition, files, added, bound, preferred_pre)
        if definition
        else _from_older_files(files, kind, settings, bound)
    )
    if tokenizer is None:
        return None
    if not tokenizer.scores:
        hf_files.require_room(len(tokenizer.tokens), bound)
    _read_text_handling(tokenizer, outline, kind, settings)
    highest = max((token.number for token in added if token.number < bound), default=0)
    _fill_rows(tokenizer, added, rows or max(len(tokenizer.tokens), highest + 1), notes)
    _read_ids(tokenizer, outline, settings, config)
    _read_frame(tokenizer, outline, settings, notes)
    if not definition and kind in _STARTS_OF_CLASS:
        starts = (text for text in _STARTS_OF_CLASS[kind] if text in tokenizer.tokens)
        tokenizer.starts = list(map(tokenizer.tokens.index, starts))
    size, eos = len(tokenizer.tokens), tokenizer.ids.get("eos")
    tokenizer.stops, tokenizer.generation_stops = read_stops(files, config, eos, size)
    if not tokenizer.generation_stops:
        tokenizer.assumed.add("stop_tokens")
    if not (added or settings):
        tokenizer.assumed.add("added_tokens")
    tokenizer.templates = hf_settings.chat_templates(files, settings)
    return tokenizer


def token_count(files: Mapping[str, Blob]) -> int:
    """Return how many rows the files' tokenizer needs, or 0 if refold can read none."""
    try:
        with refusing_damage():
            tokenizer = read_files(files, {}, None, Notes())
    except TransientError:
        raise
    except RefoldError:
        return 0
    return len(tokenizer.tokens) if tokenizer else 0


def read_stops(
    files: Mapping[str, Blob], config: Document, eos: int | None, size: int
) -> tuple[list[int], list[int]]:
    """Return every id that something calls an end, and those that transformers stops at."""
    configured, generating = (
        valid_ids(source.get("eos_token_id"), size)
        for source in (config, document(files, "generation_config.json"))
    )
    every = dict.fromkeys((*valid_ids(eos, size), *configured, *generating))
    return list(every), generating or configured


def _binary_model(files: Mapping[str, Blob]) -> Blob | None:
    return next((files[name] for name in sorted(files) if name.startswith("tokenizer.model")), None)


def _from_definition(
    definition: TokenizerJson,
    files: Mapping[str, Blob],
    added: list[AddedToken],
    rows: int,
    preferred_pre: str | None,
) -> Tokenizer:
    """Read tokenizer.json, with the true scores of a SentencePiece model that has the same ids."""
    binary, kind = _binary_model(files), hf_files.model_type(definition)
    pieces = kind == "BPE" and not stages.is_byte_level(definition.outline)
    if pieces and binary and not rank_files.is_tiktoken(binary):
        tokenizer = sentencepiece_file.read_sentencepiece(binary)
        if _same_pieces(tokenizer, definition.batches("vocab"), {t.number for t in added}):
            tokenizer.algorithm, tokenizer.merges = Algorithm.SENTENCEPIECE, definition.merges
            return tokenizer
    return hf_files.read_definition(definition, rows, preferred_pre)


def _same_pieces(model: Tokenizer, batches: Iterable[Document], added: set[int]) -> bool:
    return all(
        number in added
        or (
            number < len(model.tokens)
            and (model.tokens[number] == text or model.types[number] != keys.NORMAL)
        )
        for batch in batches
        for text, number in batch.items()
    )


def _from_older_files(
    files: Mapping[str, Blob], tokenizer_class: str, settings: Document, rows: int
) -> Tokenizer | None:
    binary = _binary_model(files)
    if binary and tokenizer_class == "ChatGLMTokenizer":
        return sentencepiece_file.read_chatglm(binary)
    if binary and tokenizer_class == "ChatGLM4Tokenizer":
        return rank_files.read_glm_4(binary)
    if binary and not rank_files.is_tiktoken(binary):
        return sentencepiece_file.read_sentencepiece(binary)
    if "tekken.json" in files:
        return rank_files.read_tekken(files["tekken.json"], rows)
    if "vocab.json" in files and "merges.txt" in files:
        return hf_files.read_pair(files["vocab.json"], files["merges.txt"], rows, tokenizer_class)
    if "vocab.txt" in files:
        return hf_files.read_word_list(files["vocab.txt"])
    if "tiktoken.model" in files:
        return rank_files.read_kimi(files["tiktoken.model"])
    if "qwen.tiktoken" in files:
        return rank_files.read_qwen(files["qwen.tiktoken"])
    if "sentencepiece.bpe.model" in files and tokenizer_class == "XLMRobertaTokenizer":
        return sentencepiece_file.read_xlm_roberta(files["sentencepiece.bpe.model"])
    if "spiece.model" in files and tokenizer_class == "T5Tokenizer":
        sentinels = min(settings.get("extra_ids", 100), rows)
        return sentencepiece_file.read_t5(files["spiece.model"], sentinels)
    return rank_files.read_llama_3(binary) if binary else None


def _read_text_handling(
    tokenizer: Tokenizer, outline: Document, tokenizer_class: str, settings: Document
) -> None:
    """Take the stages from tokenizer.json, unless the settings make transformers build others."""
    contradicted = False
    if tokenizer.algorithm == Algorithm.WORD_PIECE:
        before = (tokenizer.lowercase, tokenizer.strips_accents)
        if isinstance(lowercase := settings.get("do_lower_case"), bool):
            hf_files.with_case(tokenizer, lowercase, settings.get("strip_accents"))
        contradicted = before != (tokenizer.lowercase, tokenizer.strips_accents)
    elif tokenizer.algorithm != Algorithm.BYTE_LEVEL:
        defined = stages.adds_space_prefix(outline) if outline else tokenizer.space_prefix
        usual = defined and not tokenizer_class.startswith("GemmaTokenizer")
        stated = settings.get("add_prefix_space")
        tokenizer.space_prefix = stated if isinstance(stated, bool) else usual
        contradicted = tokenizer.space_prefix != defined
        legacy = settings.get("legacy") is not False and keys.USER_DEFINED not in tokenizer.types
        tokenizer.prefixes_every_part = stages.prefixes_every_part(outline) if outline else legacy
    if outline and not contradicted:
        tokenizer.stages = {stage: outline.get(stage) for stage in stages.TEXT_STAGES}


def _fill_rows(tokenizer: Tokenizer, added: list[AddedToken], rows: int, notes: Notes) -> None:
    """Put the added tokens in their places, and cut or pad the vocabulary to `rows`."""
    tokens, types, scores = tokenizer.tokens, tokenizer.types, tokenizer.scores
    beyond, scored = dict.fromkeys(tokens[rows:]), bool(scores)
    tokens += map(gap, range(len(tokens), rows))
    types += [keys.UNUSED] * (rows - len(types))
    scores += [GAP_SCORE] * (rows - len(scores)) if scored else []
    del tokens[rows:], types[rows:], scores[rows:]
    for number, text, special, edges, binding in added:
        if not 0 <= number < rows:
            beyond[text] = None
            continue
        tokenizer.edges.pop(number, None)
        tokenizer.edges |= {number: list(edges)} if edges else {}
        if binding or types[number] not in (keys.CONTROL, keys.UNKNOWN):
            # Unigram scores a piece that it does not know by the worst one that it does.
            if scored and (tokenizer.algorithm != Algorithm.UNIGRAM or tokens[number] != text):
                scores[number] = ADDED_SCORE
            control = special or LOOKS_SPECIAL.fullmatch(text)
            tokens[number], types[number] = text, keys.CONTROL if control else keys.USER_DEFINED
    if beyond:
        notes.add("warning", f"Left out tokens that the model has no row for: {listed(beyond)}")


def _read_ids(
    tokenizer: Tokenizer, outline: Document, settings: Document, config: Document
) -> None:
    """Name the special tokens: by the tokenizer's word, then the config's, then the usual way."""
    names = {kind: token_text(settings.get(f"{kind}_token")) for kind in IDS}
    if tokenizer.algorithm == Algorithm.WORD_PIECE:  # its config often has RoBERTa's ids
        names |= {"bos": token_text(settings.get("cls_token")), "eos": names["sep"]}
        config = {}
    named, usual = hf_files.ids_of(tokenizer.tokens, names), tokenizer.ids
    listed_as_added = {token["id"] for token in outline.get("added_tokens") or ()}
    tokenizer.ids, size = {}, len(tokenizer.tokens)
    for kind in IDS:
        configured = valid_ids(config.get(f"{kind}_token_id"), size)
        choices = [
            *valid_ids(named.get(kind), size),
            *configured,
            *valid_ids(usual.get(kind), size),
        ]
        tokenizer.ids |= {kind: choices[0]} if choices else {}
        if kind not in named:
            tokenizer.assumed.add(f"{kind}_token")
            continue
        if tokenizer.types[named[kind]] == keys.NORMAL:
            tokenizer.types[named[kind]] = keys.CONTROL
        if configured and named[kind] not in listed_as_added:  # llama.cpp's converter takes this
            tokenizer.second_opinions[f"{kind}_token"] = configured[0]


def _read_frame(tokenizer: Tokenizer, outline: Document, settings: Document, notes: Notes) -> None:
    """Find the tokens that go around a text. A post-processor's win, as they do in transformers."""
    frame, ids = stages.frame_of(outline.get("post_processor")), tokenizer.ids
    found = []
    for side, kind in enumerate(("bos", "eos")):
        key = f"add_{kind}_token"
        stated = settings[key] if isinstance(settings.get(key), bool) else None
        if frame:
            numbers = valid_ids([frame.starts, frame.ends][side], len(tokenizer.tokens))
            ids |= {kind: numbers[0]} if len(numbers) == 1 and kind not in ids else {}
        else:
            usual = not outline and bool([tokenizer.starts, tokenizer.ends][side])
            numbers = [ids[kind]] if kind in ids and (usual if stated is None else stated) else []
        if stated is not None:
            tokenizer.second_opinions[key] = stated
        elif not outline:
            tokenizer.assumed.add(key)
        if frame and stated not in (None, bool(numbers)):
            text = f"tokenizer.json contradicts {key} in tokenizer_config.json, and was followed."
            notes.add("warning", text)
        found.append(numbers)
    tokenizer.starts, tokenizer.ends = found
    if frame and tokenizer.ends:
        tokenizer.separates = frame.separates
    if tokenizer.separates and tokenizer.ends:
        ids.setdefault("sep", tokenizer.ends[-1])
