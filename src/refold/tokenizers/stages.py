"""The stages of tokenizer.json around its model: what they say, and the usual ones to write."""

import re
from base64 import b64decode, b64encode
from typing import Any, NamedTuple

from refold.containers.documents import Document
from refold.tokenizers import pre_tokenizers
from refold.tokenizers.keys import CONTROL, SPACE, USER_DEFINED
from refold.tokenizers.pre_tokenizers import steps_of
from refold.tokenizers.tokenizer import Algorithm, Tokenizer

TEXT_STAGES = ("normalizer", "pre_tokenizer")
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_SPACE_RUN = {"Regex": " {2,}"}
# With this, Metaspace adds its prefix even before a space, as SentencePiece does.
_DOUBLE_SPACE = {"type": "Replace", "pattern": {"Regex": rf"\A{SPACE}"}, "content": 2 * SPACE}


class Frame(NamedTuple):
    """The ids that a post-processor puts around a text."""

    starts: list[int]
    ends: list[int]
    separates: bool


def text_steps(stages: Document) -> list[Document]:
    return [step for stage in TEXT_STAGES for step in steps_of(stages.get(stage))]


def is_byte_level(outline: Document) -> bool:
    steps = (*steps_of(outline.get("pre_tokenizer")), *steps_of(outline.get("decoder")))
    return any(step["type"] == "ByteLevel" for step in steps)


def adds_space_prefix(stages: Document) -> bool:
    return any(
        step["type"] == "Prepend"
        or (
            step["type"] == "Metaspace"
            and step.get("add_prefix_space", True)
            and step.get("prepend_scheme") != "never"
        )
        for step in text_steps(stages)
    )


def prefixes_every_part(stages: Document) -> bool:
    """Return whether the space comes after each special token too, whatever follows."""
    steps = text_steps(stages)
    kinds = {step["type"] for step in steps}  # a Split finds its tokens after the space is added
    return ("Prepend" in kinds or _DOUBLE_SPACE in steps) and "Split" not in kinds


def trims_spaces(stages: Document) -> bool:
    steps = text_steps(stages)
    return any(s["type"] == "WhitespaceSplit" or s.get("pattern") == _SPACE_RUN for s in steps)


def character_map(stages: Document) -> bytes:
    maps = (step.get("precompiled_charsmap") for step in text_steps(stages))
    return b64decode(next(filter(None, maps), ""))


def foreign_steps(tokenizer: Tokenizer) -> list[Document]:
    """List the steps that no other field of the tokenizer stands for, and llama.cpp leaves out."""
    if tokenizer.algorithm == Algorithm.BYTE_LEVEL:
        return steps_of(tokenizer.stages.get("normalizer"))
    known: tuple[str, ...] = ("Prepend", "Metaspace")
    if tokenizer.algorithm == Algorithm.WORD_PIECE:
        known = ("BertNormalizer", "BertPreTokenizer")
    elif tokenizer.algorithm == Algorithm.UNIGRAM:
        known = ("Metaspace", "Precompiled", "WhitespaceSplit", "Strip")
    return [
        step
        for step in text_steps(tokenizer.stages)
        if step["type"] not in known
        and step.get("pattern") not in (_SPACE_RUN, {"String": " "})
        and not (step == _DOUBLE_SPACE or _isolates_added_tokens(step, tokenizer))
    ]


def _isolates_added_tokens(step: Document, tokenizer: Tokenizer) -> bool:
    """Return whether a step only keeps whole those tokens that llama.cpp finds first too."""
    if (step["type"], step.get("behavior"), step.get("invert")) != ("Split", "Isolated", False):
        return False
    typed = zip(tokenizer.tokens, tokenizer.types, strict=True)
    whole = {re.escape(token) for token, kind in typed if kind in (USER_DEFINED, CONTROL)}
    return whole.issuperset(re.split(r"(?<!\\)\|", step["pattern"].get("Regex", "")))


