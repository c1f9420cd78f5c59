"""A vocabulary as llama.cpp holds it, and the two ways of ordering merges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from refold.containers.documents import Document
from refold.tokenizers.keys import SPACE

_LONGEST_MERGED = 512  # far above any real token, and it bounds the search for splits


@dataclass
class Vocabulary:
    """Lists run by id. A gap is None."""

    model: str
    tokens: list[str | None]
    types: list[int]
    scores: list[float] = field(default_factory=list)  # SentencePiece only
    merges: list[str] = field(default_factory=list)  # byte-level only
    pre: str | None = "default"
    space_prefix: bool | None = None
    ids: dict[str, int] = field(default_factory=dict)  # of "bos" and so on, where nothing else says
    adds_bos: bool = False


def merges_by_rank(ranks: Mapping[str, int]) -> list[tuple[str, str]]:
    """tiktoken and SentencePiece join whichever pair makes the best token, however it divides."""
    merges = []
    for token in sorted(ranks, key=ranks.__getitem__):
        cuts = range(1, len(token)) if len(token) <= _LONGEST_MERGED else ()
        pairs = [(token[:i], token[i:]) for i in cuts if token[:i] in ranks and token[i:] in ranks]
        merges += sorted(pairs, key=lambda pair: ranks[pair[0]]) if len(pairs) > 1 else pairs
    return merges


def scores_by_merge(tokens: Sequence[str | None], merges: Sequence[Sequence[str]]) -> list[float]:
    """The inverse: a token is as good as the first merge that makes it."""
    made = dict.fromkeys(left + right for left, right in merges)
    ranks: dict[str | None, int] = {token: rank for rank, token in enumerate(made)}
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def sentencepiece_pipeline(space_prefix: bool) -> Document:
    """The normalizer and the pre-tokenizer of tokenizer.json that do what llama.cpp does."""
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    prefixed = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": SPACE}, replace]}
    return {"normalizer": prefixed if space_prefix else replace, "pre_tokenizer": None}
