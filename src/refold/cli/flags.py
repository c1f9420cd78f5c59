"""Flags that several commands share."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from refold.pipeline.registry import LAYOUT_NAMES, all_layouts
from refold.pipeline.trainers import TRAINER_NAMES


def option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(
        flag, metavar=metavar, help=text, show_default=False, autocompletion=_completer(metavar)
    )


def _completer(metavar: str) -> Callable[[], list[str]] | None:
    """The values that a shell offers. For a path it offers files by itself."""
    if metavar == "LAYOUT":
        return lambda: sorted([*LAYOUT_NAMES, *TRAINER_NAMES])
    if metavar == "NAME":
        return lambda: sorted({quant for layout in all_layouts() for quant in layout.quants})
    return (lambda: metavar.split("|")) if "|" in metavar else None


def source_argument(metavar: str) -> Any:
    return typer.Argument(metavar=metavar, help="A folder, a file, a hub name or a URL.")


From = Annotated[
    str | None,
    option("--from", "LAYOUT", "The source's layout, or a layout file. Detected if absent."),
]
Base = Annotated[
    str | None,
    option("--base", "MODEL", "Supplies what the source lacks: config, tokenizer, frozen tensors."),
]
Set = Annotated[
    list[str] | None,
    option("--set", "KEY=VALUE", "Give a fact by its HF name. @FILE reads a file. Repeatable."),
]
Entry = Annotated[
    str | None, option("--entry", "KEY", "Which of several state dicts to read: actor, ema.")
]
Drop = Annotated[
    list[str] | None, option("--drop", "GLOB", "Leave out these stored tensors. Repeatable.")
]
Rename = Annotated[
    list[str] | None,
    option("--rename", "OLD=NEW", "Replace a prefix of the stored names. Repeatable."),
]
Layers = Annotated[
    str | None, option("--layers", "RANGES", "Only these layers, renumbered, as in 0-3,10.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
