"""What a name such as `org/Qwen3-30B-A3B-Instruct` says about a model."""

import re
from typing import NamedTuple

from refold.basics.sizes import SIZE_IN_NAMES

HUB = "https://huggingface.co/"
_SIZE = re.compile(r"(?:(\d{1,4})x)?(\d{1,4}(?:\.\d{1,3})?)([kmbt])", re.IGNORECASE)
_ACTIVE_SIZE = re.compile(r"a\d+(\.\d+)?[mb]", re.IGNORECASE)
_VERSION = re.compile(r"v?\d+(\.\d+)*", re.IGNORECASE)
_STORAGE_TYPE = re.compile(r"i?q\d\w*|b?fp?(16|32)", re.IGNORECASE)
_AROUND_A_NAME = re.compile(
    rf"^mmproj-|((^|[-._])([it]?q\d\w*|b?fp?(16|32)|mxfp4\w*|{SIZE_IN_NAMES}))?"
    r"(-\d{5}-of-\d{5})?(\.gguf|\.safetensors|\.nemo)?$",
    re.IGNORECASE,
)
_UNITS = {"T": 1e12, "B": 1e9, "M": 1e6, "K": 1e3}


class Size(NamedTuple):
    parameters: int
    experts: int = 0
    in_experts: int = 0  # the parameters of all routed experts together

    @property
    def label(self) -> str:
        """As llama.cpp has it: a mixture's is its experts times the size with one of them."""
        if not self.experts:
            return _format_count(self.parameters)
        with_one = self.parameters - self.in_experts + self.in_experts // self.experts
        return f"{self.experts}x{_format_count(with_one)}"


class NameParts(NamedTuple):
    size_label: str
    basename: str = ""
    finetune: str = ""
    version: str = ""


def last_part(identifier: str) -> str:
    return identifier.rpartition("/")[2]


def name_in_file_name(file: str) -> str:
    """Return `tuned` for `tuned-Q4_K_M.gguf`, and nothing for a name such as `model.gguf`."""
    name = _AROUND_A_NAME.sub("", file)
    return "" if name.lower() == "model" else name


def title(name: str) -> str:
    """Return it as words: `llama-3.1-8b-instruct` gives `Llama 3.1 8b Instruct`."""
    words = name.replace("-", " ").split()
    return " ".join(
        word.title() if word.islower() and not re.match(r"v?\d", word) else word for word in words
    )


def name_parts(name: str, size: Size) -> NameParts:
    """Split a name at its size. Without one that suits the model, its own gives the label."""
    words = name.split("-")
    at = next((n for n, word in enumerate(words) if n and _is_size(word, size.parameters)), None)
    if at is None:
        return NameParts(size.label)
    end = at + 1 + any(map(_ACTIVE_SIZE.fullmatch, words[at + 1 : at + 2]))
    after = [word for word in words[end:] if not _STORAGE_TYPE.fullmatch(word)]
    return NameParts(
        "-".join(words[at:end]).upper().replace("X", "x"),
        "-".join(words[:at]),
        "-".join(word for word in after if not _VERSION.fullmatch(word)),
        "-".join(filter(_VERSION.fullmatch, after)),
    )


def _is_size(word: str, parameters: int) -> bool:
    """Return whether a word of a name gives the size, and not a context such as `128k`."""
    match = _SIZE.fullmatch(word)
    size = match and int(match[1] or 1) * float(match[2]) * _UNITS[match[3].upper()]
    return bool(size and parameters / 8 <= size <= 2 * parameters)


def _format_count(parameters: int) -> str:
    unit = next((unit for unit, size in _UNITS.items() if parameters > size), "K")
    amount = parameters / _UNITS[unit]
    return f"{amount:.{int(round(amount) < 10)}f}{unit}"
