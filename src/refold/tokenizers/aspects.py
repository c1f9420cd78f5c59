"""The aspects in which two tokenizers can differ, each with its comparison."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from refold.basics.errors import listed
from refold.tokenizers import keys, pre_tokenizers, stages
from refold.tokenizers.from_files import LOOKS_SPECIAL
from refold.tokenizers.special_ids import IDS, stops_by_name
from refold.tokenizers.tokenizer import Algorithm, Tokenizer, gap, merges_by_rank, scores_by_merge

# A difference as (key, A's value, B's value), or a sentence on what a side does not state.
Finding = tuple[str, Any, Any] | str
Findings = Iterator[Finding]

_ROLES = {keys.CONTROL: "special", keys.UNKNOWN: "special", keys.USER_DEFINED: "added"}
_EXCERPT = 60


def compare(a: Tokenizer, b: Tokenizer) -> Iterator[tuple[str, list[Finding]]]:
    """Yield each aspect with what was found in it."""
    if _algorithm(a) != _algorithm(b):
        yield "vocabulary", [("algorithm", str(a.algorithm), str(b.algorithm))]
        return
    for name, aspect in ASPECTS.items():
        yield name, list(aspect(a, b))


def _algorithm(tokenizer: Tokenizer) -> Algorithm:
    """Return the algorithm, taking a Unigram model with byte tokens as a GGUF has to hold it."""
    with_bytes = tokenizer.algorithm == Algorithm.UNIGRAM and keys.BYTE in tokenizer.types
    return Algorithm.SENTENCEPIECE if with_bytes else tokenizer.algorithm


def _sides(a: Tokenizer, b: Tokenizer) -> tuple[tuple[str, Tokenizer, Tokenizer], ...]:
    return ("A", a, b), ("B", b, a)


def _difference(key: str, values: Iterable[Any]) -> Finding:
    ours, theirs = values
    return key, ours, theirs


def _show_token(tokenizer: Tokenizer, number: int) -> str:
    known = tokenizer.tokens[number : number + 1] not in ([], [gap(number)])
    return f"{number} is {tokenizer.tokens[number]!r:.60}" if known else f"{number} is absent"


def _more(numbers: Sequence[int]) -> str:
    return f", and {len(numbers) - 1:,} more differ" if numbers[1:] else ""


def _vocabulary(a: Tokenizer, b: Tokenizer) -> Findings:
    def spell(number: int, token: str | None) -> str | None:
        return None if token in (None, gap(number)) else str(token).replace(keys.SPACE, " ")

    pairs = enumerate(zip_longest(a.tokens, b.tokens))
    unlike = [n for n, (x, y) in pairs if x != y and spell(n, x) != spell(n, y)]
    for side, own, other in _sides(a, b):
        # A vendor's bare file leaves the names of its special tokens to the vendor's code.
        if "added_tokens" in own.assumed:
            unnamed = {n for n in unlike if _role(other, n) and not _is_word(own, n)}
            unlike = [number for number in unlike if number not in unnamed]
            if unnamed:
                yield f"{side} does not name {len(unnamed):,} of the other's added tokens."
    if unlike:
        yield "vocabulary", _show_token(a, unlike[0]), _show_token(b, unlike[0]) + _more(unlike)


def _role(tokenizer: Tokenizer, number: int) -> str | None:
    return _ROLES.get(tokenizer.types[number]) if number < len(tokenizer.types) else None


def _is_word(tokenizer: Tokenizer, number: int) -> bool:
    return tokenizer.types[number : number + 1] == [keys.NORMAL]


def _merges(a: Tokenizer, b: Tokenizer) -> Findings:
    """Compare merges one by one where both list them, and else by the order of what they make."""
    if a.algorithm == Algorithm.WORD_PIECE:
        return
    if a.merges and b.merges:
        pairs = enumerate(zip_longest(a.merges(), b.merges()))
        first = next(((n, x, y) for n, (x, y) in pairs if x != y), None)
        if first is None:
            return
        # A ranked vocabulary has several right lists: tools keep one or all ways to each token.
        if a.algorithm == Algorithm.BYTE_LEVEL and not (a.ranked or b.ranked):
            yield _difference(
                "merges", (f"number {first[0]} is {merge!r:.60}" for merge in first[1:])
            )
            return
    yield from _scores(a, b, by_merges=bool(a.merges and b.merges))


def _scores(a: Tokenizer, b: Tokenizer, by_merges: bool) -> Findings:
    common = enumerate(zip(a.tokens, b.tokens, a.types, b.types, strict=False))
    words = [n for n, (x, y, kind, other) in common if x == y and kind == other == keys.NORMAL]
    ours, theirs = (_ranking(side, by_merges)[words] for side in (a, b))
    if np.array_equal(ours, theirs):
        return
    for side, scores in (("A", ours), ("B", theirs)):
        if not np.ptp(scores):
            yield f"{side} gives all its tokens one score, so it states no order of merges."
            return
    if a.algorithm == b.algorithm == Algorithm.UNIGRAM:
        unlike = np.flatnonzero(~np.isclose(ours, theirs, rtol=1e-6))
        for n in unlike[:1]:
            yield _difference(
                "scores", (f"{a.tokens[words[n]]!r:.60} has {s[n]:g}" for s in (ours, theirs))
            )
        return
    made = {left + right for left, right in merges_by_rank({a.tokens[n]: n for n in words})}
    order = [n for n in np.lexsort((-theirs, -ours)) if a.tokens[words[n]] in made]
    for place in np.flatnonzero(np.diff(theirs[order]) > 0)[:1]:
        early, late = (f"{a.tokens[words[n]]!r:.60}" for n in order[place : place + 2])
        yield "merges", f"{early} comes before {late}", f"{late} comes before {early}"


def _ranking(tokenizer: Tokenizer, by_merges: bool) -> np.ndarray:
    """Return the scores. Beside merges, Gemma 4's GGUF has scores that llama.cpp never reads."""
    scores = tokenizer.scores
    if tokenizer.merges and (by_merges or tokenizer.in_gguf or not scores):
        scores = scores_by_merge(tokenizer.tokens, tokenizer.merges())
    return np.array(scores, np.float32)


