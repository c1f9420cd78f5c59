"""Whether two models turn text into the same ids, and stop and chat alike, in any layouts."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from refold.basics.errors import RefoldError, listed
from refold.containers.documents import Document
from refold.containers.gguf.keys import NAME
from refold.containers.gguf.values import Metadata
from refold.model.model import Model
from refold.storage.blob import Blob
from refold.tensors.notes import Notes
from refold.tokenizers import aspects, keys
from refold.tokenizers.from_files import read_files, refusing_damage
from refold.tokenizers.from_gguf import read_gguf
from refold.tokenizers.side_files import has_tokenizer, is_tokenizer_file
from refold.tokenizers.special_ids import IDS
from refold.tokenizers.tokenizer import Tokenizer

_CONVERSATION = "conv_template"  # MLC's chat format, which is not Jinja
_PART_BYTES = 2**20


class Difference(NamedTuple):
    key: str  # such as "tokenizer.vocabulary"
    a: Any
    b: Any


@dataclass
class TokenizerComparison:
    differences: list[Difference] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)  # such as "merges"
    unstated: list[str] = field(default_factory=list)  # sentences, to be shown as warnings


class _Source(NamedTuple):
    """All that a model's tokenizer is made from. A GGUF's keys come before any files."""

    metadata: Metadata
    files: Mapping[str, Blob]
    config: Document

    @property
    def present(self) -> bool:
        return bool(self.metadata) or has_tokenizer(self.files)


def compare_tokenizers(a: Model, b: Model, without: Collection[str] = ()) -> TokenizerComparison:
    """Compare two models' tokenizers, `without` some aspects.

    What only one of them states is no difference.
    """
    result, sources = TokenizerComparison(), {"A": _source(a), "B": _source(b)}
    lacking = [side for side, source in sources.items() if not source.present]
    if lacking:
        result.unstated += [f"{lacking[0]} has no tokenizer."] if len(lacking) == 1 else []
    elif _same_bytes(*sources.values()):
        result.compared += aspects.ASPECTS
    else:
        _compare_sources(sources, without, result)
    first, second = ((model.origin.config or {}).get(_CONVERSATION) for model in (a, b))
    if isinstance(first, dict) and isinstance(second, dict) and "chat template" not in without:
        result.compared.append("MLC's chat format")
        result.differences += [
            Difference(f"tokenizer.{_CONVERSATION}.{key}", first.get(key), second.get(key))
            for key in first | second
            if first.get(key) != second.get(key)
        ]
    return result


def _source(model: Model) -> _Source:
    stored = model.origin.metadata
    if stored and keys.TOKENS in stored:
        own = {k: v for k, v in stored.items() if k.startswith(("tokenizer.", keys.KEPT, NAME))}
        return _Source(own, {}, {})
    text_config = model.config.get("text_config")
    config = model.config | (text_config if isinstance(text_config, dict) else {})
    wanted = ("model_type", "vocab_size", *(f"{kind}_token_id" for kind in IDS))
    stated = {key: config.get(key) for key in wanted if key not in model.guessed}
    files = {name: blob for name, blob in model.files.items() if is_tokenizer_file(name)}
    return _Source({}, files, stated)


def _same_bytes(a: _Source, b: _Source) -> bool:
    return (a.metadata, a.files.keys(), a.config) == (
        b.metadata,
        b.files.keys(),
        b.config,
    ) and not _unequal_files(a.files, b.files)


def _unequal_files(a: Mapping[str, Blob], b: Mapping[str, Blob]) -> list[str]:
    def equal(first: Blob, second: Blob) -> bool:
        parts = ((n, min(_PART_BYTES, first.size - n)) for n in range(0, first.size, _PART_BYTES))
        return first.size == second.size and all(first.read(*p) == second.read(*p) for p in parts)

    return [name for name in a if name in b and not equal(a[name], b[name])]


def _compare_sources(
    sources: Mapping[str, _Source], without: Collection[str], result: TokenizerComparison
) -> None:
    a, b = sources.values()
    try:
        with refusing_damage():
            findings = [f for f in aspects.compare(_read(a, b), _read(b, a)) if f[0] not in without]
    except RefoldError as error:
        cause = str(error).partition(" To leave the tokenizer out")[0]
        result.unstated.append(f"The tokenizers could not be compared by their meaning: {cause}")
        if without:  # bytes do not show which aspect they belong to
            return
        stored = [key for key in a.metadata if b.metadata and key != NAME]
        unequal = [key for key in stored if a.metadata[key] != b.metadata.get(key)]
        result.differences += [
            Difference(f"tokenizer.{name.removeprefix('tokenizer.')}", "these bytes", "others")
            for name in (*unequal, *_unequal_files(a.files, b.files))
        ]
        return
    for aspect, found in findings:
        if not found or any(isinstance(finding, tuple) for finding in found):
            result.compared.append(aspect)
        for finding in found:
            if isinstance(finding, str):
                result.unstated.append(finding)
            else:
                result.differences.append(Difference(f"tokenizer.{finding[0]}", *finding[1:]))


def _read(source: _Source, other: _Source) -> Tokenizer:
    if source.metadata:
        return read_gguf(source.metadata)
    rows = source.config.get("vocab_size")
    if type(rows) is not int or not 0 < rows <= keys.MOST_TOKENS:
        listed_in_gguf = other.metadata[keys.TOKENS].items if other.metadata else None
        rows = listed_in_gguf[1] if listed_in_gguf else None
    if tokenizer := read_files(source.files, source.config, rows, Notes()):
        return tokenizer
    raise RefoldError(f"refold cannot read a vocabulary from {listed(source.files)}.")
