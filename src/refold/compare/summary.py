"""A report in a few lines: mismatches folded by pattern, and a map of the error."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from refold.basics.errors import listed
from refold.compare.places import Place, place_of
from refold.compare.report import DiffReport

_KIND_WORDS = {"rotary-order": "rotary order", "row-order": "row order", "dtype": "type"}
_NUMBER = re.compile(r"\d[\d.,e+-]*")
_MAP_WIDTH, _MAP_ROWS, _RANKED = 64, 24, 5
LEGEND = ". equal   N error about 10^-N   X fails"


def _format_numbers(noun: str, numbers: Iterable[int | None]) -> list[str]:
    """Such as `layers 0-3, 7`."""
    ordered = sorted({number for number in numbers if number is not None})
    runs = [[n for _, n in run] for _, run in groupby(enumerate(ordered), lambda x: x[1] - x[0])]
    spans = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return [f"{noun}{'s' * (len(ordered) > 1)} {listed(spans)}"] if ordered else []


def _where(places: list[Place]) -> str:
    layers = _format_numbers("layer", (place.layer for place in places))
    experts = _format_numbers("expert", (place.expert for place in places))
    part = places[0].part.replace("experts.", "") if experts else places[0].part
    return ", ".join([*layers, *experts, part])


def _fault(mismatch: dict[str, Any]) -> str:
    """Return the same words for the same mistake in each layer."""
    if not mismatch["other"]:
        return _KIND_WORDS.get(mismatch["kind"], str(mismatch["kind"]))
    own, other = place_of(mismatch["name"]), place_of(mismatch["other"])
    words = [
        f"{noun} {theirs}"
        for noun, ours, theirs in zip(("layer", "expert"), own[1:], other[1:], strict=True)
        if theirs is not None and ours != theirs
    ]
    return f"swapped with {', '.join(words + [other.part] * (other.part != own.part))}"


def _details(mismatches: list[dict[str, Any]]) -> str:
    first, details = mismatches[0], []
    if first.get("bytes"):
        count = sum(mismatch["bytes"] for mismatch in mismatches)
        noun = "byte differs" if count == 1 else "bytes differ"
        details.append(f"{count:,} {noun}, first at offset {first['first_offset']:,}")
    elif first["kind"] == "values":
        details.append(f"error about {max(m['rel_rms'] or 0 for m in mismatches):.1g}")
    if first["detail"] and not first["other"] and not (details and first.get("bytes")):
        varies = any(mismatch["detail"] != first["detail"] for mismatch in mismatches)
        details.append(f"{'in the first: ' * varies}{first['detail']}")
    return f" ({'; '.join(details)})" if details else ""


def differences_in_words(report: DiffReport) -> list[str]:
    lines = [
        f"{row['key']}: {json.dumps(row['a']):.80} in A, {json.dumps(row['b']):.80} in B"
        for row in report.config
    ]
    lines += report.run["problems"] if report.run else []
    for side, names in (("A", report.only_in_a), ("B", report.only_in_b)):
        absent: dict[str, list[Place]] = defaultdict(list)
        for place in map(place_of, names):
            absent[place.part].append(place)
        lines += [f"{_where(places)}: only in {side}" for places in absent.values()]
    folded: dict[tuple[str, str, str], list[dict[str, Any]]] = defaultdict(list)
    for mismatch in report.mismatches:
        wording = _NUMBER.sub("", mismatch["detail"])
        folded[place_of(mismatch["name"]).part, _fault(mismatch), wording].append(mismatch)
    # Parts that went wrong in one way in the same places share a line.
    shared: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (_, fault, _), mismatches in folded.items():
        where, _, part = _where([place_of(m["name"]) for m in mismatches]).rpartition(", ")
        shared[where, fault + _details(mismatches)].append(part)
    for (where, what), parts in shared.items():
        lines.append(f"{where}{', ' * bool(where)}{listed(parts)}: {what}")
    return lines


def ranking(report: DiffReport) -> list[tuple[str, str]]:
    """Return (label, the few that changed most) for roles and for layers."""
    return [
        (f"{by}s", ", ".join(f"{row[by]} ({row['rel_rms']:.2g})" for row in rows[:_RANKED]))
        for by in ("role", "layer")
        if (rows := report.changes.get(f"{by}s"))
    ]


def error_map(report: DiffReport) -> list[tuple[str, str]]:
    """(label, one character for each layer). With many layers, a character stands for several."""
    failing = {mismatch["name"] for mismatch in report.mismatches}
    worst: dict[str, dict[int | None, float]] = defaultdict(dict)
    for name, error in report.errors.items():
        place = place_of(name)
        error = math.inf if error is None or name in failing else error
        worst[place.part][place.layer] = max(error, worst[place.part].get(place.layer, 0.0))
    layers = max((n + 1 for row in worst.values() for n in row if n is not None), default=0)
    if not layers:
        return []
    step = -(-layers // _MAP_WIDTH)
    width = -(-layers // step)
    ruler = "".join(str(column * step).ljust(10) for column in range(0, width, 10))
    rows = []
    shown = sorted(worst, key=lambda part: -max(worst[part].values()))[:_MAP_ROWS]
    for part in sorted(shown, key=lambda part: (None in worst[part], list(worst).index(part))):
        cells: dict[int, float] = defaultdict(float)
        for layer, error in worst[part].items():
            cells[(layer or 0) // step] = max(error, cells[(layer or 0) // step])
        rows.append((part, "".join(_mark(cells[i]) if i in cells else " " for i in range(width))))
    return [("layer", ruler), *rows]


def _mark(error: float) -> str:
    if error in (0, math.inf):
        return "X" if error else "."
    return str(min(max(round(-math.log10(error)), 0), 9))
