"""From a GGUF's keys to a tokenizer."""

from functools import partial

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.containers.gguf.keys import NAME, from_json
from refold.containers.gguf.values import Kind, Metadata, scalar
from refold.tokenizers import cuts, keys, pre_tokenizers
from refold.tokenizers.special_ids import ALL_ENDS, IDS, end_ids, stored_ids, valid_ids
from refold.tokenizers.stages import TEXT_STAGES
from refold.tokenizers.tokenizer import Algorithm, Tokenizer

ADDED = (keys.UNKNOWN, keys.CONTROL, keys.USER_DEFINED)
_ALGORITHMS = {
    keys.BYTE_LEVEL: Algorithm.BYTE_LEVEL,
    keys.SENTENCEPIECE: Algorithm.SENTENCEPIECE,
    keys.GEMMA_4: Algorithm.SENTENCEPIECE,
    keys.WORD_PIECE: Algorithm.WORD_PIECE,
    keys.UNIGRAM: Algorithm.UNIGRAM,
}
_USUAL_IDS = {  # llama.cpp's, where the keys are silent
    keys.SENTENCEPIECE: {"unk": 0, "bos": 1, "eos": 2},
    keys.WORD_PIECE: {"bos": 101, "unk": 100, "sep": 102, "pad": 0, "mask": 103},
    keys.UNIGRAM: {"eos": 1, "unk": 2, "pad": 0},
}


def algorithm_of(metadata: Metadata) -> Algorithm | None:
    model = scalar(metadata, keys.MODEL)
    if model == keys.BYTE_LEVEL and scalar(metadata, keys.PRE) in cuts.UNCUT:
        return Algorithm.SENTENCEPIECE
    return _ALGORITHMS.get(model)


def kept_stages(metadata: Metadata) -> Document:
    kept = from_json(metadata, keys.KEPT)
    return {stage: kept.get(stage) for stage in TEXT_STAGES} if kept.keys() & TEXT_STAGES else {}


def read_gguf(metadata: Metadata) -> Tokenizer:
    """Return the tokenizer of a GGUF, without the padding at the end of its vocabulary."""
    model, algorithm = scalar(metadata, keys.MODEL), algorithm_of(metadata)
    if algorithm is None:
        raise RefoldError(f"refold does not know the GGUF's tokenizer, {model!s:.40}.")
    tokenizer = Tokenizer(
        algorithm,
        *read_token_lists(metadata),
        pre=scalar(metadata, keys.PRE),
        space_prefix=bool(scalar(metadata, keys.SPACE_PREFIX, model == keys.SENTENCEPIECE)),
        trims_spaces=bool(scalar(metadata, keys.TRIMS_SPACES)),
        character_map=bytes(
            byte % 256 for byte in keys.array(metadata, keys.CHARACTER_MAP, Kind.U8, Kind.I8)
        ),
        stages=kept_stages(metadata),
        templates=_templates(metadata),
        in_gguf=True,
    )
    if model in (keys.BYTE_LEVEL, keys.GEMMA_4):
        tokenizer.merges = partial(keys.array, metadata, keys.MERGES, Kind.STRING)
        tokenizer.ranked = tokenizer.pre == "kimi-k2"
    if model == keys.WORD_PIECE:
        tokenizer.tokens = list(map(_as_bert_spells, tokenizer.tokens, tokenizer.types))
        tokenizer.lowercase = bool(scalar(metadata, keys.LOWERCASE, True))
        tokenizer.strips_accents = bool(scalar(metadata, keys.STRIP_ACCENTS, tokenizer.lowercase))
    _read_ids(tokenizer, metadata)
    tokenizer.edges = edges_by_name(tokenizer, str(scalar(metadata, NAME, "")))
    _restore(tokenizer, from_json(metadata, keys.KEPT))
    stating = {
        **{f"{kind}_token": key for kind, key in IDS.items()},
        "add_bos_token": keys.ADD_BOS,
        "add_eos_token": keys.ADD_EOS,
        "stop_tokens": ALL_ENDS,
        "space_prefix": keys.SPACE_PREFIX,
        "trims_spaces": keys.TRIMS_SPACES,
        "lowercase": keys.LOWERCASE,
        "strips_accents": keys.STRIP_ACCENTS,
    }
    tokenizer.assumed = {fact for fact, key in stating.items() if key not in metadata}
    return tokenizer


