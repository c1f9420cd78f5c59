"""`convert --verify`: the written files, read back and compared with what went into them."""

from functools import partial
from pathlib import Path

from refold.comparison.compare import Request, compare_sides
from refold.comparison.pair import Progress, Workers
from refold.comparison.side import Side, read_side
from refold.comparison.summary import differences_in_words
from refold.comparison.tolerance import Tolerance
from refold.errors import RefoldError, VerificationError
from refold.job import Base, Job, Options, is_among
from refold.model.adapter import SETTINGS, Adapter
from refold.model.config import ABSENT, TIED, lookup
from refold.model.model import Model
from refold.pipeline.reading import Opened
from refold.pipeline.translation import Translation
from refold.storage.locate import locate

_MOST_LINES = 8


def verify_output(
    translation: Translation, written: Path, job: Job, threads: int, progress: Progress | None
) -> str:
    """The verdict, `identical` or `close`. Anything else raises VerificationError."""
    source = Side(translation.content, translation.opened.layout.name)
    request = Request(Workers(threads, progress))
    rules = translation.fitted or (job.precision.document() if job.precision else {"rules": []})
    weighted = job.imatrix is not None or any("importance" in rule for rule in rules["rules"])
    tolerate = partial(Tolerance.of_writing, weighted=weighted)
    try:
        result = _read_back(translation, written, job)
        # A target takes its special tokens from the tokenizer, which may disagree with the config.
        report = compare_sides(source, result, request, tolerate, tokens=False)
    except RefoldError as error:
        raise VerificationError(f"--verify could not read the output back.\n{error}") from error
    if not report.passed:
        heading = "--verify: the output (B) differs from its source (A), and was not kept."
        raise VerificationError("\n".join([heading, *differences_in_words(report)[:_MOST_LINES]]))
    return report.verdict


def _read_back(translation: Translation, written: Path, job: Job) -> Side:
    """Only what the target cannot store is supplied, so that a fact it lost is still seen."""
    target, content, source = translation.target, translation.content, locate(written)
    own = {
        key: value
        for key, value in job.options.set.items()
        if is_among(key, target.settings) and key not in SETTINGS
    }
    base = None
    if isinstance(content, Adapter) and content.base.config:
        described = content.base
        base = Base(source, described, job.base.load if job.base else lambda: described)

    def read(settings: dict[str, object]) -> Side:
        reading = Job(Options(set=settings), base=base, layout_keys=(*target.settings,))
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
