"""`refold inspect`."""

import json
from collections import Counter
from typing import Annotated, Any, NamedTuple

import typer

from refold.basics.errors import RefoldError, TransientError
from refold.basics.options import options_of, parse_options
from refold.basics.sizes import format_size
from refold.cli import flags
from refold.cli.folders import show_inspected
from refold.cli.terminal import print_json, progress_bar, say, show, show_table
from refold.containers.documents import Document
from refold.containers.gguf.reader import find_several_ggufs
from refold.containers.weight_set import WeightSource
from refold.model.adapter import Adapter
from refold.model.cards.names import last_part, title
from refold.model.job import Job
from refold.model.mapping.stored_roles import find_roles
from refold.model.model import Model
from refold.model.options import OF_THE_SOURCE, Options
from refold.pipeline import prompting
from refold.pipeline.reading import Opened, open_source, read_content, start_job
from refold.pipeline.registry import all_layouts
from refold.pipeline.trainers import gather
from refold.storage.folder import Source
from refold.storage.locate import locate
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors
from refold.write.report import family_name, tensor_rows

_WIDEST = 80  # characters of a value
EXAMPLES = """\b
Examples:
  refold inspect model/
  refold inspect model.gguf --tensors
  refold inspect model.gguf --metadata
  refold inspect ggufs/
  refold inspect download/ --check
"""


class _Parts(NamedTuple):
    """The parts of a summary that are made only if they will be shown."""

    metadata: bool
    roles: bool


@flags.with_flags(*options_of(Options, OF_THE_SOURCE))
def command(
    src: Annotated[str, flags.source_argument("SRC")],
    tensors: Annotated[
        bool, typer.Option("--tensors", help="List every tensor, with its roles.")
    ] = False,
    metadata: Annotated[
        bool, typer.Option("--metadata", help="List every key of a GGUF or of the config.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Read everything, and exit 1 if anything is wrong.")
    ] = False,
    as_json: flags.Json = False,
    **keywords: Any,
) -> None:
    """Say what a checkpoint is, from its headers."""
    options, parts = parse_options(Options, keywords), _Parts(metadata, roles=tensors or as_json)
    source = locate(src, headers_only=not check)
    if options.from_ in (None, "gguf") and (several := find_several_ggufs(source)):
        if (tensors or metadata) and not as_json:
            raise RefoldError(f"{src}: holds several GGUFs. To list what one holds, name it.")
        summaries = {name: _inspect(each, options, parts, check) for name, each in several.items()}
        print_json({"files": summaries}) if as_json else show_inspected(summaries)
        raise typer.Exit(1 if any(each.get("problems") for each in summaries.values()) else 0)
    summary = _inspect(source, options, parts, check)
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


def _inspect(source: Source, options: Options, parts: _Parts, check: bool) -> dict[str, Any]:
    job = start_job(options, reads_values=check)
    if check:
        return _run_checks(source, job, parts)
    opened = open_source(source, job)
    return _summary(opened, read_content(opened), job.notes, parts)


def _summary(
    opened: Opened,
    content: Model | Adapter,
    notes: Notes,
    parts: _Parts,
    *,
    join_ranks: bool = True,
) -> dict[str, Any]:
    identity = _identity(content, notes) if isinstance(content, Model) else {}
    warnings = notes.texts("warning", "refused")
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
        **identity,
        **_measure_cache(opened, content, identity.get("context")),
        **({"metadata": _stored_keys(content, checkpoint.config)} if parts.metadata else {}),
        "config": content.maths if isinstance(content, Model) and known else {},
        "tensors": _with_roles(content, stored) if parts.roles else tensor_rows(stored),
        "warnings": warnings,
    }


def _measure_cache(opened: Opened, content: Model | Adapter, context: int | None) -> dict[str, Any]:
    cache = opened.layout.find_cache(content) if isinstance(content, Model) else None
    return {
        "cache_bytes_per_token": cache.bytes_per_token if cache else None,
        "cache_bytes": cache.size(context) if cache and context else None,
    }


