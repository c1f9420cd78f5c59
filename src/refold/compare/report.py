"""What a comparison found."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

Verdict = Literal["identical", "close", "different"]


@dataclass(frozen=True)
class DiffReport:
    """The fields are those of `refold diff --json`."""

    verdict: Verdict
    passed: bool  # false for `different`, and for `close` under `exact`
    tensors: int  # compared, which leaves out those on one side only
    only_in_a: list[str]
    only_in_b: list[str]
    mismatches: list[dict[str, Any]]  # name, group, kind, detail, max_abs, rel_rms
    config: list[dict[str, Any]]  # key, a, b
    groups: dict[str, dict[str, int]]  # by group: tensors, mismatches
    errors: dict[str, float | None] = field(repr=False)  # each tensor's relative RMS error
    layout_a: str = ""
    layout_b: str = ""
    warnings: list[str] = field(default_factory=list)
    # How many of the tensors that pass are `equal`, `rounded`, `quantized`, and so on.
    evidence: dict[str, int] = field(default_factory=dict)
    quantized_side: str | None = None  # "A" or "B", if all the `quantized` ones are on one side
    same_type: dict[str, int] = field(default_factory=dict)  # values, differing
    compared: list[str] = field(default_factory=list)  # such as `tensors`, `config`, `merges`
    not_compared: list[str] = field(default_factory=list)
    # If several tensors differ in their values: `roles` and `layers`, the most changed first.
    changes: dict[str, list[dict[str, Any]]] = field(default_factory=dict, repr=False)
    run: dict[str, Any] | None = None  # what the engines gave, under `--run`
    # If B is a folder of several GGUFs, the report of each. The other fields are then the worst's.
    files: dict[str, "DiffReport"] = field(default_factory=dict, repr=False)


def report_of_files(files: dict[str, DiffReport]) -> DiffReport:
    """Return the worst of the reports, with all of them under `files`."""
    order = get_args(Verdict)
    worst = max(files.values(), key=lambda each: (not each.passed, order.index(each.verdict)))
    warnings = merge_warnings({name: report.warnings for name, report in files.items()})
    return replace(worst, warnings=warnings, files=files)


def merge_warnings(by_file: Mapping[str, list[str]]) -> list[str]:
    """Return each warning once, with its files unless all have it."""
    files: dict[str, list[str]] = {}
    for name, warnings in by_file.items():
        for warning in dict.fromkeys(warnings):
            files.setdefault(warning, []).append(name)
    return [
        text if len(names) == len(by_file) else f"{text} (in {', '.join(names)})"
        for text, names in files.items()
    ]
