"""The ids of the tokens that start, end and pad a text."""

from typing import Any

from refold.containers.documents import Document
from refold.containers.gguf.values import Kind, Metadata, scalar
from refold.job import Job
from refold.model.config import Config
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
_OTHER_ENDS = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")


def valid_ids(stated: Any, size: int) -> list[int]:
    """A config gives one id, a list of them, or none."""
    listed = stated if isinstance(stated, list) else [stated]
    return [number for number in listed if type(number) is int and 0 <= number < size]


def stored_ids(metadata: Metadata, size: int) -> dict[str, int]:
    return {kind: n for kind, key in IDS.items() for n in valid_ids(scalar(metadata, key), size)}


def config_ids(metadata: Metadata) -> Config:
    """transformers cannot load a config whose padding id lies outside the vocabulary."""
    listed = metadata[TOKENS].items if TOKENS in metadata else None
    ids = stored_ids(metadata, listed[1] if listed else _ANY)
    return {f"{kind}_token_id": ids[kind] for kind in ("bos", "eos", "pad") if kind in ids}


def overridden_ids(job: Job) -> Document:
    """`--set eos_token_id` and its like, which win over what a tokenizer says."""
    stated = {key: job.options.set.get(f"{kind}_token_id") for kind, key in IDS.items()}
    return {key: next(iter(valid_ids(value, _ANY)), None) for key, value in stated.items()}


def end_ids(metadata: Metadata) -> list[int]:
    """Every token that stops generation."""
    single = [scalar(metadata, key) for key in (IDS["eos"], *_OTHER_ENDS)]
    listed = array(metadata, ALL_ENDS, Kind.I32, Kind.U32)
    return list(dict.fromkeys(valid_ids([*listed, *single], _ANY)))
