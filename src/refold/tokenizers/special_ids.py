"""The ids of the tokens that start, end and pad a text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from refold.containers.documents import Document
from refold.containers.gguf.values import Kind, Metadata, scalar
from refold.tokenizers.keys import TOKENS, array

IDS = {  # by the word that transformers puts before `_token`
    "bos": "tokenizer.ggml.bos_token_id",
    "eos": "tokenizer.ggml.eos_token_id",
    "unk": "tokenizer.ggml.unknown_token_id",
    "sep": "tokenizer.ggml.seperator_token_id",  # llama.cpp's spelling
    "pad": "tokenizer.ggml.padding_token_id",
    "mask": "tokenizer.ggml.mask_token_id",
}
ALL_ENDS = "tokenizer.ggml.eos_token_ids"  # Ollama's key
_ANY = 2**31  # a size that bounds no id

# llama.cpp ignores Ollama's list. It stops at the tokens under these keys, and at some by name.
_OTHER_ENDS = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
_INFILL_ENDS = tuple(f"tokenizer.ggml.fim_{kind}_token_id" for kind in ("pad", "rep", "sep"))
_STOP_NAMES = {
    *("</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "<turn|>", "<|tool_response>"),
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
_INFILL_NAMES = re.compile(r"<.?fim.(prefix|begin).?>|\u2581?<PRE>|<\|(code_)?prefix\|>")


def valid_ids(stated: Any, size: int) -> list[int]:
    """List the ids below `size` of a config's value, which is one id, a list of them or none."""
    listed = stated if isinstance(stated, list) else [stated]
    return [number for number in listed if type(number) is int and 0 <= number < size]


def stored_ids(metadata: Metadata, size: int) -> dict[str, int]:
    return {kind: n for kind, key in IDS.items() for n in valid_ids(scalar(metadata, key), size)}


def config_ids(metadata: Metadata) -> Document:
    """Return a config's ids. transformers cannot load one whose padding id has no token."""
    listed = metadata[TOKENS].items if TOKENS in metadata else None
    ids = stored_ids(metadata, listed[1] if listed else _ANY)
    return {f"{kind}_token_id": ids[kind] for kind in ("bos", "eos", "pad") if kind in ids}


def overridden_ids(settings: Mapping[str, Any]) -> Document:
    """Return the keys for `--set eos_token_id` and its like, which win over a tokenizer's word."""
    stated = {key: valid_ids(settings.get(f"{kind}_token_id"), _ANY) for kind, key in IDS.items()}
    ends = stated[IDS["eos"]]
    placed = dict(zip((*_OTHER_ENDS, *_INFILL_ENDS), ends[1:], strict=False))
    more = {ALL_ENDS: ends, **placed} if placed else {}
    return {key: next(iter(numbers), None) for key, numbers in stated.items()} | more


def stops_by_name(token: str) -> bool:
    """Tell whether llama.cpp stops at a token whatever the keys say."""
    return token in _STOP_NAMES


def stop_keys(stops: Sequence[int], tokens: Sequence[str]) -> tuple[Document, list[int]]:
    """Return keys that make llama.cpp stop at further tokens, and the ids that got no key."""
    waiting = [number for number in stops if not stops_by_name(tokens[number])]
    free: tuple[str, ...] = _OTHER_ENDS
    if len(waiting) > len(free) and not any(map(_INFILL_NAMES.fullmatch, tokens)):
        free += _INFILL_ENDS  # without infill, stopping is all that these do
    return dict(zip(free, waiting, strict=False)), waiting[len(free) :]


def end_ids(metadata: Metadata) -> list[int]:
    """List every token that the keys name as an end of text."""
    single = [scalar(metadata, key) for key in (IDS["eos"], *_OTHER_ENDS)]
    listed = array(metadata, ALL_ENDS, Kind.I32, Kind.U32)
    return list(dict.fromkeys(valid_ids([*listed, *single], _ANY)))
