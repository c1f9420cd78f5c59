"""`refold convert`."""

from dataclasses import replace
from typing import Annotated, Any

import typer

from refold.basics.options import options_of, parse_options
from refold.cli import flags
from refold.cli.convert_summary import summarise
from refold.cli.terminal import print_json, progress_bars, say, show, warn
from refold.model.options import Options
from refold.write.options import Run

EXAMPLES = """\b
Examples:
  refold convert model/ model.gguf --quant q4_k_m --verify
  refold convert model/ model.gguf --quant iq4_xs --calibrate text.txt
  refold convert model/ 'm-{quant}.gguf' --quant q4_k_m,q8_0 --card README.md
  refold convert model/ model-4bit/ --to mlx --quant q4
  refold convert model/ fp8/ --quant fp8
  refold convert model.gguf decoded/ --dtype bf16
  refold convert base/ merged/ --lora adapter/
  refold convert model/ start/ --to megatron --container torch_dist
  refold convert run/iter_0001000/ tuned/ --base model/
"""


@flags.with_flags(*options_of(Options), *options_of(Run))
def command(
    src: Annotated[str, flags.source_argument("SRC")],
    dst: Annotated[str, typer.Argument(metavar="DST", help="A folder, a file or an s3:// URL.")],
    as_json: flags.Json = False,
    **keywords: Any,
) -> None:
    """Write a checkpoint in another layout, type or sharding."""
    from refold.write.convert import run_conversion

    options, run = parse_options(Options, keywords), parse_options(Run, keywords)
    warned: list[str] = []

    def warn_once(warnings: list[str]) -> None:
        warn(warning for warning in warnings if warning not in warned)
        warned.extend(warnings)

    try:
        with progress_bars() as start_bar:
            run = replace(run, warn=warn_once, start_step=start_bar)
            report = run_conversion(src, dst, options, run)
    except KeyboardInterrupt as interrupt:
        say(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())]))
        raise
    warn_once(report.warnings)
    if as_json:
        print_json(vars(report) | {"outputs": list(map(vars, report.outputs))})
    else:
        summarise(report)
        if run.card is not None and not run.dry_run:
            show(f"Wrote the model card {run.card}")
