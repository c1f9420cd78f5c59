"""The vocabulary of tokenizer.json, or of vocab.json with merges.txt."""

import json
import re
from collections.abc import Mapping
from typing import Any

from refold.containers.documents import Document, parse_json, read_json, read_whole
from refold.errors import RefoldError
from refold.storage.blob import Blob
from refold.tokenizers import pre_tokenizers
from refold.tokenizers.keys import BYTE, BYTE_LEVEL, MODEL, NONE, NORMAL, SENTENCEPIECE, UNKNOWN
from refold.tokenizers.pre_tokenizers import steps_of
from refold.tokenizers.vocabulary import Vocabulary, scores_by_merge

WITHOUT = f"To leave the tokenizer out, give --set {MODEL}={NONE}."
_MODEL_START = b',\n  "model": {'
_STEPS = {"added_tokens", "normalizer", "pre_tokenizer", "post_processor", "decoder"}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_PRE_OF_CLASS = {"GPT2Tokenizer": "gpt-2", "CodeGenTokenizer": "phi-2", "Qwen2Tokenizer": "qwen2"}


def read_steps(blob: Blob) -> Document:
    """tokenizer.json without its model, which is nearly all of it, where that comes last."""
    start, found, _ = read_whole(blob).partition(_MODEL_START)
    steps = parse_json(start + b"}", blob) if found else {}
    return steps if steps.keys() >= _STEPS else read_json(blob)


def is_byte_level(definition: Document) -> bool:
    steps = (*steps_of(definition.get("pre_tokenizer")), *steps_of(definition.get("decoder")))
    return any(step["type"] == "ByteLevel" for step in steps)


def adds_space_prefix(definition: Document) -> bool:
    return any(
        step["type"] == "Prepend"
        or (
            step["type"] == "Metaspace"
            and step.get("add_prefix_space", True)
            and step.get("prepend_scheme") != "never"
        )
        for stage in ("normalizer", "pre_tokenizer")
        for step in steps_of(definition.get(stage))
    )


def read_definition(
    blob: Blob, definition: Document, size: int, preferred: str | None
) -> Vocabulary:
    """`definition` is what `read_steps` gave."""
    model = definition.get("model") or json.loads(read_whole(blob))["model"]
    kind, byte_level = model.get("type", "BPE"), is_byte_level(definition)
    if kind != "BPE" or not (byte_level or model.get("byte_fallback")):
        raise RefoldError(
            f"tokenizer.json: this {kind!s:.40} tokenizer is neither byte-level BPE nor "
            f"SentencePiece's, which are the two that refold writes to a GGUF. {WITHOUT}"
        )
    tokens, merges = _by_id(model["vocab"], size), model["merges"]
    joined = bool(merges) and isinstance(merges[0], str)
    if not byte_level:
        pairs = [merge.split(" ") for merge in merges] if joined else merges
        types = [_piece_type(token, model.get("unk_token")) for token in tokens]
        return Vocabulary(SENTENCEPIECE, tokens, types, scores_by_merge(tokens, pairs))
    # Where training gave each token one merge, the merges lead to every token anyway.
    whole_words = bool(model.get("ignore_merges")) or len(merges) < len(tokens)
    patterns = pre_tokenizers.patterns_of(definition.get("pre_tokenizer"))
    return Vocabulary(
        BYTE_LEVEL,
        tokens,
        [NORMAL] * len(tokens),
        merges=merges if joined else list(map(" ".join, merges)),
        pre=pre_tokenizers.recognise(patterns, whole_words, preferred),
    )


def read_pair(vocabulary: Blob, merges: Blob, size: int, tokenizer_class: Any) -> Vocabulary:
    """With no tokenizer.json, only the name of its class says how a tokenizer cuts text."""
    tokens = _by_id(read_json(vocabulary), size)
    lines = read_whole(merges).decode().splitlines()
    return Vocabulary(
        BYTE_LEVEL,
        tokens,
        [NORMAL] * len(tokens),
        merges=[line for line in lines if line and not line.startswith("#version")],
        pre=_PRE_OF_CLASS.get(str(tokenizer_class).removesuffix("Fast")),
    )


def require_room(count: int, size: int) -> None:
    if count > size:
        raise RefoldError(
            f"The tokenizer has {count:,} tokens and the model only {size:,} rows for them, so "
            f"they do not belong together. {WITHOUT}"
        )


def _by_id(ids: Mapping[str, int], size: int) -> list[str | None]:
    count = max(ids.values()) + 1
    require_room(count, size)
    by_id = dict(zip(ids.values(), ids, strict=True))
    return list(map(by_id.get, range(count)))


def _piece_type(token: str | None, unknown: str | None) -> int:
    return BYTE if _BYTE_TOKEN.fullmatch(token or "") else UNKNOWN if token == unknown else NORMAL