def _with_roles(content: Model | Adapter, stored: Tensors) -> list[dict[str, Any]]:
    roles = find_roles(content, stored) if isinstance(content, Model) and content.family else {}
    return [row | {"roles": roles.get(row["name"], [])} for row in tensor_rows(stored)]


def _identity(model: Model, notes: Notes) -> dict[str, Any]:
    """Return what a publisher checks first. A damaged side file does not hide the rest."""
    name = model.card.name or title(last_part(model.card.identifier))
    found: dict[str, Any] = {"name": name, "context": prompting.context_length(model)}
    try:
        found["end_tokens"] = prompting.end_tokens(model)
        found["chat_template"] = prompting.has_chat_template(model)
    except RefoldError as error:
        notes.add("warning", str(error))
    return found


def _stored_keys(content: Model | Adapter, config: Document | None) -> Document:
    if metadata := content.origin.metadata:
        return {key: value.plain for key, value in metadata.items()}
    return config or content.origin.config or {}


def _run_checks(source: Source, job: Job, parts: _Parts) -> dict[str, Any]:
    """Once a checkpoint is found, whatever stops its reading is one of its problems."""
    from refold.basics.threads import default_threads
    from refold.compare.health import problems_of, problems_of_unreadable
    from refold.compare.pair import Workers
    from refold.compare.side import read_side

    summary: dict[str, Any] = {"layout": None, "family": None, "parameters": None, "tensors": []}
    try:
        opened = open_source(source, job)
        summary["layout"] = opened.layout_name
        side = read_side(opened)
        with progress_bar("checking") as progress:
            workers = Workers(default_threads(), progress)
            problems = problems_of(opened, side, job.notes, workers)
        summary = _summary(opened, side.content, job.notes, parts, join_ranks=not side.problem)
    except TransientError:
        raise
    except RefoldError as error:
        if not summary["layout"] and not _shows_signs(source, job.options.from_):
            raise
        with progress_bar("checking") as progress:
            workers = Workers(default_threads(), progress)
            problems = problems_of_unreadable(source, error, job.notes, workers)
    problems = list(dict.fromkeys([*problems, *job.notes.texts("refused")]))
    return summary | {"warnings": job.notes.texts("warning"), "problems": problems}


def _shows_signs(source: Source, layout: str | None) -> bool:
    """Return whether there is a checkpoint at all, even one too damaged to be told apart."""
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
        *([("name", summary["name"])] if "name" in summary else []),
        ("layout", f"{summary['layout']} {summary['kind']} ({summary['evidence']})"),
        ("family", summary["family"] or "unknown architecture"),
        ("parameters", f"{summary['parameters']:,}"),
        ("tensors", f"{len(rows):,} in {format_size(sum(row['bytes'] for row in rows))}: {types}"),
    ]
    if summary["ranks"] > 1:
        lines.append(("ranks", summary["ranks"]))
    if context := summary.get("context"):
        lines.append(("context", f"{context:,} tokens"))
    if (per_token := summary.get("cache_bytes_per_token")) is not None:
        whole = summary["cache_bytes"]
        in_all = f"{format_size(whole)} at that context; " if whole else ""
        lines.append(("cache", f"{in_all}a further token adds {format_size(per_token)}"))
    if "chat_template" in summary:
        lines.append(("end tokens", ", ".join(map(str, summary["end_tokens"])) or "none"))
        lines.append(("chat template", "yes" if summary["chat_template"] else "no"))
    facts = summary["config"].items()
    show_table([*lines, *((key, f"{value!s:.100}") for key, value in facts if value is not None)])
    if "metadata" in summary:
        show()
        show_table((key, _shorten(value)) for key, value in summary["metadata"].items())
    if each_tensor:
        show()
        show_table(
            (row["name"], row["dtype"], row["shape"], " ".join(row["roles"])) for row in rows
        )


def _shorten(value: Any) -> str:
    """Return a value cut to fit a line. `--json` has it in full."""
    text = json.dumps(value[:_WIDEST] if isinstance(value, list) else value, ensure_ascii=False)
    if len(text) <= _WIDEST or not isinstance(value, list | str):
        return text
    unit = "items" if isinstance(value, list) else "characters"
    return f"{text[:_WIDEST]}... ({len(value):,} {unit})"
