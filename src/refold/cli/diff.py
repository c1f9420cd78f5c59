"""`refold diff`."""

from typing import Annotated, Any

import typer

from refold.cli import flags
from refold.cli.folders import show_compared
from refold.cli.terminal import print_json, progress_bar, show, show_table, warn
from refold.compare.options import DIFF_OPTIONS
from refold.compare.report import DiffReport

EXAMPLES = """\b
Examples:
  refold diff model/ model.gguf
  refold diff model/ llama/ --exact
  refold diff model/ model.gguf --run --layers 0-3
  refold diff model/ ggufs/ --run
  refold diff old.gguf new.gguf --bytes --only '*_exps.*'
"""

_MOST_LINES = 20


@flags.with_flags(*DIFF_OPTIONS)
def command(
    a: Annotated[str, flags.source_argument("A")],
    b: Annotated[str, flags.source_argument("B")],
    as_json: flags.Json = False,
    **keywords: Any,
) -> None:
    """Show that two checkpoints are the same model, or name the mistake."""
    from refold.api.diff import run_diff

    with progress_bar("comparing") as progress:
        report = run_diff(a, b, keywords, progress)
    warn(report.warnings)
    if as_json:
        print_json(vars(report) | {"files": {name: vars(r) for name, r in report.files.items()}})
    elif report.files:
        show_compared(report)
    else:
        _summarise(report, keywords["bytes"], by_group=bool(keywords["bytes"] or keywords["group"]))
    raise typer.Exit(0 if report.passed else 1)


def _summarise(report: DiffReport, stored_bytes: bool, *, by_group: bool) -> None:
    from refold.compare.summary import LEGEND, differences_in_words, error_map, ranking
    from refold.compare.verdict_words import engine_figures, reason, scope

    layouts = f"{report.layout_a} against {report.layout_b}"
    show(f"{report.verdict}: {reason(report, stored_bytes=stored_bytes)} ({layouts})")
    lines = differences_in_words(report)
    for line in lines[:_MOST_LINES]:
        show(f"  {line}")
    if len(lines) > _MOST_LINES:
        show(f"  and {len(lines) - _MOST_LINES:,} more lines; --json lists everything")
    if report.run:
        show(engine_figures(report.run))
    show(scope(report))
    if ranked := ranking(report):
        show()
        show_table(((f"most changed {what}", which) for what, which in ranked), "  ")
    if by_group:
        show()
        show_table(
            (
                (name, f"{counts['mismatches']:,} of {counts['tensors']:,} tensors differ")
                for name, counts in report.groups.items()
            ),
            "  ",
        )
    if (report.mismatches or any(report.errors.values())) and (rows := error_map(report)):
        show()
        show_table([*rows, ("", LEGEND)], "  ")
