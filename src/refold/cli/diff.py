"""`refold diff`."""

from typing import Annotated

import typer

from refold.basics.threads import default_threads
from refold.cli import flags
from refold.cli.flags import option
from refold.cli.terminal import print_json, progress_bar, show, show_table, warn
from refold.compare.report import DiffReport

EXAMPLES = """\b
Examples:
  refold diff model/ model.gguf
  refold diff model/ llama/ --exact
  refold diff model/ model.gguf --run --layers 0-3
  refold diff old.gguf new.gguf --bytes --only '*_exps.*'
"""

_MOST_LINES = 20
_Texts = list[str] | None


def command(
    a: Annotated[str, flags.source_argument("A")],
    b: Annotated[str, flags.source_argument("B")],
    exact: Annotated[
        bool, typer.Option("--exact", help="Fail unless every value is equal.")
    ] = False,
    stored_bytes: Annotated[
        bool, typer.Option("--bytes", help="Stored names, types, shapes and bytes must be equal.")
    ] = False,
    only: Annotated[
        _Texts, option("--only", "GLOB", "Compare only these tensors, or this group. Repeatable.")
    ] = None,
    group: Annotated[
        _Texts, option("--group", "NAME=GLOB", "Count these tensors as a group. Repeatable.")
    ] = None,
    from_a: Annotated[
        str | None, option("--from-a", "LAYOUT", "A's layout. Detected if absent.")
    ] = None,
    from_b: Annotated[
        str | None, option("--from-b", "LAYOUT", "B's layout. Detected if absent.")
    ] = None,
    run: Annotated[
        bool, typer.Option("--run", help="Also run each side in its own engine, on one text.")
    ] = False,
    python: Annotated[
        str | None, option("--python", "PYTHON", "For --run: a Python with transformers or mlx-lm.")
    ] = None,
    text: Annotated[
        str | None, option("--text", "FILE", "For --run: a text in place of the built-in one.")
    ] = None,
    layers: flags.Layers = None,
    base: flags.Base = None,
    settings: flags.Set = None,
    as_json: flags.Json = False,
) -> None:
    """Show that two checkpoints are the same model, or name the mistake."""
    from refold.api.diff import make_selection, options_of_sides, with_layers_and_engines
    from refold.compare.compare import Request, compare
    from refold.compare.pair import Workers

    options = options_of_sides(from_a, from_b, base, settings)
    selection = make_selection(only, group)
    with progress_bar("comparing") as progress:
        request = Request(Workers(default_threads(), progress), selection, exact, stored_bytes)
        request = with_layers_and_engines(request, layers, run=run, python=python, text=text)
        report = compare(a, b, options, request)
    warn(report.warnings)
    if as_json:
        print_json(vars(report))
    else:
        _summarise(report, stored_bytes, by_group=stored_bytes or bool(group))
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
