"""`refold convert`."""

from typing import Annotated

import typer

from refold.api.keywords import make_options, thread_count
from refold.cli import flags
from refold.cli.flags import option
from refold.cli.terminal import print_json, progress_bar, say, show, show_table
from refold.conversion.report import ConvertReport
from refold.sizes import format_size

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
        _Text, option("--quant", "NAME", "Quantize, by the target's own name: q4_k_m, mxfp4, fp8.")
    ] = None,
    precision: Annotated[
        _Text, option("--precision", "FILE", "A YAML map that chooses a type for each tensor.")
    ] = None,
    tp: Annotated[int, option("--tp", "N", "Tensor-parallel ranks to write.")] = 1,
    pp: Annotated[int, option("--pp", "N", "Pipeline stages to write.")] = 1,
    experts: Annotated[
        _Text, option("--experts", "fused|split", "One tensor for all experts, or one for each.")
    ] = None,
    lora: Annotated[
        list[str] | None, option("--lora", "ADAPTER", "Merge an adapter on the way. Repeatable.")
    ] = None,
    base: flags.Base = None,
    settings: flags.Set = None,
    container: Annotated[
        _Text,
        option("--container", "safetensors|torch", "torch writes .bin files for old readers."),
    ] = None,
    max_shard_size: Annotated[
        _Text, option("--max-shard-size", "SIZE", "Such as 5GB (the default), 500MB or 2GiB.")
    ] = None,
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
    from refold.conversion.convert import RESUME_HINT, Run, convert

    options = make_options(
        from_=from_,
        to=to,
        dtype=dtype,
        quant=quant,
        precision=precision,
        tp=tp,
        pp=pp,
        experts=experts,
        lora=lora,
        base=base,
        set=settings,
        container=container,
        max_shard_size=max_shard_size,
        text_only=text_only,
    )
    with progress_bar("converting") as progress:
        run = Run(thread_count(threads), ray, verify, dry_run, force, progress)
        try:
            report = convert(src, dst, options, run)
        except KeyboardInterrupt:
            say(f"Interrupted. {RESUME_HINT}")
            raise
    if as_json:
        print_json(vars(report))
    else:
        _summarise(report)
    for warning in report.warnings:
        say(f"warning: {warning}")


def _summarise(report: ConvertReport) -> None:
    if report.dry_run:
        show_table(
            (
                f"rank {row['rank']}  {row['name']}" if "rank" in row else row["name"],
                row["dtype"],
                row["shape"],
                format_size(row["bytes"]),
            )
            for row in report.tensors
        )
        show()
        show_table((file["name"], format_size(file["bytes"])) for file in report.files)
        show()
    files = len(report.files)
    verb = "Would write" if report.dry_run else "Wrote"
    time = "" if report.dry_run else f" in {report.seconds:.1f} s"
    show(
        f"{verb} {report.destination}: {report.family or 'unknown architecture'}, "
        f"{report.from_layout} to {report.to_layout}"
    )
    show(
        f"  {len(report.tensors):,} tensors, {files:,} file{'s' * (files > 1)}, "
        f"{format_size(report.bytes)} ({report.bits_per_weight:.2f} bits per weight){time}"
    )
    for label, texts in (("note", report.notes), ("open", report.open_choices)):
        for text in texts:
            show(f"  {label}: {text}")
    for text in report.lossy:
        show(f"  lossy: {text}")
    if not report.lossy:
        show("  No step is lossy.")
    if report.verified:
        show(f"  Verified: {report.verified} to the source.")
