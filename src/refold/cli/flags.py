"""A command's flags and its `--help`, made from the declared options."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from refold.basics.options import Option
from refold.pipeline.registry import LAYOUT_NAMES, all_layouts
from refold.pipeline.trainers import TRAINER_NAMES

_Command = TypeVar("_Command", bound=Callable[..., None])
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


class SectionedCommand(TyperCommand):
    """Lists each flag under the heading of its section."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": []}
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Other"
            if record := parameter.get_help_record(ctx):
                heading = getattr(parameter, "rich_help_panel", None) or usual
                sections.setdefault(heading, []).append(record)
        for heading in sorted(filter(sections.get, sections), key="Other".__eq__):
            with formatter.section(heading):
                formatter.write_dl(sections[heading], col_max=22)


def with_flags(*options: Option) -> Callable[[_Command], _Command]:
    """Give a command a flag for each option. It receives them as its `**keywords`."""

    def decorate(command: Any) -> Any:
        own = inspect.signature(command)
        parameters = [*[*own.parameters.values()][:-1], *map(_parameter, options)]
        command.__signature__ = own.replace(parameters=parameters)
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def _parameter(option: Option) -> inspect.Parameter:
    flag = typer.Option(
        option.flag,
        metavar=option.metavar or None,
        help=option.help + " Repeatable." * option.repeats,
        show_default=False,
        autocompletion=_completer(option.metavar),
        rich_help_panel=option.section,
    )
    kind = list[str] if option.repeats else int if option.counts else str
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if option.metavar else False,
        annotation=Annotated[kind | None if option.metavar else bool, flag],
    )


def _completer(metavar: str) -> Callable[[], list[str]] | None:
    """Return what lists the values that a shell offers. For a path it offers files by itself."""
    if metavar == "LAYOUT":
        return lambda: sorted([*LAYOUT_NAMES, *TRAINER_NAMES])
    if metavar == "TYPE":
        return lambda: sorted({quant for layout in all_layouts() for quant in layout.quants})
    return (lambda: metavar.split("|")) if "|" in metavar else None


def source_argument(metavar: str) -> Any:
    return typer.Argument(metavar=metavar, help="A folder, a file, a hub name or a URL.")
