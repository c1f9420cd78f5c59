"""From tokenizer.json's pre-tokenizer to llama.cpp's name for it, and back."""

import re
from typing import Any

from refold.containers.documents import Document
from refold.tokenizers.cuts import (
    CONTRACTION,
    CUTS,
    DIGIT,
    DIGITS,
    GPT_2,
    NEWER_CUTS,
    PUNCTUATION,
    Cut,
)

_BY_NAME = {name: cut for cut in (*CUTS, *NEWER_CUTS) for name in cut.names.split()}
_CODE_POINT = re.compile(r"\\u([0-9a-fA-F]{4})|\\x\{(0?[0-9a-fA-F]{4,5})\}")
_RESPELLINGS = {  # releases write the same pattern in several ways
    "\r": r"\r",
    "\n": r"\n",
    "\t": r"\t",
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": f"(?i:{CONTRACTION})",
    "'(?i:[sdmt]|ll|ve|re)": f"(?i:{CONTRACTION})",
    "'(?:[sdmt]|ll|ve|re)": CONTRACTION,
    r"\p{N}{1}": DIGIT,
    r"\p{N}]?+\p{L}": r"\p{N}]?\p{L}",
    r"\p{N}]++[\r\n]*": r"\p{N}]+[\r\n]*",
    r"|\s*[\r\n]|": r"|\s*[\r\n]+|",
}


def find_cut(name: object) -> Cut | None:
    return _BY_NAME.get(name) if isinstance(name, str) else None


def recognise(
    patterns: tuple[str, ...] | None, whole_words: bool, preferred: str | None
) -> str | None:
    """Return llama.cpp's name for the patterns. `preferred` chooses among names that cut alike."""
    wanted = _respell(patterns)
    known = (*CUTS, *(cut for cut in NEWER_CUTS if cut.names == preferred))
    alike = [c for c in known if wanted and wanted in map(_respell, (c.patterns, c.variant))]
    alike = [cut for cut in alike if cut.whole_words == whole_words] or alike
    names = [name for cut in alike for name in cut.names.split()]
    return preferred if preferred in names else next(iter(names), None)


def _respell(patterns: tuple[str, ...] | None) -> list[str]:
    result = [_CODE_POINT.sub(lambda m: chr(int(m[1] or m[2], 16)), p) for p in patterns or ()]
    for spelling, usual in _RESPELLINGS.items():
        result = [pattern.replace(spelling, usual) for pattern in result]
    return result


def steps_of(stage: Any) -> list[Document]:
    """List the steps of a stage of tokenizer.json, whether it is absent, one step or a sequence."""
    if not stage or stage["type"] != "Sequence":
        return [stage] if stage else []
    [inner] = [value for value in stage.values() if isinstance(value, list)]
    return [step for part in inner for step in steps_of(part)]


def patterns_of(pre_tokenizer: Any) -> tuple[str, ...] | None:
    """Return the pattern that each step cuts by, or None if a step does something else."""
    patterns = []
    for step in steps_of(pre_tokenizer):
        match step:
            case {"type": "Split", "pattern": {"Regex": str(pattern)}} if _keeps_all(step, pattern):
                patterns.append(pattern)
            case {"type": "Digits"}:
                patterns.append(DIGIT if step.get("individual_digits") else DIGITS)
            case {"type": "Punctuation", "behavior": "Contiguous"}:
                patterns.append(f"{PUNCTUATION}+")
            case {"type": "Punctuation", "behavior": "Isolated"}:
                patterns.append(PUNCTUATION)
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [GPT_2] if step.get("use_regex", True) else []
            case _:
                return None
    return tuple(patterns)


def _keeps_all(split: Document, pattern: str) -> bool:
    """Tell whether a split only cuts. Known patterns that end in any space match all of a text."""
    if split["behavior"] == "Removed":
        return bool(split.get("invert")) and pattern.endswith((r"|\s+", r"|\s{1}"))
    return bool(split["behavior"] == "Isolated")


def stages_of(cut: Cut) -> Document:
    """Return the normalizer and the pre-tokenizer of tokenizer.json that make this cut."""
    steps: list[Document] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in cut.patterns
    ]
    if cut.bytes_early or cut.patterns[-1] == GPT_2:
        steps[cut.patterns.index(GPT_2)] = byte_level(cuts=True)
    else:
        steps.append(byte_level(cuts=False))
    return {
        "normalizer": {"type": "NFC"} if cut.composed else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
    }


def byte_level(cuts: bool) -> Document:
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": cuts,
    }
