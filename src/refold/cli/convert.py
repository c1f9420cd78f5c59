"""`refold convert`."""

from typing import Annotated

import typer

from refold.api.keywords import make_options, thread_count
from refold.cli import flags
from refold.cli.convert_summary import summarise
from refold.cli.flags import option
from refold.cli.terminal import print_json, progress_bars, say, warn

EXAMPLES = """\b
Examples:
  refold convert model/ model.gguf --quant q4_k_m
  refold convert gpt-oss-20b/ bf16/ --dtype bf16
  refold convert model/ llama/ --to meta --tp 8 --verify
  refold convert base/ merged/ --lora tuned.nemo
"""

_Text = str | None


def command(
    src: Annotated[str, flags.source_argument("SRC")],
    dst: Annotated[str, typer.Argument(metavar="DST", help="The folder or file to write.")],
    to: Annotated[
        _Text,
        option("--to", "LAYOUT", "The layout to write, or a layout file. By default from DST."),
    ] = None,
    from_: flags.From = None,
    dtype: Annotated[
        _Text, option("--dtype", "bf16|f16|f32", "Decode quantized tensors and cast floats.")
    ] = None,
    quant: Annotated[
        _Text,
        option(
            "--quant",
            "NAME",
            "Quantize, by the target's own name: q4_k_m, mxfp4, fp8. "
            "Several, as a,b,c, need {quant} in DST.",
        ),
    ] = None,
    precision: Annotated[
        _Text, option("--precision", "FILE", "A YAML map that chooses a type for each tensor.")
    ] = None,
    imatrix: Annotated[
        _Text, option("--imatrix", "FILE", "Quantize with an importance matrix from llama-imatrix.")
    ] = None,
    fit: Annotated[
        _Text, option("--fit", "SIZE", "Choose the best types for a size, such as 4GB or 4.5bpw.")
    ] = None,
    save_precision: Annotated[
        _Text, option("--save-precision", "FILE", "Save the choice of --fit as a precision map.")
    ] = None,
    tp: Annotated[int, option("--tp", "N", "Tensor-parallel ranks to write.")] = 1,
    pp: Annotated[int, option("--pp", "N", "Pipeline stages to write.")] = 1,
    ep: Annotated[int, option("--ep", "N", "Expert-parallel ranks to write.")] = 1,
    experts: Annotated[
        _Text, option("--experts", "fused|split", "One tensor for all experts, or one for each.")
    ] = None,
    lora: Annotated[
        list[str] | None,
        option("--lora", "ADAPTER[:WEIGHT]", "Merge an adapter on the way. Repeatable."),
    ] = None,
    base: flags.Base = None,
    settings: flags.Set = None,
    entry: flags.Entry = None,
    drop: flags.Drop = None,
    rename: flags.Rename = None,
    container: Annotated[
        _Text,
        option(
            "--container",
            "safetensors|torch|torch_dist",
            "torch writes .bin files for old readers; torch_dist is for Megatron.",
        ),
    ] = None,
    max_shard_size: Annotated[
        _Text, option("--max-shard-size", "SIZE", "Such as 5GB (the default), 500MB or 2GiB.")
    ] = None,
    mmproj: Annotated[
        _Text, option("--mmproj", "FILE", "The GGUF that holds a GGUF source's other towers.")
    ] = None,
    layers: flags.Layers = None,
    text_only: Annotated[
        bool, typer.Option("--text-only", help="Keep only a multimodal model's language model.")
    ] = False,
    threads: Annotated[
        int | None, option("--threads", "N", "By default one for each core, up to 8.")
    ] = None,
    ray: Annotated[
        _Text, option("--ray", "ADDRESS", "Run on a Ray cluster; `local` starts one.")
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read the output back and compare it with the source.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan from headers, and write nothing.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing DST.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Write a checkpoint in another layout, type or sharding."""
    from refold.write.convert import Run, convert

    options = make_options(
        from_=from_,
        to=to,
        dtype=dtype,
        quant=quant,
        precision=precision,
        imatrix=imatrix,
        fit=fit,
        tp=tp,
        pp=pp,
        ep=ep,
        experts=experts,
        lora=lora,
        base=base,
        set=settings,
        container=container,
        max_shard_size=max_shard_size,
        text_only=text_only,
        layers=layers,
        mmproj=mmproj,
        entry=entry,
        drop=drop,
        rename=rename,
    )
    warned: list[str] = []

    def warn_once(warnings: list[str]) -> None:
        warn(warning for warning in warnings if warning not in warned)
        warned.extend(warnings)

    try:
        with progress_bars() as start_bar:
            run = Run(
                thread_count(threads),
                ray,
                verify,
                dry_run,
                force,
                save_precision,
                warn_once,
                start_bar,
            )
            report = convert(src, dst, options, run)
    except KeyboardInterrupt as interrupt:
        say(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())]))
        raise
    warn_once(report.warnings)
    if as_json:
        print_json(vars(report) | {"outputs": list(map(vars, report.outputs))})
    else:
        summarise(report)