def frame_of(post_processor: Any) -> Frame | None:
    """Return None if no step deals in tokens."""
    for step in steps_of(post_processor):
        if step["type"] in ("RobertaProcessing", "BertProcessing"):
            return Frame([step["cls"][1]], [step["sep"][1]], step["type"] == "RobertaProcessing")
        if step["type"] == "TemplateProcessing":
            single, pair = (_runs(step, step.get(key) or ()) for key in ("single", "pair"))
            between = pair[1] if len(pair) > 2 else []
            return Frame(single[0], single[-1], len(between) > len(single[-1]))
    return None


def _runs(template: Document, pieces: Any) -> list[list[int]]:
    """List the ids before, between and after the texts of a template."""
    runs: list[list[int]] = [[]]
    for piece in pieces:
        if "Sequence" in piece:
            runs.append([])
        else:
            runs[-1] += template["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    return runs


def usual_stages(tokenizer: Tokenizer) -> Document:
    """Return the normalizer and pre-tokenizer that do what llama.cpp does; none if unknown."""
    if tokenizer.algorithm == Algorithm.BYTE_LEVEL:
        cut = pre_tokenizers.find_cut(tokenizer.pre)
        return pre_tokenizers.stages_of(cut) if cut else {}
    if tokenizer.algorithm == Algorithm.WORD_PIECE:
        accents = tokenizer.strips_accents
        normalizer = {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None if accents == tokenizer.lowercase else accents,
            "lowercase": tokenizer.lowercase,
        }
        return {"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}}
    if tokenizer.algorithm == Algorithm.UNIGRAM:
        return _unigram_stages(tokenizer)
    steps = [{"type": "Prepend", "prepend": SPACE}, _MARK_SPACES]
    prefixed = {"type": "Sequence", "normalizers": steps}
    marked = prefixed if tokenizer.space_prefix else _MARK_SPACES
    return {"normalizer": marked, "pre_tokenizer": None}


def _unigram_stages(tokenizer: Tokenizer) -> Document:
    normalizers: list[Document] = []
    cuts = [_metaspace(tokenizer)]
    if table := b64encode(tokenizer.character_map).decode():
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": table})
    if tokenizer.trims_spaces and tokenizer.space_prefix:
        cuts.insert(0, {"type": "WhitespaceSplit"})
    elif tokenizer.trims_spaces:
        normalizers.append({"type": "Replace", "pattern": _SPACE_RUN, "content": " "})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": cuts},
    }


def _metaspace(tokenizer: Tokenizer) -> Document:
    scheme = "always" if tokenizer.space_prefix else "never"
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": True}


def usual_decoder(tokenizer: Tokenizer) -> Document:
    if tokenizer.algorithm == Algorithm.BYTE_LEVEL:
        return pre_tokenizers.byte_level(cuts=True)
    if tokenizer.algorithm == Algorithm.WORD_PIECE:
        return {"type": "WordPiece", "prefix": "##", "cleanup": True}
    if tokenizer.algorithm == Algorithm.UNIGRAM:
        return _metaspace(tokenizer)
    steps: list[Document] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return {"type": "Sequence", "decoders": [*steps, strip] if tokenizer.space_prefix else steps}


def usual_post_processor(tokenizer: Tokenizer) -> Document | None:
    tokens, starts, ends = tokenizer.tokens, tokenizer.starts, tokenizer.ends

    def frame(before: list[int], sequence: str, type_id: int) -> list[Document]:
        marks = [{"SpecialToken": {"id": tokens[n], "type_id": type_id}} for n in (*before, *ends)]
        text = {"Sequence": {"id": sequence, "type_id": type_id}}
        return [*marks[: len(before)], text, *marks[len(before) :]]

    between, second_type = starts, 1
    if tokenizer.separates is not None:  # an encoder's pair has one start
        between = [tokenizer.ids["sep"]] if tokenizer.separates and "sep" in tokenizer.ids else []
        second_type = 0 if tokenizer.separates else 1
    template = {
        "type": "TemplateProcessing",
        "single": frame(starts, "A", 0),
        "pair": frame(starts, "A", 0) + frame(between, "B", second_type),
        "special_tokens": {
            tokens[n]: {"id": tokens[n], "ids": [n], "tokens": [tokens[n]]}
            for n in (*starts, *ends, *between)
        },
    }
    return template if starts or ends else None
