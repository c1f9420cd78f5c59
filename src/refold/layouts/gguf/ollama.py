"""Reading a GGUF that Ollama's own converter wrote, and keeping its form in a copy."""

import re
from dataclasses import dataclass, replace

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.containers.gguf.file import Gguf
from refold.containers.gguf.keys import ARCHITECTURE, all_typed
from refold.containers.gguf.values import Metadata, scalar
from refold.spellings.gguf.architectures import own_keys
from refold.spellings.ollama import TOWER_NAMES, VARIANTS, Variant
from refold.tensors.tensor import Tensors

_OF_THE_TOWERS = re.compile(r"(vision|audio|mm)\..*|.*_token_(id|index)|spatial_merge_size")
_PRE, _MODEL = "tokenizer.ggml.pre", "tokenizer.ggml.model"


@dataclass(frozen=True)
class OllamaFile:
    stored: Gguf
    variant: Variant
    keys: Document  # of its architecture. Ollama writes 0 for what a config does not state
    restated: Gguf  # its language model as llama.cpp has it
    towers: Tensors


def find_ollama_file(gguf: Gguf) -> OllamaFile | None:
    """Return a file in both forms, if it is Ollama's and llama.cpp would not load it."""
    name = str(scalar(gguf.metadata, ARCHITECTURE))
    if (variant := VARIANTS.get(name)) is None:
        return None
    stated = own_keys(gguf.metadata)
    towers = {n: tensor for n, tensor in gguf.tensors.items() if n.startswith(TOWER_NAMES)}
    marked = any(mark in stated or mark in gguf.tensors for mark in variant.marks)
    if not (towers or marked or variant.architecture):
        return None
    keys = {key: value for key, value in stated.items() if value or isinstance(value, bool)}
    language = {n: tensor for n, tensor in gguf.tensors.items() if n not in towers}
    try:
        derived = variant.derive(keys, language)
    except (TypeError, ValueError, LookupError) as error:
        raise RefoldError(f"The GGUF's keys do not fit together ({error!r:.80}).") from error
    metadata = _restate_keys(gguf.metadata, variant, keys, derived)
    tensors = {_rename(n, variant): tensor for n, tensor in language.items()}
    return OllamaFile(
        gguf, variant, keys, replace(gguf, metadata=metadata, tensors=tensors), towers
    )


def _restate_keys(
    stored: Metadata, variant: Variant, keys: Document, derived: Document
) -> Metadata:
    old = str(scalar(stored, ARCHITECTURE))
    new = variant.architecture or old
    metadata = {key: value for key, value in stored.items() if not key.startswith(f"{old}.")}
    for key, value in keys.items():
        is_neutral = key in variant.neutral and variant.neutral[key] == value
        if (name := variant.keys.get(key, key)) and not (
            is_neutral or _OF_THE_TOWERS.fullmatch(key)
        ):
            metadata[f"{new}.{name}"] = stored[f"{old}.{key}"]
    if variant.pre_tokenizer and scalar(stored, _PRE) == "default":
        metadata |= all_typed({_PRE: variant.pre_tokenizer})
    if variant.tokenizer and scalar(stored, _MODEL) == "llama":
        metadata |= all_typed({_MODEL: variant.tokenizer})
    return metadata | all_typed({ARCHITECTURE: new}) | all_typed(derived, f"{new}.")


def _rename(name: str, variant: Variant) -> str:
    ends = ((old, new) for old, new in variant.names.items() if name.endswith(old))
    return next((name.removesuffix(old) + new for old, new in ends), name)


def in_ollamas_form(written: Gguf, source: OllamaFile) -> Gguf:
    """Return a copy of the restated file with the source's own keys, names and order."""
    before = source.restated.metadata
    changed = {
        key: value for key, value in written.metadata.items() if before.get(key) is not value
    }
    gone = before.keys() - written.metadata.keys()
    metadata = {k: v for k, v in source.stored.metadata.items() if k not in gone} | changed
    names = {_rename(name, source.variant): name for name in source.stored.tensors}
    tensors = {old: written.tensors[new] for new, old in names.items() if new in written.tensors}
    return replace(written, metadata=metadata, tensors=tensors)
