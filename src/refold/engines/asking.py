"""Giving both engines one text, and judging what they make of it."""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from refold.basics.errors import RefoldError, listed
from refold.engines.inputs import LLAMA_CPP, Runnable, engine_path
from refold.engines.logits import agreement
from refold.engines.processes import (
    Answer,
    ask_llama_cpp,
    ask_python,
    require_llama_cpp,
    require_python,
)
from refold.engines.texts import built_in_text, read_text
from refold.model.model import Model
from refold.model.options import Layers
from refold.model.roles import HEAD
from refold.storage.locate import Location
from refold.tensors.tensor import Tensor

_TOKENS, _TOKENS_OF_A_FILE = 512, 2048  # whose logits are compared
_BEYOND_A_WINDOW, _LONGEST_WINDOW = 256, 8192
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "context_length")
_ACTIVATION_ERROR = 0.009  # llama.cpp multiplies quantized weights with 8-bit inputs


@dataclass(frozen=True)
class Engines:
    """The flags of `--run`."""

    python: Location | None = None
    text: Location | None = None
    # Where A's logits stay while it is compared with several others, and its answers so far.
    kept: tuple[Path, dict[str, Answer]] | None = None

    @contextmanager
    def remembering(self) -> Iterator["Engines"]:
        """Yield engines that ask side A each question only once."""
        with TemporaryDirectory(prefix="refold-run-") as folder:
            yield replace(self, kept=(Path(folder), {}))

    @property
    def interpreter(self) -> str:
        return os.path.expanduser(self.python) if self.python else sys.executable


def require_engines(sides: Sequence[Runnable], engines: Engines) -> None:
    """Refuse what cannot run, before any weight is read."""
    if any(side.engine == LLAMA_CPP for side in sides):
        require_llama_cpp()
    require_python(engines.interpreter)
    if engines.text is not None:
        read_text(engines.text)


def run_engines(
    sides: Sequence[Runnable],
    models: Sequence[Model],
    cuts: Sequence[Layers | None],
    engines: Engines,
) -> dict[str, Any]:
    """Return the `run` field of a report. `models` give only the types and the windows."""
    for side, model in zip(sides, models, strict=True):
        if model.family and not model.geometry.get(HEAD):
            raise RefoldError(
                f"--run compares predictions of the next token, and {side.label} makes none."
            )
    window = _one_sided_window(sides, models)
    tokens = _TOKENS if engines.text is None else _TOKENS_OF_A_FILE
    reached = window + _BEYOND_A_WINDOW if 0 < window <= _LONGEST_WINDOW else 0
    contexts = (side.config.get(key) for side in sides for key in _CONTEXT_KEYS)
    tokens = min(max(tokens, reached), *(n for n in contexts if type(n) is int and n > 1), 2**20)
    text = built_in_text(reached) if engines.text is None else read_text(engines.text)
    with TemporaryDirectory(prefix="refold-run-") as folder:
        answers: dict[str, Answer] = {}
        # llama.cpp cannot be given ids, so it goes first. A side with no tokenizer goes last.
        order = sorted((0, 1), key=lambda n: (not sides[n].gguf, not sides[n].has_tokenizer))
        for side, kept in ((sides[n], cuts[n]) for n in order):
            ids = next((answer.ran for answer in answers.values()), None)
            question = _Question(text, tokens, None if side.gguf else ids)
            if engines.kept and side is sides[0]:
                (home, known), key = engines.kept, repr(question)
                if key not in known:
                    (work := home / str(len(known))).mkdir()
                    known[key] = _ask(side, kept, question, engines.interpreter, work)
                answers[side.label] = known[key]
            else:
                answers[side.label] = _ask(side, kept, question, engines.interpreter, Path(folder))
        errors = (_error(model, side) for model, side in zip(models, sides, strict=True))
        result = _judge(answers["A"], answers["B"], math.hypot(*errors))
    return result | {"unreached_window": window if 0 < result["positions"] <= window else None}


class _Question(NamedTuple):
    text: str
    tokens: int
    ids: list[int] | None  # those that the other side ran


def _ask(
    side: Runnable, kept: Layers | None, question: _Question, python: str, work: Path
) -> Answer:
    path = engine_path(side, kept, work / side.label)
    if side.engine == LLAMA_CPP:
        with _advising(kept):
            return ask_llama_cpp(side.label, path, question.text, question.tokens, work)
    own = {"tokenize": side.has_tokenizer, "vocabulary": side.config.get("vocab_size", 2)}
    return ask_python(side.label, side.engine, python, path, question._asdict() | own, work)


@contextmanager
def _advising(kept: Layers | None) -> Iterator[None]:
    try:
        yield
    except RefoldError as error:
        if not kept:
            raise
        advice = "If the model has several kinds of layers, give --layers one of each."
        raise RefoldError(f"{error}\n{advice}") from error


def _one_sided_window(sides: Sequence[Runnable], models: Sequence[Model]) -> int:
    """Return a sliding window that one engine may ignore, as llama.cpp does Mistral's; or 0."""
    stated = (model.maths if model.family else model.config for model in models)
    sizes = [facts.get("sliding_window") for facts in stated]
    flat = [n for size in sizes for n in (size if isinstance(size, list) else [size])]
    window = max((n for n in flat if type(n) is int), default=0)
    keyless = [bool(s.gguf) and not s.config.get("attention.sliding_window") for s in sides]
    return window if keyless[0] != keyless[1] or sizes[0] != sizes[1] else 0


def _error(model: Model, side: Runnable) -> float:
    """Return the relative error that the storage types add, on average over the weights."""
    tensors: list[Tensor] = [*model.tensors.values()] or [*model.extras.values()]
    size = sum(tensor.size for tensor in tensors) or 1
    error = math.sqrt(sum(t.codec.error**2 * t.size for t in tensors) / size)
    quantized = side.engine == LLAMA_CPP and any(t.codec.quantized for t in tensors)
    return math.hypot(error, _ACTIVATION_ERROR * quantized)


def _count_shared(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((place for place, (x, y) in pairs if x != y), min(len(a), len(b)))


def _judge(a: Answer, b: Answer, error: float) -> dict[str, Any]:
    if a.missing and a.missing == b.missing:
        raise RefoldError(
            f"--run: {a.engine} finds no weights for {listed(a.missing, 3)} on either side, so "
            "neither predicts the next token."
        )
    problems = [
        f"{answer.engine} finds no weights for {listed(answer.missing, 3)} in {label}"
        for label, answer in (("A", a), ("B", b))
        if answer.missing
    ]
    same_ids = None if a.ids is None or b.ids is None else a.ids == b.ids
    if a.ids is not None and b.ids is not None and not same_ids:
        at = _count_shared(a.ids, b.ids)
        problems.append(
            f"token ids: from token {at}, {a.ids[at : at + 5]} in A and {b.ids[at : at + 5]} in B"
        )
    positions = _count_shared(a.ran, b.ran)
    if not positions and not problems:
        raise RefoldError("--run: the text gave no token to compare. Give another with --text.")
    result: dict[str, Any] = {"a": a.engine, "b": b.engine, "same_ids": same_ids}
    result["positions"] = positions
    if positions:
        found = agreement(a.logits, b.logits, positions, error)
        result |= {key: v if math.isfinite(v) else None for key, v in vars(found).items()}
        if not found.passed:
            problems.append(
                f"logits: KL {found.judged_kl:.2g} where the types allow {found.allowed_kl:.2g}, "
                f"and the same top token at {found.same_top:.0%} of positions where they "
                f"require {found.least_same_top:.0%}"
            )
    return result | {"passed": not problems, "problems": problems}
