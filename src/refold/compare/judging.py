"""Which tensors fail, by their values or by their bytes."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from refold.compare.alignment import Alignment
from refold.compare.changes import grown_embeddings, rank_changes
from refold.compare.diagnosis import diagnose
from refold.compare.finding import Finding
from refold.compare.measure import measure_all
from refold.compare.pair import Pair, Workers
from refold.compare.rounding import Evidence, weigh_evidence
from refold.compare.selection import Selection
from refold.compare.stored import differing_bytes
from refold.compare.sums import Measure
from refold.tensors import ops


@dataclass
class Outcome:
    only_in_a: list[str]
    only_in_b: list[str]
    warnings: list[str]
    errors: dict[str, float | None] = field(default_factory=dict)
    mismatches: list[dict[str, Any]] = field(default_factory=list)
    beyond_tolerance: set[str] = field(default_factory=set)
    all_equal: bool = True
    evidence: Counter[Evidence] = field(default_factory=Counter)  # tensors that pass
    quantized_sides: set[str] = field(default_factory=set)  # shown to be the other's quantization
    # In the tensors that have one type on both sides:
    same_type_values: int = 0
    differing_values: int = 0
    changes: dict[str, list[dict[str, Any]]] = field(default_factory=dict)


def judge_values(
    alignment: Alignment, selection: Selection, workers: Workers, *, exact: bool
) -> Outcome:
    pairs, outcome = _select_pairs(alignment, selection)
    findings, measures = _measure_pairs(pairs, workers)
    findings |= grown_embeddings(pairs, workers)
    failures = []
    for pair in _of_one_shape(pairs):
        fits = measures[pair.name].within(pair.tolerance)
        if misshapen := alignment.misshapen.get(pair.name):
            if not fits:
                findings[pair.name] = misshapen._replace(kind="shape")
            elif misshapen.kind == "transposed":  # otherwise only the config is wrong
                findings[pair.name] = misshapen
        elif not fits:
            failures.append((pair, measures[pair.name]))
    findings |= diagnose(failures, _of_one_shape(alignment.pairs), workers)
    passing = [pair for pair in pairs if pair.name not in findings]
    weighed = weigh_evidence(passing, measures)
    for pair in passing:
        if isinstance(shown := weighed[pair.name], Finding):
            findings[pair.name] = shown
            continue
        outcome.evidence[shown] += 1
        if shown == "quantized":
            outcome.quantized_sides.add("A" if pair.tolerance.b_is_finer else "B")
    for pair in _of_one_shape(pairs):
        if pair.a.codec == pair.b.codec:
            outcome.same_type_values += pair.a.size
            outcome.differing_values += measures[pair.name].unequal
    outcome.beyond_tolerance = set(findings)
    if sum(finding.kind == "values" for finding in findings.values()) > 1:
        outcome.changes = rank_changes(
            {name: measures[name] for name in findings if name in measures}
        )
    for pair in pairs:
        if pair.name not in findings and not measures[pair.name].equal:
            outcome.all_equal = False
            if exact:
                findings[pair.name] = _other_type(pair) or Finding("values", "within rounding")
    _record(outcome, pairs, findings, measures, selection)
    return outcome


def judge_bytes(alignment: Alignment, selection: Selection, workers: Workers) -> Outcome:
    pairs, outcome = _select_pairs(alignment, selection)
    alike = [pair for pair in _of_one_shape(pairs) if pair.a.codec == pair.b.codec]
    differing = differing_bytes(alike, workers)
    copies = {pair.name for pair in alike} - differing.keys()
    failing = [pair for pair in pairs if pair.name not in copies]
    findings, measures = _measure_pairs(failing, workers)
    for pair in _of_one_shape(failing):
        findings[pair.name] = _other_type(pair) or Finding("values", "")
    moved = [(pair, measures[pair.name]) for pair in alike if pair.name in differing]
    moved = [(pair, measure) for pair, measure in moved if not measure.equal]
    findings |= diagnose(moved, _of_one_shape(alignment.pairs), workers)
    outcome.beyond_tolerance = set(findings)
    _record(outcome, pairs, findings, measures | dict.fromkeys(copies, Measure()), selection)
    for mismatch in outcome.mismatches:
        where = differing.get(mismatch["name"])
        mismatch["bytes"] = where and where.count
        mismatch["first_offset"] = where and where.first_offset
    return outcome


def _select_pairs(alignment: Alignment, selection: Selection) -> tuple[list[Pair], Outcome]:
    names = alignment.names
    selection.require_matches(names)
    outcome = Outcome(
        list(filter(selection.wants, alignment.only_in_a)),
        list(filter(selection.wants, alignment.only_in_b)),
        selection.idle_groups(names),
    )
    return [pair for pair in alignment.pairs if selection.wants(pair.name)], outcome


def _of_one_shape(pairs: Sequence[Pair]) -> list[Pair]:
    return [pair for pair in pairs if pair.a.shape == pair.b.shape]


def _measure_pairs(
    pairs: Sequence[Pair], workers: Workers
) -> tuple[dict[str, Finding], dict[str, Measure]]:
    """Findings for the pairs of two shapes, and measures of the rest."""
    same = _of_one_shape(pairs)
    turned = [
        replace(pair, b=ops.transpose(pair.b))
        for pair in pairs
        if len(pair.a.shape) == 2 and pair.a.shape != pair.b.shape == pair.a.shape[::-1]
    ]
    measures = measure_all([*same, *turned], workers)
    transposed = {
        pair.name
        for pair, measure in zip(turned, measures[len(same) :], strict=True)
        if measure.within(pair.tolerance)
    }
    findings = {
        pair.name: Finding(
            "transposed" if pair.name in transposed else "shape",
            f"{list(pair.a.shape)} in A and {list(pair.b.shape)} in B",
        )
        for pair in pairs
        if pair.a.shape != pair.b.shape
    }
    return findings, {pair.name: measure for pair, measure in zip(same, measures, strict=False)}


def _other_type(pair: Pair) -> Finding | None:
    ours, theirs = pair.a.codec.name, pair.b.codec.name
    return Finding("dtype", f"{ours} in A and {theirs} in B") if ours != theirs else None


def _record(
    outcome: Outcome,
    pairs: Sequence[Pair],
    findings: dict[str, Finding],
    measures: dict[str, Measure],
    selection: Selection,
) -> None:
    for pair in pairs:
        measure = measures.get(pair.name)
        outcome.errors[pair.name] = _finite(measure.rel_rms) if measure else None
        if finding := findings.get(pair.name):
            outcome.mismatches.append(
                {"name": pair.name, "group": selection.group(pair.name)}
                | finding._asdict()
                | {"max_abs": _finite(measure.max_abs) if measure else None}
                | {"rel_rms": outcome.errors[pair.name]}
            )


def _finite(number: float) -> float | None:
    """JSON has no other numbers."""
    return number if math.isfinite(number) else None