def _compare_fact(
    key: str, a: Tokenizer, b: Tokenizer, value: Callable[[Tokenizer], Any]
) -> Findings:
    """Compare one fact. It is no difference where a side only has a default for it."""
    if value(a) == value(b):
        return
    for side, own, _ in _sides(a, b):
        if key in own.assumed:
            yield f"{side} does not state {key}, and its default, {value(own)}, is not the other's."
            return
    yield key, value(a), value(b)


def _pre_tokenizer(a: Tokenizer, b: Tokenizer) -> Findings:
    if a.algorithm == Algorithm.BYTE_LEVEL:
        yield from _cuts(a, b)
    elif a.algorithm == Algorithm.WORD_PIECE:
        yield from _compare_fact("lowercase", a, b, lambda side: side.lowercase)
        yield from _compare_fact("strips_accents", a, b, lambda side: side.strips_accents)
    else:
        yield from _compare_fact("space_prefix", a, b, lambda side: side.space_prefix)
    if _algorithm(a) == Algorithm.UNIGRAM:
        yield from _compare_fact("trims_spaces", a, b, lambda side: side.trims_spaces)
        yield from _compare_fact(
            "character_map", a, b, lambda s: f"CRC {zlib.crc32(s.character_map):x}"
        )
    ours, theirs = stages.foreign_steps(a), stages.foreign_steps(b)
    if ours != theirs and a.stages and b.stages:
        yield "normalizer", ours, theirs
    elif ours != theirs and (names := [s["type"] for s in ours + theirs if s["type"] != "NFC"]):
        yield f"{'B' if ours else 'A'} does not state the other's {listed(names)} step."


def _cuts(a: Tokenizer, b: Tokenizer) -> Findings:
    """Compare the cuts by their patterns. A GGUF's name for one is what llama.cpp goes by."""
    ours, theirs = pre_tokenizers.find_cut(a.pre), pre_tokenizers.find_cut(b.pre)
    defined = [side.stages.get("pre_tokenizer") for side in (a, b)]
    if ours and theirs:
        if ours.patterns != theirs.patterns:
            yield "pre_tokenizer", a.pre, b.pre
    elif a.in_gguf and b.in_gguf and a.pre and b.pre:
        yield from [("pre_tokenizer", a.pre, b.pre)] if a.pre != b.pre else ()
    elif a.stages and b.stages and defined[0] != defined[1]:
        patterns = [pre_tokenizers.patterns_of(steps) for steps in defined]
        if None in patterns or patterns[0] != patterns[1]:
            yield _difference("pre_tokenizer", (json.dumps(steps)[:300] for steps in defined))
    elif a.in_gguf or b.in_gguf or not (a.stages and b.stages):
        yield f"{'B' if ours else 'A'} does not state a way of cutting text that refold knows."


