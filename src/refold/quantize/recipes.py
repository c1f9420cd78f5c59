"""The forms of `--precision` that come from llama.cpp: another GGUF, and `pattern=type` lines."""

import glob
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from refold.basics.errors import RefoldError, listed
from refold.containers.gguf.file import Gguf
from refold.containers.gguf.keys import FILE_TYPE
from refold.containers.gguf.values import scalar
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.quantize.ggml_matrices import fall_back, ggml_codec, holds_weights, is_weight_matrix
from refold.quantize.precision_rules import MOST_RULES, VERSION
from refold.tensors.codec import Codec, float_named
from refold.tensors.notes import Notes

_MATRIX_KEY = "quantize.imatrix.file"


class Recipe(ABC):
    """Types by the names of a GGUF's tensors. It stands in for a precision map."""

    file_type: int | None = None

    def __init__(self, file: str) -> None:
        self.file = file
        self._chosen: dict[str, Codec] = {}

    @abstractmethod
    def _find_type(self, entry: Entry) -> Codec | None: ...

    @abstractmethod
    def check(self, matrices: Sequence[Entry], job: Job) -> None:
        """Refuse or warn of whatever does not suit this job's weight matrices."""

    def choose(self, entry: Entry) -> Codec | None:
        codec = self._find_type(entry) if holds_weights(entry.tensor.codec) else None
        if codec is not None:
            self._chosen[entry.name] = codec
        return codec

    def choose_fixed(self, entry: Entry, usual: Codec) -> Codec:
        return usual

    def estimates_importance(self, entry: Entry) -> bool:
        return False

    def require_all_used(self, notes: Notes) -> None:
        if not self._chosen:
            raise RefoldError(
                f"{self.file}: gives a type to none of the weight matrices, which --dry-run lists."
            )

    def document(self) -> dict[str, Any]:
        """Return a precision map that makes the choices so far."""
        names: dict[str, list[str]] = {}
        for name, codec in self._chosen.items():
            names.setdefault(codec.name.lower(), []).append(glob.escape(name))
        return {"version": VERSION, "rules": [{"type": k, "name": v} for k, v in names.items()]}


class CopiedTypes(Recipe):
    """The type that each tensor has in another GGUF."""

    def __init__(self, file: str, gguf: Gguf) -> None:
        super().__init__(file)
        self._types = {n: t.codec for n, t in gguf.tensors.items() if holds_weights(t.codec)}
        self._had_matrix = _MATRIX_KEY in gguf.metadata
        stated = scalar(gguf.metadata, FILE_TYPE)
        self.file_type = stated if type(stated) is int and 0 <= stated < 2**32 else None

    def _find_type(self, entry: Entry) -> Codec | None:
        return self._types.get(entry.name)

    def choose_fixed(self, entry: Entry, usual: Codec) -> Codec:
        return self._types.get(entry.name, usual) if holds_weights(entry.tensor.codec) else usual

    def check(self, matrices: Sequence[Entry], job: Job) -> None:
        names = [entry.name for entry in matrices if holds_weights(entry.tensor.codec)]
        lacking = [name for name in names if name not in self._types]
        if lacking and not job.options.quant:
            raise RefoldError(
                f"{self.file}: has no {listed(lacking, 3)}, so it may be of another model. "
                "To give those a preset's types, add --quant."
            )
        for name in lacking:
            job.notes.add("warning", f"Not in {self.file}, and so left to --quant", name)
        own = set(names)
        for name in (n for n, codec in self._types.items() if codec.quantized and n not in own):
            job.notes.add("warning", f"{self.file} has matrices that this model lacks", name)
        if self._had_matrix and not job.has_importance:
            text = "was made with an importance matrix. For its quality, give --imatrix too."
            job.notes.add("warning", f"{self.file} {text}")


class _Line(NamedTuple):
    text: str
    pattern: re.Pattern[str]
    codec: Codec


class TypePatterns(Recipe):
    """llama-quantize's `--tensor-type-file`: the first pattern that a name holds decides."""

    def __init__(self, file: str, words: Sequence[str]) -> None:
        super().__init__(file)
        if len(words) > MOST_RULES:
            raise RefoldError(f"{file}: has more than the limit of {MOST_RULES:,} patterns.")
        self._lines = [_parse_line(word, file) for word in words]
        self._found: dict[str, _Line | None] = {}
        self._fallbacks = Notes()

    def _find_type(self, entry: Entry) -> Codec | None:
        if entry.name not in self._found and is_weight_matrix(entry):
            matching = (line for line in self._lines if line.pattern.search(entry.name))
            self._found[entry.name] = next(matching, None)
        line = self._found.get(entry.name)
        return fall_back(entry, line.codec, self._fallbacks) if line else None

    def check(self, matrices: Sequence[Entry], job: Job) -> None:
        if float_named(job.options.quant):
            raise RefoldError(
                f"{self.file}: llama-quantize ignores patterns under {job.options.quant}. To apply "
                f"them to a file in floats, give --dtype {job.options.quant} in place of --quant."
            )

    def require_all_used(self, notes: Notes) -> None:
        """Only warn of idle patterns, since one file serves models of many kinds."""
        notes.include(self._fallbacks)
        used = set(self._found.values())
        for line in (line for line in self._lines if line not in used):
            notes.add("warning", f"{self.file} has lines that decide no tensor's type", line.text)


def pattern_words(text: str) -> list[str]:
    """Return the words of a text, without comments, if it starts with a `pattern=type`."""
    lines = (line for line in text.splitlines() if not line.lstrip().startswith("#"))
    words = [word for line in lines for word in line.split()]
    starts_so = words and ("=" in words[0] or words[0].startswith("--tensor-type"))
    return words if starts_so and not words[0].startswith("{") else []


def _parse_line(word: str, file: str) -> _Line:
    pattern, _, kind = word.partition("=")
    where = f"{file}: {word:.80}"
    if not pattern or not kind:
        raise RefoldError(f"{where} is not a pattern=type, such as attn_v=q6_k, with no spaces.")
    if "[[" in pattern:
        raise RefoldError(f"{where} has a POSIX class. Write it as a range, such as [0-9].")
    try:
        return _Line(word, re.compile(pattern.lower()), ggml_codec(kind))
    except (re.error, RecursionError, OverflowError) as error:
        raise RefoldError(f"{where} is not a regular expression ({error}).") from error
    except RefoldError as error:
        raise RefoldError(f"{where}: {error}") from error
