"""The one model of a tokenizer, which files and GGUF keys are read into and written from."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from refold.containers.documents import Document

ADDED_SCORE, GAP_SCORE = -1000.0, -10000.0
_LONGEST_MERGED = 512  # far above any real token, and it bounds the search for splits


class Algorithm(StrEnum):
    BYTE_LEVEL = "byte-level BPE"
    SENTENCEPIECE = "SentencePiece BPE"
    WORD_PIECE = "WordPiece"
    UNIGRAM = "Unigram"


@dataclass
class Tokenizer:
    """Lists run by id, and an id that has no token holds `gap(id)`."""

    algorithm: Algorithm
    tokens: list[str]
    types: list[int]
    scores: list[float] = field(default_factory=list)
    merges: Callable[[], Iterable[str]] | None = None  # "left right", made on demand: they are many
    ranked: bool = False  # the merges were worked out from the ranks of the tokens

    # What happens to a text before it is looked up.
    pre: str | None = "default"  # llama.cpp's name for the cut; None if it has none
    space_prefix: bool = False
    prefixes_every_part: bool = True  # with that space, after a special token or before another
    trims_spaces: bool = False
    character_map: bytes = b""
    lowercase: bool = False
    strips_accents: bool = False
    stages: Document = field(default_factory=dict)  # as tokenizer.json has them, where known
    edges: dict[int, list[str]] = field(default_factory=dict)  # an added token's "lstrip" and so on

    ids: dict[str, int] = field(default_factory=dict)  # of "bos", "eos" and so on
    starts: list[int] = field(default_factory=list)  # put before every text
    ends: list[int] = field(default_factory=list)  # put after every text
    separates: bool | None = None  # "sep" stands between the texts of a pair, after the first's end
    stops: list[int] = field(default_factory=list)  # all that anything names as an end of text
    templates: dict[str, str] = field(default_factory=dict)

    # How sure the source is, which only a comparison asks.
    in_gguf: bool = False
    assumed: set[str] = field(default_factory=set)  # the comparison's keys that hold a default
    second_opinions: dict[str, int] = field(default_factory=dict)  # where two files disagree
    generation_stops: list[int] = field(default_factory=list)  # those that generation is told of


def gap(number: int) -> str:
    return f"[PAD{number}]"


def merges_by_rank(ranks: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """Yield every way of dividing each token in two, best token first.

    tiktoken and SentencePiece join whichever pair makes the best token, however it divides.
    """
    for token in sorted(ranks, key=ranks.__getitem__):
        cuts = range(1, len(token)) if len(token) <= _LONGEST_MERGED else ()
        pairs = [(token[:i], token[i:]) for i in cuts if token[:i] in ranks and token[i:] in ranks]
        yield from sorted(pairs, key=lambda pair: ranks[pair[0]]) if len(pairs) > 1 else pairs


def scores_by_merge(tokens: Sequence[str], merges: Iterable[str]) -> list[float]:
    """Score each token by the first merge that makes it."""
    made = dict.fromkeys(merge[0] + merge[1:].replace(" ", "", 1) for merge in merges)
    ranks = {token: rank for rank, token in enumerate(made)}
    return [-float(ranks.get(token, len(ranks))) for token in tokens]
