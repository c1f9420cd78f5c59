"""What `inspect` and `diff` print for a folder of several GGUFs: a row for each."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from refold.basics.sizes import format_size
from refold.cli.terminal import show, show_columns, warn
from refold.compare.report import DiffReport, merge_warnings


def show_inspected(summaries: Mapping[str, dict[str, Any]]) -> None:
    show_columns([_describe(name, summary) for name, summary in summaries.items()], right=(1, 2))
    for name, summary in summaries.items():
        for problem in summary.get("problems", ()):
            show(f"problem: {name}: {problem}")
    if all(summary.get("problems") == [] for summary in summaries.values()):
        show("No problem found.")
    warn(merge_warnings({name: summary["warnings"] for name, summary in summaries.items()}))


def _describe(name: str, summary: dict[str, Any]) -> dict[str, str]:
    sizes, parameters = Counter[str](), summary["parameters"]
    for row in summary["tensors"]:
        sizes[row["dtype"]] += row["bytes"]
    return {
        "file": name,
        "tensors": format_size(sizes.total()),
        "bits/weight": f"{8 * sizes.total() / parameters:.2f}" if parameters else "",
        "mostly": max(sizes, key=sizes.__getitem__, default=""),
        "family": summary["family"] or "",
    }


def show_compared(report: DiffReport) -> None:
    from refold.compare.summary import differences_in_words

    rows = []
    for name, each in report.files.items():
        run = each.run or {}
        measured = run.get("kl") is not None
        rows.append(
            {
                "file": name,
                "verdict": each.verdict,
                "KL": f"{run['kl']:.2g}" if measured else "",
                "types allow": f"{run['allowed_kl']:.2g}" if measured else "",
                "same top token": f"{run['same_top']:.1%}" if measured else "",
            }
        )
    show_columns(rows, right=(2, 3, 4))
    for name, each in report.files.items():
        for line in [] if each.passed else differences_in_words(each)[:3]:
            show(f"{name}: {line}")
