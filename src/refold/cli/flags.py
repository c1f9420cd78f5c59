"""Flags that several commands share."""

from typing import Annotated, Any

import typer


def option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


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
    option("--set", "KEY=VALUE", "Supply or override a fact, by its HF config name. Repeatable."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
