"""A comparison, from start to end."""

from dataclasses import dataclass, field, replace

from refold.comparison.alignment import Tolerate, align, paired
from refold.comparison.judging import Outcome, judge_bytes, judge_values
from refold.comparison.naming import Named
from refold.comparison.pair import Workers
from refold.comparison.report import DiffReport, Verdict
from refold.comparison.rescaling import explain_rescaling
from refold.comparison.selection import Selection
from refold.comparison.settings import Difference, differing_facts, differing_tokens, stated_by_both
from refold.comparison.side import Side, read_side
from refold.comparison.tolerance import Tolerance
from refold.job import Options
from refold.model.config import TIED
from refold.model.model import Model
from refold.model.roles import HEAD
from refold.pipeline.reading import Opened, detect, open_source, start_job
from refold.storage.locate import Location


@dataclass(frozen=True)
class Request:
    workers: Workers
    selection: Selection = field(default_factory=Selection)
    exact: bool = False
    stored_bytes: bool = False


def compare(
    a: Location, b: Location, options: tuple[Options, Options], request: Request
) -> DiffReport:
    jobs = [start_job(each) for each in options]
    found = [detect(location, job) for location, job in zip((a, b), jobs, strict=True)]
    # One `--set` serves both sides, so neither takes the other's keys for facts.
    keys = [key for each in found for key in each.layout.settings]
    opened = [open_source(each, job.claiming(keys)) for each, job in zip(found, jobs, strict=True)]
    if request.stored_bytes:
        alike = opened[0].layout is opened[1].layout
        ours, theirs = (_stored(each, alike) for each in opened)
        alignment = paired(ours, theirs, lambda *_: Tolerance())
        report = _report(judge_bytes(alignment, request.selection, request.workers), [], request)
    else:
        sides = [read_side(each) for each in opened]
        report = compare_sides(sides[0], sides[1], request, Tolerance.between, tokens=True)
    notes = [
        f"{label}: {text}"
        for label, job in zip("AB", jobs, strict=True)
        for text in job.notes.texts("warning")
    ]
    return replace(
        report,
        layout_a=opened[0].layout_name,
        layout_b=opened[1].layout_name,
        warnings=[*notes, *report.warnings],
    )


def _stored(opened: Opened, against_same_layout: bool) -> Named:
    take = opened.layout.joined if against_same_layout else opened.layout.packed
    return {name: (tensor, None) for name, tensor in take(opened.checkpoint, opened.job).items()}


def compare_sides(
    a: Side, b: Side, request: Request, tolerate: Tolerate, *, tokens: bool
) -> DiffReport:
    """With `tokens`, the ids of special tokens count too."""
    alignment = align(a, b, tolerate)
    outcome = judge_values(alignment, request.selection, request.workers, exact=request.exact)
    sides = {"A": a, "B": b}
    outcome.warnings += [f"{label}: {s.problem}" for label, s in sides.items() if s.problem]
    ours, theirs, config = a.content, b.content, []
    if isinstance(ours, Model) and isinstance(theirs, Model):
        if not request.selection.only:
            config = differing_facts(ours, theirs)
            config += differing_tokens(ours, theirs) if tokens else ()
            heads = {pair.name for pair in alignment.pairs if pair.key == HEAD}
            config += _tying(ours, theirs) if heads & outcome.beyond_tolerance else ()
        explain_rescaling(ours, theirs, alignment.pairs, outcome)
        if not alignment.pairs and not (ours.family and theirs.family):
            outcome.warnings.append(
                "No name is on both sides, and a model of unknown architecture is compared by "
                "name. If a config is missing, give it with --base."
            )
    return _report(outcome, config, request)


def _tying(a: Model, b: Model) -> list[Difference]:
    ours, theirs = bool(a.facts[TIED]), bool(b.facts[TIED])
    return [(TIED, ours, theirs)] if ours != theirs and stated_by_both(TIED, a, b) else []


def _report(outcome: Outcome, config: list[Difference], request: Request) -> DiffReport:
    verdict: Verdict = "identical" if outcome.all_equal else "close"
    if outcome.beyond_tolerance or outcome.only_in_a or outcome.only_in_b or config:
        verdict = "different"
    groups: dict[str, dict[str, int]] = {}
    for name in outcome.errors:
        counts = groups.setdefault(request.selection.group(name), {"tensors": 0, "mismatches": 0})
        counts["tensors"] += 1
    for mismatch in outcome.mismatches:
        groups[mismatch["group"]]["mismatches"] += 1
    return DiffReport(
        verdict=verdict,
        passed=verdict == "identical" or (verdict == "close" and not request.exact),
        tensors=len(outcome.errors),
        only_in_a=outcome.only_in_a,
        only_in_b=outcome.only_in_b,
        mismatches=outcome.mismatches,
        config=[{"key": key, "a": ours, "b": theirs} for key, ours, theirs in config],
        groups=groups,
        errors=outcome.errors,
        warnings=outcome.warnings,
        evidence={str(kind): count for kind, count in outcome.evidence.items()},
        quantized_side=min(sides) if len(sides := outcome.quantized_sides) == 1 else None,
        same_type={"values": outcome.same_type_values, "differing": outcome.differing_values},
    )
