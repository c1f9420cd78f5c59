"""`refold inspect`."""

from collections import Counter
from typing import Annotated, Any

import typer

from refold.api.keywords import make_options
from refold.cli import flags
from refold.cli.terminal import print_json, progress_bar, say, show, show_table
from refold.containers.weight_set import WeightSource
from refold.conversion.report import family_name, tensor_rows
from refold.errors import RefoldError, TransientError
from refold.job import Job
from refold.model.adapter import Adapter
from refold.model.model import Model
from refold.pipeline.reading import Opened, open_source, read_content, start_job
from refold.pipeline.registry import all_layouts
from refold.pipeline.trainers import gather
from refold.sizes import format_size
from refold.storage.folder import Source
from refold.storage.locate import locate

EXAMPLES = """\b
Examples:
  refold inspect model/
  refold inspect model.gguf --tensors
  refold inspect download/ --check
"""


def command(
    src: Annotated[str, flags.source_argument("SRC")],
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Read everything, and exit 1 if anything is wrong.")
    ] = False,
    from_: flags.From = None,
    base: flags.Base = None,
    settings: flags.Set = None,
    entry: flags.Entry = None,
    drop: flags.Drop = None,
    rename: flags.Rename = None,
    as_json: flags.Json = False,
) -> None:
    """Say what a checkpoint is, from its headers."""
    options = make_options(
        from_=from_, base=base, set=settings, entry=entry, drop=drop, rename=rename
    )
    job = start_job(options, reads_values=check)
    if check:
        summary = _checked(src, job)
    else:
        opened = open_source(src, job)
        summary = _summary(opened, read_content(opened), job)
    if as_json:
        print_json(summary)
    else:
        if summary["tensors"]:
            _show(summary, tensors)
        if check:
            _show_problems(summary["problems"])
    for warning in summary["warnings"]:
        say(f"warning: {warning}")
    raise typer.Exit(1 if summary.get("problems") else 0)


def _summary(
    opened: Opened, content: Model | Adapter, job: Job, *, join_ranks: bool = True
) -> dict[str, Any]:
    warnings = job.notes.texts("warning")
    known = isinstance(content, Model) and content.family is not None
    checkpoint = opened.checkpoint
    stored = opened.layout.joined(checkpoint, opened.job) if join_ranks else checkpoint.ranks[0]
    return {
        "layout": opened.layout_name,
        "kind": opened.layout.kind,
        "evidence": opened.evidence,
        "family": family_name(content),
        "parameters": content.parameters,
        "ranks": len(checkpoint.ranks),
        "config": content.maths if isinstance(content, Model) and known else {},
        "tensors": tensor_rows(stored),
        "warnings": warnings,
    }


def _checked(src: str, job: Job) -> dict[str, Any]:
    """Once a checkpoint is found, whatever stops its reading is one of its problems."""
    from refold.comparison.health import problems_of, problems_of_unreadable
    from refold.comparison.pair import Workers
    from refold.comparison.side import read_side
    from refold.threads import default_threads

    source = locate(src)
    summary: dict[str, Any] = {"layout": None, "family": None, "parameters": None, "tensors": []}
    try:
        opened = open_source(source, job)
        summary["layout"] = opened.layout_name
        side = read_side(opened)
        with progress_bar("checking") as progress:
            workers = Workers(default_threads(), progress)
            problems = problems_of(opened, side, job.notes, workers)
        summary = _summary(opened, side.content, job, join_ranks=not side.problem)
    except TransientError:
        raise
    except RefoldError as error:
        if not summary["layout"] and not _shows_signs(source, job.options.from_):
            raise
        with progress_bar("checking") as progress:
            workers = Workers(default_threads(), progress)
            problems = problems_of_unreadable(source, error, job.notes, workers)
    return {"warnings": job.notes.texts("warning")} | summary | {"problems": problems}


def _shows_signs(source: Source, layout: str | None) -> bool:
    """Whether there is a checkpoint at all, even one too damaged to be told apart."""
    try:
        in_pieces = gather(WeightSource(source.folder, source.file), None)
        return bool(in_pieces) or any(each.detect(source) for each in all_layouts(layout))
    except RefoldError:
        return True


def _show_problems(problems: list[str]) -> None:
    for problem in problems:
        show(f"problem: {problem}")
    if not problems:
        show("No problem found.")


def _show(summary: dict[str, Any], each_tensor: bool) -> None:
    rows = summary["tensors"]
    counts = Counter(row["dtype"] for row in rows)
    types = ", ".join(f"{count:,} {dtype}" for dtype, count in counts.most_common())
    lines = [
        ("layout", f"{summary['layout']} {summary['kind']} ({summary['evidence']})"),
        ("family", summary["family"] or "unknown architecture"),
        ("parameters", f"{summary['parameters']:,}"),
        ("tensors", f"{len(rows):,} in {format_size(sum(row['bytes'] for row in rows))}: {types}"),
    ]
    if summary["ranks"] > 1:
        lines.append(("ranks", summary["ranks"]))
    facts = summary["config"].items()
    show_table([*lines, *((key, f"{value!s:.100}") for key, value in facts if value is not None)])
    if each_tensor:
        show()
        show_table((row["name"], row["dtype"], row["shape"]) for row in rows)
