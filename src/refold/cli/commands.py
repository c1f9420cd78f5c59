"""The commands of the `refold` program."""

from typing import Annotated

import typer

from refold.cli import convert, diff, explain, imatrix, inspect, layouts
from refold.cli.flags import SectionedCommand
from refold.cli.terminal import show

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("convert", cls=SectionedCommand, epilog=convert.EXAMPLES)(convert.command)
app.command(
    "diff",
    short_help="Show that two checkpoints agree, or name the mistake.",
    cls=SectionedCommand,
    epilog=diff.EXAMPLES,
)(diff.command)
app.command("imatrix", cls=SectionedCommand, epilog=imatrix.EXAMPLES)(imatrix.command)
app.command("inspect", cls=SectionedCommand, epilog=inspect.EXAMPLES)(inspect.command)
app.command("explain", cls=SectionedCommand, epilog=explain.EXAMPLES)(explain.command)
app.command("layouts")(layouts.command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        show(f"refold {version('refold')}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Convert, quantize, reshard and verify LLM checkpoints, in fixed memory and without torch.

    Exit status: 0 done or same, 1 a difference or a problem was found, 2 the job could not be done.
    """
