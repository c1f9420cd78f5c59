"""How text is cut before BPE. A GGUF only names the way, and llama.cpp holds the definitions."""

from typing import Any, NamedTuple

from refold.containers.documents import Document

_CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT_2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"


def _by_words(digits: str) -> str:
    return rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+|{digits}|{_SYMBOLS}[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


class Definition(NamedTuple):
    names: str  # llama.cpp's, the usual one first
    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    whole_words: bool = False  # a piece that is a token skips the merges; BOS is then the default
    composed: bool = False  # text is brought to NFC first, by transformers though not by llama.cpp


DEFINITIONS = (
    Definition(
        "llama-bpe llama3 llama-v3 falcon3 pixtral", (_by_words(_THREE_DIGITS),), whole_words=True
    ),
    Definition("smaug-bpe dbrx", (_by_words(_THREE_DIGITS),)),
    Definition("qwen2 deepseek-r1-qwen megrez", (_by_words(_DIGIT),), composed=True),
    Definition("stablelm2 hunyuan", (_by_words(_DIGIT),)),
    Definition("gpt-4o llama4", (_by_case(_THREE_DIGITS, f"(?i:{_CONTRACTION})?"),)),
    Definition("tekken", (_by_case(_DIGIT),), whole_words=True),
    Definition("smollm command-r starcoder refact codeshell minerva-7b", (_DIGIT, _GPT_2)),
    Definition("gpt-2 phi-2 mpt olmo jais", (_GPT_2,)),
    Definition(
        "deepseek-v3",
        (
            _THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
            "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+"
            "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
            "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
        ),
    ),
)
_BY_NAME = {name: definition for definition in DEFINITIONS for name in definition.names.split()}


def named(name: object) -> Definition | None:
    return _BY_NAME.get(name) if isinstance(name, str) else None


def recognise(
    patterns: tuple[str, ...] | None, whole_words: bool, preferred: str | None
) -> str | None:
    """`preferred` settles a choice between names that mean the same."""
    alike = [definition for definition in DEFINITIONS if definition.patterns == patterns]
    best = min(alike, key=lambda definition: definition.whole_words != whole_words, default=None)
    return best and (preferred if preferred in best.names.split() else best.names.split()[0])


def steps_of(stage: Any) -> list[Document]:
    """The steps of a stage of tokenizer.json, whether it is absent, one step or a sequence."""
    if not stage or stage["type"] != "Sequence":
        return [stage] if stage else []
    [inner] = [value for value in stage.values() if isinstance(value, list)]
    return [step for part in inner for step in steps_of(part)]


def patterns_of(pre_tokenizer: Any) -> tuple[str, ...] | None:
    """None if a step is not a cut by a pattern."""
    patterns = []
    for step in steps_of(pre_tokenizer):
        match step:
            case {"type": "Split", "pattern": {"Regex": str(pattern)}} if _keeps_matches(step):
                patterns.append(pattern)
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(_DIGIT)
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [_GPT_2] if step.get("use_regex", True) else []
            case _:
                return None
    return tuple(patterns)


def _keeps_matches(split: Document) -> bool:
    """Removing what does not match is the same, since the known patterns match everything."""
    return (split["behavior"], split.get("invert", False)) in (
        ("Isolated", False),
        ("Removed", True),
    )


def pipeline(definition: Definition) -> Document:
    """The normalizer and the pre-tokenizer of tokenizer.json."""
    *cuts, last = definition.patterns
    cuts += [] if last == _GPT_2 else [last]
    steps = [
        {"type": "Split", "pattern": {"Regex": cut}, "behavior": "Isolated", "invert": False}
        for cut in cuts
    ]
    return {
        "normalizer": {"type": "NFC"} if definition.composed else None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*steps, byte_level(last == _GPT_2)],
        },
    }


def byte_level(cuts: bool) -> Document:
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": cuts,
    }
