"""`refold inspect`."""

from collections import Counter
from typing import Annotated, Any

import typer

from refold.api.keywords import make_options
from refold.cli import flags
from refold.cli.terminal import print_json, say, show, show_table
from refold.conversion.report import family_name, tensor_rows
from refold.layouts.job import Job
from refold.layouts.loading import open_source, read_content, start_job
from refold.model.model import Model
from refold.sizes import format_size

EXAMPLES = """\b
Examples:
  refold inspect model/
  refold inspect model.gguf --tensors
  refold inspect download/ --check
"""


def command(
    src: Annotated[str, flags.source_argument("SRC")],
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    from_: flags.From = None,
    base: flags.Base = None,
    settings: flags.Set = None,
    as_json: flags.Json = False,
) -> None:
    """Say what a checkpoint is, from its headers."""
    job = start_job(make_options(from_=from_, base=base, set=settings), reads_values=False)
    summary = _summary(src, job)
    if as_json:
        print_json(summary)
    else:
        _show(summary, tensors)
    for warning in summary["warnings"]:
        say(f"warning: {warning}")


def _summary(src: str, job: Job) -> dict[str, Any]:
    opened = open_source(src, job)
    content = read_content(opened, job)
    warnings = job.notes.texts("warning")
    known = isinstance(content, Model) and content.family is not None
    return {
        "layout": opened.layout.name,
        "kind": opened.layout.kind,
        "evidence": opened.evidence,
        "family": family_name(content),
        "parameters": content.parameters,
        "ranks": len(opened.checkpoint.ranks),
        "config": content.maths if isinstance(content, Model) and known else {},
        "tensors": tensor_rows(opened.layout.joined(opened.checkpoint, job)),
        "warnings": warnings,
    }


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
