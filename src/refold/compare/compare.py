"""A comparison, from start to end."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from refold.basics.errors import RefoldError, listed
from refold.compare.alignment import Alignment, Tolerate, align, allow_for_calibration, pair_by_name
from refold.compare.chosen_layers import is_cut_to, with_only_layers
from refold.compare.heads import with_same_head
from refold.compare.judging import Outcome, judge_bytes, judge_values
from refold.compare.naming import Named
from refold.compare.pair import Workers
from refold.compare.report import DiffReport, Verdict
from refold.compare.rescaling import explain_rescaling
from refold.compare.selection import Selection
from refold.compare.side import Side, read_side
from refold.compare.tolerance import Tolerance
from refold.containers.gguf.keys import FILE_TYPE
from refold.containers.gguf.values import Metadata
from refold.model.config import TIED
from refold.model.model import Model
from refold.model.options import Layers, Options
from refold.model.roles import HEAD
from refold.pipeline.behaviour.comparison import Behaviour, compare_configs, compare_tokens
from refold.pipeline.behaviour.settings import Difference, stated_by_both
from refold.pipeline.layer_cuts import only_layers
from refold.pipeline.reading import Opened, detect, open_source, start_job
from refold.storage.folder import Source
from refold.storage.locate import Location
from refold.tokenizers.keys import TOKENS

if TYPE_CHECKING:
    from refold.engines.asking import Engines


_OUTPUTS = "outputs in real engines (--run)"


@dataclass(frozen=True)
class Request:
    workers: Workers
    selection: Selection = field(default_factory=Selection)
    exact: bool = False
    stored_bytes: bool = False
    layers: Layers | None = None
    engines: "Engines | None" = None
    excused: frozenset[str] = frozenset()  # `config`, and aspects of the tokenizer
    config_ids: bool = True  # whether the configs' ids of special tokens count
    # What A's tokenizer gave against earlier GGUFs, by their keys. Only one A may be given these.
    earlier: list[tuple[Metadata, Behaviour]] = field(default_factory=list)


class NothingToCompareError(RefoldError):
    """No tensor of one side answers to one of the other."""


def compare(
    a: Location | Source, b: Location | Source, options: tuple[Options, Options], request: Request
) -> DiffReport:
    jobs = [start_job(each) for each in options]
    found = [detect(location, job) for location, job in zip((a, b), jobs, strict=True)]
    # One `--set` serves both sides, so neither takes the other's keys for facts.
    keys = [key for each in found for key in each.layout.settings]
    opened = [open_source(each, job.claiming(keys)) for each, job in zip(found, jobs, strict=True)]
    if request.stored_bytes:
        report = _by_bytes(opened, request)
    elif request.engines:
        report = _with_engines(opened, request, request.engines)
    else:
        sides = [read_side(each) for each in opened]
        ours, theirs = with_only_layers(sides, request.layers, [job.notes for job in jobs])
        report = _compare_copies(ours, theirs, request)
    notes = [
        f"{label}: {text}"
        for label, job in zip("AB", jobs, strict=True)
        for text in job.notes.texts("warning", "refused")
    ]
    skipped = ["other layers"] * bool(request.layers) + [_OUTPUTS] * (not request.engines)
    return replace(
        report,
        layout_a=opened[0].layout_name,
        layout_b=opened[1].layout_name,
        warnings=[*notes, *report.warnings],
        not_compared=[*report.not_compared, *skipped],
    )


def _by_bytes(opened: Sequence[Opened], request: Request) -> DiffReport:
    alike = opened[0].layout is opened[1].layout
    named: list[Named] = []
    for each in opened:
        tensors = (each.layout.joined if alike else each.layout.packed)(each.checkpoint, each.job)
        if request.layers:
            tensors = only_layers(tensors, request.layers)
        named.append({name: (tensor, None) for name, tensor in tensors.items()})
    alignment = pair_by_name(named[0], named[1], lambda *_: Tolerance())
    outcome = judge_bytes(alignment, request.selection, request.workers)
    skipped = Behaviour(not_compared=["config", "tokenizer"])
    return _report(outcome, [skipped], request)


def _with_engines(opened: Sequence[Opened], request: Request, engines: "Engines") -> DiffReport:
    from refold.engines.asking import require_engines, run_engines
    from refold.engines.inputs import runnable

    runnables = [runnable(label, each) for label, each in zip("AB", opened, strict=True)]
    require_engines(runnables, engines)
    whole = [read_side(each) for each in opened]
    ours, theirs = with_only_layers(whole, request.layers, [each.job.notes for each in opened])
    models = [side.content for side in whole if isinstance(side.content, Model)]
    cuts = [None if is_cut_to(model, request.layers) else request.layers for model in models]
    run = run_engines(runnables, models, cuts, engines)
    try:
        report = _compare_copies(ours, theirs, request)
    except NothingToCompareError:
        tokens = compare_tokens(models[0], models[1], config_ids=False)
        skipped = Behaviour(not_compared=["tensors", "config"])
        report = _report(Outcome([], [], [], all_equal=False), [skipped, tokens], request)
    ids, window = ["token ids"], run["unreached_window"]
    far = [f"logits beyond the sliding window of {window:,}"] if window else []
    return replace(
        report,
        verdict=report.verdict if run["passed"] else "different",
        passed=report.passed and run["passed"],
        compared=[*report.compared, *ids * (run["same_ids"] is not None), "logits"],
        not_compared=[*report.not_compared, *ids * (run["same_ids"] is None), *far],
        run=run,
    )


def _require_pairs(alignment: Alignment) -> None:
    if alignment.names and not alignment.pairs:
        a, b = (listed(names, 2) or "none" for names in (alignment.only_in_a, alignment.only_in_b))
        raise NothingToCompareError(
            f"There is nothing to compare: no tensor is on both sides. A has {a}, and B has {b}.\n"
            "An unknown architecture is compared by name. If a config is missing, give it with "
            "--base. --run compares outputs, whatever the names."
        )


def _compare_copies(a: Side, b: Side, request: Request) -> DiffReport:
    return compare_sides(a, b, request, allow_for_calibration(Tolerance.between, a, b))


def compare_sides(a: Side, b: Side, request: Request, tolerate: Tolerate) -> DiffReport:
    a, b, of_heads = with_same_head(a, b)
    alignment = align(a, b, tolerate)
    alignment.left_out |= of_heads
    ours, theirs = a.content, b.content
    if isinstance(ours, Model):
        _require_pairs(alignment)
    outcome = judge_values(alignment, request.selection, request.workers, exact=request.exact)
    sides = {"A": a, "B": b}
    outcome.warnings += [f"{label}: {s.problem}" for label, s in sides.items() if s.problem]
    found = [
        Behaviour(not_compared=list(alignment.left_out), warnings=[*alignment.left_out.values()])
    ]
    if isinstance(ours, Model) and isinstance(theirs, Model):
        if request.selection.only:
            found.append(Behaviour(not_compared=["config", "tokenizer"]))
        else:
            excused = "config" in request.excused
            found.append(
                Behaviour(not_compared=["config"]) if excused else compare_configs(ours, theirs)
            )
            heads = {pair.name for pair in alignment.pairs if pair.key == HEAD}
            found[-1].differences += (
                _compare_ties(ours, theirs) if heads & outcome.beyond_tolerance else ()
            )
            found.append(_compare_tokens_once(ours, theirs, request))
        explain_rescaling(ours, theirs, alignment.pairs, outcome)
    else:
        found.append(Behaviour(not_compared=["base model", "tokenizer"]))
    return _report(outcome, found, request)


def _compare_tokens_once(a: Model, b: Model, request: Request) -> Behaviour:
    """Compare the tokenizers, unless B has the very keys of an earlier GGUF, as in a set."""
    keys = {key: value for key, value in (b.origin.metadata or {}).items() if key != FILE_TYPE}
    known = next((found for earlier, found in request.earlier if earlier == keys), None)
    if known is None:
        known = compare_tokens(a, b, request.excused - {"config"}, config_ids=request.config_ids)
        if TOKENS in keys and not request.config_ids:
            request.earlier.append((keys, known))
    return known


def _compare_ties(a: Model, b: Model) -> list[Difference]:
    ours, theirs = bool(a.facts.get(TIED)), bool(b.facts.get(TIED))
    return [(TIED, ours, theirs)] if ours != theirs and stated_by_both(TIED, a, b) else []


def _report(outcome: Outcome, found: Sequence[Behaviour], request: Request) -> DiffReport:
    config = [difference for each in found for difference in each.differences]
    tensors = ["stored bytes" if request.stored_bytes else "tensors"] * bool(outcome.errors)
    tensors = tensors or ["names"] * bool(outcome.only_in_a or outcome.only_in_b)
    others = ["tensors outside --only"] * bool(request.selection.only)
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
        warnings=[*outcome.warnings, *(text for each in found for text in each.warnings)],
        compared=[*tensors, *(what for each in found for what in each.compared)],
        not_compared=[*others, *(what for each in found for what in each.not_compared)],
        changes=outcome.changes,
        evidence={str(kind): count for kind, count in outcome.evidence.items()},
        quantized_side=min(sides) if len(sides := outcome.quantized_sides) == 1 else None,
        same_type={"values": outcome.same_type_values, "differing": outcome.differing_values},
    )