def edges_by_name(tokenizer: Tokenizer, name: str) -> dict[int, list[str]]:
    """Return the tokens that swallow the spaces after them in a GGUF of this name."""
    if not any(mark in name.lower() for mark in keys.STRIPPING_NAMES):
        return {}
    added = (number for number, kind in enumerate(tokenizer.types) if kind in ADDED)
    return {n: ["rstrip"] for n in added if tokenizer.tokens[n] not in keys.NOT_STRIPPING}


def read_token_lists(metadata: Metadata) -> tuple[list[str], list[int], list[float]]:
    """Return the tokens, their types and their scores, without the padding at the end."""
    tokens = keys.array(metadata, keys.TOKENS, Kind.STRING)
    types = keys.array(metadata, keys.TYPES, Kind.I32, Kind.U32)
    scores = keys.array(metadata, keys.SCORES, Kind.F32)
    types, scores = types or [keys.NORMAL] * len(tokens), scores or [0.0] * len(tokens)
    end = len(tokens)
    if min(len(types), len(scores)) < end:
        raise RefoldError("The GGUF is damaged: it has fewer types or scores than tokens.")
    while end and types[end - 1] == keys.UNUSED and tokens[end - 1].startswith("[PAD"):
        end -= 1
    types = [kind if keys.NORMAL <= kind <= keys.BYTE else keys.UNUSED for kind in types[:end]]
    return tokens[:end], types, scores[:end]


def _as_bert_spells(token: str, kind: int) -> str:
    """Mark the continuation of a word in place of its start. Old files leave [unused1] bare."""
    if token.startswith(keys.SPACE) and token[1:] and kind != keys.CONTROL:
        return token[1:]
    bracketed = token.startswith("[") and token.endswith("]")
    return token if kind != keys.NORMAL or bracketed else f"##{token}"


def _read_ids(tokenizer: Tokenizer, metadata: Metadata) -> None:
    model, types = scalar(metadata, keys.MODEL), tokenizer.types
    ids = {kind: n for kind, n in _USUAL_IDS.get(model, {}).items() if n < len(types)}
    ids |= {"unk": types.index(keys.UNKNOWN)} if keys.UNKNOWN in types else {}
    ids |= stored_ids(metadata, len(types))
    cut = pre_tokenizers.find_cut(tokenizer.pre) if model == keys.BYTE_LEVEL else None
    starts = scalar(metadata, keys.ADD_BOS, cut.adds_bos if cut else model == keys.SENTENCEPIECE)
    ends = scalar(metadata, keys.ADD_EOS, model == keys.UNIGRAM)
    tokenizer.separates = scalar(metadata, keys.ADD_SEP) if ends else None
    if model == keys.WORD_PIECE:  # llama.cpp frames these whatever the keys say
        starts, ends, tokenizer.separates = True, True, False
        ids |= {"eos": ids["sep"]} if "sep" in ids else {}
    elif model == keys.UNIGRAM and tokenizer.separates is None:
        tokenizer.separates = "sep" in ids
    tokenizer.ids = ids
    tokenizer.starts = [ids["bos"]] if (starts or model == keys.GEMMA_4) and "bos" in ids else []
    tokenizer.ends = [ids["eos"]] if ends and "eos" in ids else []
    tokenizer.stops = valid_ids(end_ids(metadata), len(types))
    tokenizer.generation_stops = [n for n in tokenizer.stops if n not in tokenizer.ends]


def _restore(tokenizer: Tokenizer, kept: Document) -> None:
    """Put back what refold kept because llama.cpp's keys cannot say it."""
    size = len(tokenizer.tokens)
    tokenizer.starts = valid_ids(kept.get("starts"), size) or tokenizer.starts
    tokenizer.ends = valid_ids(kept.get("ends"), size) or tokenizer.ends
    if isinstance(ids := kept.get("ids"), dict):
        tokenizer.ids |= {kind: n for kind in IDS for n in valid_ids(ids.get(kind), size)}
    if isinstance(edges := kept.get("edges"), dict):
        listed = ((n, names) for n, names in edges.items() if isinstance(names, list))
        tokenizer.edges = {int(number): names for number, names in listed if number.isdecimal()}


def _templates(metadata: Metadata) -> dict[str, str]:
    others = [key for key in metadata if key.startswith(f"{keys.TEMPLATE}.")]
    return {
        key[len(keys.TEMPLATE) + 1 :] or "default": text
        for key in (keys.TEMPLATE, *others)
        if isinstance(text := scalar(metadata, key), str)
    }
