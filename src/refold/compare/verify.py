"""`convert --verify`: the written files, read back and compared with what went into them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from refold.basics.errors import RefoldError, VerificationError
from refold.compare.alignment import Tolerate, align, allow_for_calibration
from refold.compare.compare import Request, compare_sides
from refold.compare.pair import Workers
from refold.compare.side import Side, read_side
from refold.compare.summary import differences_in_words
from refold.compare.tolerance import Tolerance
from refold.compare.verdict_words import reason
from refold.containers.gguf.keys import ARCHITECTURE
from refold.containers.gguf.values import scalar
from refold.lora.retention import Stored, refuse_lost_update
from refold.model.adapter import SETTINGS, Adapter
from refold.model.config import ABSENT, TIED, lookup
from refold.model.job import Base, Job, is_among
from refold.model.model import Model
from refold.model.options import Options
from refold.pipeline.reading import Opened
from refold.pipeline.translation import Translation
from refold.storage.locate import Location, locate
from refold.tensors.notes import Notes
from refold.tokenizers.aspects import ASPECTS

_MOST_LINES = 8
_IDS = ("special tokens", "stop tokens", "BOS and EOS", "added tokens")
# What a `--set` key changes as the output is written. The first glob that fits decides.
_CHANGED_BY: Mapping[str, Iterable[str]] = {
    "tokenizer.chat_template*": ["chat template"],
    "conv_template": ["chat template"],
    "*_token_id*": _IDS,
    "tokenizer.ggml.add_*_token": ["BOS and EOS"],
    "tokenizer.ggml.pre": ["pre-tokenizer", "merges", "added tokens"],
    "tokenizer.ggml.add_space_prefix": ["pre-tokenizer"],
    "tokenizer.*": ASPECTS,
}


def verify_output(
    translation: Translation, written: Location, job: Job, workers: Workers, earlier: list[Any]
) -> str:
    """Return `identical` or `close`, or raise VerificationError.

    A result is identical only if nothing was mended, accepted or edited, and it has no caveat.
    The outputs of a set share `earlier`, in which the comparisons of their tokenizers are kept.
    """
    source = Side(translation.content, translation.opened.layout.name)
    # A target takes its special tokens from the tokenizer, which may disagree with the config.
    request = Request(workers, config_ids=False, earlier=earlier)
    weighted = job.imatrix is not None or translation.estimates_importance
    tolerate: Tolerate = partial(Tolerance.of_writing, weighted=weighted)
    reading = Notes()
    try:
        result = _read_back(translation, written, job, reading)
        request = replace(request, excused=frozenset(_asked_for(job, source, result)))
        if job.is_calibrated:
            tolerate = allow_for_calibration(tolerate, None, result)
        report = compare_sides(source, result, request, tolerate)
    except RefoldError as error:
        raise VerificationError(f"--verify could not read the output back.\n{error}") from error
    if not report.passed:
        heading = "--verify: the output (B) differs from its source (A), and was not kept."
        lines = [*differences_in_words(report)[:_MOST_LINES], *reading.texts("warning")[:1]]
        raise VerificationError("\n".join([heading, *lines]))
    if report.verdict == "close":
        found = reason(report).replace("B is", "The output is").replace("of A", "of the source")
        job.notes.add("info", f"--verify: {found}")
    skipped = f" Not compared: {', '.join(report.not_compared)}." * bool(report.not_compared)
    compared = ", ".join(report.compared)
    job.notes.add("info", f"Checked with refold's own reader: {compared}.{skipped}")
    return "close" if job.notes.has_differences else report.verdict


def measure_merge(translation: Translation, written: Location, job: Job) -> None:
    """Say how much of the merged adapters the written files hold, and refuse if much is lost."""
    model = translation.content
    if not isinstance(model, Model) or not model.merged:
        return
    result = _read_back(translation, written, job, Notes(), reads_values=False)
    pairs = align(Side(model, ""), result, lambda *_: Tolerance()).pairs
    stored = (Stored(p.name, model.merged[p.a], p.b) for p in pairs if p.a in model.merged)
    if (kept := refuse_lost_update(stored, job.notes)) is not None:
        job.notes.add("info", f"The output keeps {kept:.0%} of the adapter's update, in a sample.")


def _asked_for(job: Job, source: Side, result: Side) -> Iterator[str]:
    """Yield what `--set` changes in the output alone, so that the source cannot vouch for it."""
    before, after = (getattr(side.content.origin, "metadata", None) for side in (source, result))
    if isinstance(source.content, Model) and source.content.family and job.notes.names("accepted"):
        yield "config"  # the engine reads another one, as the user has accepted
    for key in job.options.set:
        yield from next((what for glob, what in _CHANGED_BY.items() if fnmatchcase(key, glob)), ())
        if after and not before and key.startswith(f"{scalar(after, ARCHITECTURE)}."):
            yield "config"


def _read_back(
    translation: Translation,
    written: Location,
    job: Job,
    notes: Notes,
    *,
    reads_values: bool = True,
) -> Side:
    """Open the output as a side to compare.

    Only what the target cannot store is supplied, so that a fact it lost is still seen.
    """
    target, content, source = translation.target, translation.content, locate(written)
    own = dict(translation.draft.read_with) | {
        key: value
        for key, value in job.options.set.items()
        if is_among(key, target.settings) and key not in SETTINGS
    }
    base = None
    if isinstance(content, Adapter) and content.base.config:
        described = content.base
        base = Base(source, described, job.base.load if job.base else lambda: described)

    def read(settings: dict[str, object]) -> Side:
        reading = Job(
            Options(set=settings),
            reads_values,
            base=base,
            notes=notes,
            layout_keys=(*target.settings,),
        )
        if read_back := translation.draft.read_back:
            return Side(read_back(source, reading), target.name)
        return read_side(Opened(target, "", target.open(source, reading), reading))

    side = read(own)
    if isinstance(content, Model) and isinstance(side.content, Model) and content.family:
        guesses = side.content
        truths = {key: lookup(content.facts, key, ABSENT) for key in guesses.guessed - {TIED}}
        wrong = {
            key: truth
            for key, truth in truths.items()
            if truth is not ABSENT and truth != lookup(guesses.config, key)
        }
        if wrong:
            return read(own | wrong)
    return side
