"""`refold imatrix`."""

from dataclasses import replace
from typing import Annotated, Any

import typer

from refold.api.imatrix import IMATRIX_OPTIONS, run_imatrix
from refold.basics.options import parse_options
from refold.basics.sizes import format_size
from refold.cli import flags
from refold.cli.terminal import print_json, progress_bars, show, warn
from refold.model.options import CALIBRATING
from refold.write.options import Run

EXAMPLES = """\b
Examples:
  refold imatrix model/ imatrix.gguf --text sample.txt
  refold imatrix base/ imatrix.gguf --text chats.jsonl --lora tuned/ --tokens 100000
"""
_TEXT = typer.Option(
    "--text",
    metavar="TEXT",
    help="Plain text, or JSON Lines with a text field.",
    rich_help_panel=CALIBRATING,
)


@flags.with_flags(*IMATRIX_OPTIONS)
def command(
    src: Annotated[str, flags.source_argument("SRC")],
    dst: Annotated[str, typer.Argument(metavar="DST", help="The GGUF file to write.")],
    text: Annotated[str, _TEXT],
    as_json: flags.Json = False,
    **keywords: Any,
) -> None:
    """Run a model on a text, and write its importance matrix."""
    with progress_bars() as start_bar:
        run = replace(parse_options(Run, keywords), start_step=start_bar)
        report = run_imatrix(src, dst, text, keywords, run)
    warn(report.warnings)
    if as_json:
        print_json(vars(report))
    else:
        show(f"Wrote {report.destination}: an importance matrix of {report.source}")
        show(
            f"  {report.entries:,} entries from {report.tokens:,} tokens ({report.device}), "
            f"{format_size(report.bytes)} in {report.seconds:.1f} s"
        )