def _added_tokens(a: Tokenizer, b: Tokenizer) -> Findings:
    """Compare which tokens are matched whole, and which of them are special."""
    if "added_tokens" in a.assumed | b.assumed:
        return
    named = {*a.ids.values(), *b.ids.values()}  # each library marks these for itself
    common = enumerate(zip(a.tokens, b.tokens, a.types, b.types, strict=False))
    unlike = [
        number
        for number, (x, y, kind, other) in common
        if kind != other and _ROLES.get(kind) != _ROLES.get(other) and number not in named
        if gap(number) not in (x, y)
        if not (_ROLES.keys() >= {kind, other} and LOOKS_SPECIAL.fullmatch(x))  # converters vary
    ]
    # For these vocabularies llama.cpp's converter has its own idea of which tokens are a user's.
    if (a.in_gguf or b.in_gguf) and (a.algorithm != Algorithm.BYTE_LEVEL or a.ranked or b.ranked):
        if doubtful := [n for n in unlike if "added" in (_role(a, n), _role(b, n))]:
            names = listed((repr(a.tokens[number]) for number in doubtful), 3)
            yield f"Only one side states that these are added tokens but not special: {names}."
        unlike = sorted(set(unlike) - set(doubtful))
    for number in unlike[:1]:
        ours, theirs = (f"{_show_token(s, number)}, {_role(s, number) or 'plain'}" for s in (a, b))
        yield "added_tokens", ours, theirs + _more(unlike)
    if not (a.in_gguf or b.in_gguf):
        for number in [n for n in a.edges | b.edges if a.edges.get(n) != b.edges.get(n)][:1]:
            yield _difference(
                "added_tokens", (f"{_show_token(s, number)}, {s.edges.get(number)}" for s in (a, b))
            )


def _special_tokens(a: Tokenizer, b: Tokenizer) -> Findings:
    for kind in IDS:
        key, ours, theirs = f"{kind}_token", a.ids.get(kind), b.ids.get(kind)
        if None in (ours, theirs) or ours == theirs:
            continue
        for side, own, other in _sides(a, b):
            allowed = (other.second_opinions.get(key), *other.starts, *other.ends)
            if own.in_gguf and not other.in_gguf and own.ids[kind] in allowed:
                yield f"{side} has {key} {own.ids[kind]}, on which the other's files disagree."
                break
        else:
            yield from _compare_fact(key, a, b, partial(_id, kind))


def _id(kind: str, tokenizer: Tokenizer) -> int:
    return tokenizer.ids[kind]


def _stop_tokens(a: Tokenizer, b: Tokenizer) -> Findings:
    differs = False
    for side, own, other in _sides(a, b):
        by_name = own.in_gguf or (other.in_gguf and "stop_tokens" in other.assumed)
        missing = [
            number
            for number in other.generation_stops
            if number not in (*own.stops, *own.ends)
            and not (by_name and stops_by_name(other.tokens[number]))
        ]
        if missing and "stop_tokens" in own.assumed:
            names = listed(repr(other.tokens[number]) for number in missing)
            yield f"{side} does not state that generation stops at {names}."
        else:
            differs |= bool(missing)
    if differs:
        yield "stop_tokens", a.stops, b.stops


def _framing(a: Tokenizer, b: Tokenizer) -> Findings:
    for key, value in _FRAMES.items():
        declared = [side.second_opinions.get(key) for side in (a, b)]
        if value(a) == value(b):
            if None not in declared and declared[0] != declared[1]:  # transformers 4 goes by these
                yield _difference(key, declared)
            continue
        for side, own, other in _sides(a, b):
            followed = other.second_opinions.get(key) == bool(value(own)) != bool(value(other))
            if own.in_gguf and not other.in_gguf and (followed or value(other)[1:]):
                yield f"{side} does not state the ids {value(other)} for {key}, as the other does."
                break
        else:
            yield from _compare_fact(key, a, b, value)


_FRAMES: dict[str, Callable[[Tokenizer], list[int]]] = {
    "add_bos_token": lambda side: side.starts,
    "add_eos_token": lambda side: side.ends,
}


def _chat_templates(a: Tokenizer, b: Tokenizer) -> Findings:
    for name in a.templates | b.templates:
        key = "chat_template" if name == "default" else f"chat_template.{name}"
        if name not in a.templates or name not in b.templates:
            yield f"{'B' if name in a.templates else 'A'} does not state {key}."
            continue
        # Jinja reads every kind of line end alike, and drops the last one.
        texts = [s.templates[name].replace("\r\n", "\n").removesuffix("\n") for s in (a, b)]
        if texts[0] != texts[1]:
            first = next(n for n, (x, y) in enumerate(zip_longest(*texts)) if x != y)
            start = max(first - _EXCERPT // 3, 0)
            yield _difference(key, (text[start : start + _EXCERPT] for text in texts))


ASPECTS: Mapping[str, Callable[[Tokenizer, Tokenizer], Findings]] = {
    "vocabulary": _vocabulary,
    "merges": _merges,
    "pre-tokenizer": _pre_tokenizer,
    "added tokens": _added_tokens,
    "special tokens": _special_tokens,
    "stop tokens": _stop_tokens,
    "BOS and EOS": _framing,
    "chat template": _chat_templates,
}
