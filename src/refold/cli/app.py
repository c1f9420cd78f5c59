"""The `refold` program."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

from refold.cli import convert, diff, inspect, layouts
from refold.cli.terminal import print_json, say
from refold.errors import RefoldError, VerificationError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("convert", epilog=convert.EXAMPLES)(convert.command)
app.command(
    "diff", short_help="Show that two checkpoints agree, or name the mistake.", epilog=diff.EXAMPLES
)(diff.command)
app.command("inspect", epilog=inspect.EXAMPLES)(inspect.command)
app.command("layouts")(layouts.command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"refold {version('refold')}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Convert, reshard and verify LLM checkpoints, in fixed memory and without torch.

    Exit status: 0 done or same, 1 a difference or a problem was found, 2 the job could not be done.
    """


def main() -> None:
    atexit.register(gc.freeze)  # spares the collections that Python would run on its way out
    try:
        app(prog_name="refold")
    except RefoldError as error:
        _fail(str(error), 1 if isinstance(error, VerificationError) else 2)
    except Exception as error:
        if os.environ.get("REFOLD_TRACEBACK"):
            raise
        _fail(
            f"{type(error).__name__}: {error}\n"
            "This is a fault in refold. Set REFOLD_TRACEBACK=1 to see where it happened.",
            2,
        )


def _fail(message: str, status: int) -> None:
    say(f"error: {message}")
    if "--json" in sys.argv:
        print_json({"error": message})
    sys.exit(status)
