"""What `refold convert` prints for people."""

import os
import re
from collections import Counter, defaultdict

from refold.basics.sizes import format_size
from refold.cli.terminal import show, show_columns, show_command, show_table
from refold.write.report import ConvertReport

# The notes that say no more than which type became which. The table of types takes their place.
_TYPE_CHANGE = re.compile(
    r"(?:Cast|Decoded|Quantized|Requantized) (\S+) to (\S+?)(?:, which (?:is exact|rounds))?: "
)
# Those that a set's table takes the place of. Quantizing twice, or rounding floats, is not routine.
_IN_THE_TABLE = re.compile(r"Quantized |(Cast|Decoded) .*which is exact|--verify: |Calibrated on ")
_ENGINES = {"gguf": "llama.cpp", "mlx": "mlx-lm", "hf": "transformers"}


def summarise(report: ConvertReport) -> None:
    if report.outputs:
        _summarise_set(report)
    elif report.kept:
        show(f"Kept {report.destination}, which an earlier run of this job wrote.")
        _show_verdict(report)
    else:
        _summarise_one(report)


def _summarise_set(report: ConvertReport) -> None:
    made = [output for output in report.outputs if not output.kept]
    kept, size = len(report.outputs) - len(made), sum(output.bytes for output in made)
    count = f"{len(made)} output{'s' * (len(made) != 1)}, {format_size(size)}{_time(report)}"
    show(f"{_verb(report)} {count}{f', and kept {kept}' * bool(kept)}: {_journey(report)}")
    levels = {"note": report.notes, "open": report.open_choices, "lossy": report.lossy}
    for level, texts in levels.items():
        for text in (text for text in texts if not _IN_THE_TABLE.match(text)):
            show(f"  {level}: {text}")
    if changes := _list_changes(report):
        show(f"  Changes from the source: {changes}.")
    _show_caveats(report)
    folder = os.path.dirname(report.destination.partition("{quant}")[0])
    rows = [
        {
            f"in {folder or os.curdir}": output.destination.removeprefix(folder).lstrip("/\\"),
            "size": format_size(output.bytes),
            "bits/weight": f"{output.bits_per_weight:.2f}",
            "KL": "" if output.kl is None else f"{output.kl:.3g}",
            "verified": output.verified or "",
            "": "kept" * output.kept,
        }
        for output in report.outputs
    ]
    show_columns(rows, "  ", right=(1, 2))


def _summarise_one(report: ConvertReport) -> None:
    if report.dry_run:
        _show_plan(report)
    files = len(report.files)
    show(f"{_verb(report)} {report.destination}: {_journey(report)}")
    show(
        f"  {len(report.tensors):,} tensors, {files:,} file{'s' * (files > 1)}, "
        f"{format_size(report.bytes)} ({report.bits_per_weight:.2f} bits per weight){_time(report)}"
    )
    _show_types_and_notes(report)
    if not (report.lossy or report.accepted or report.caveats):
        show("  No step is lossy.")
    _show_verdict(report)


def _show_caveats(report: ConvertReport) -> None:
    if report.caveats:
        show(f"  Right only within what the warnings say of: {', '.join(report.caveats)}.")


def _show_verdict(report: ConvertReport) -> None:
    _show_caveats(report)
    if not report.verified:
        return
    if report.lacks_tokenizer:
        show("  The source has no tokenizer, so the verdict is of its weights and config alone.")
    if changes := _list_changes(report):
        show(f"  Verified against the source, with these changes: {changes}.")
    else:
        show(f"  Verified: {report.verified} to the source.")
    layouts = {report.from_layout, report.to_layout}
    runs = len(layouts) == 2 and layouts <= _ENGINES.keys() and not report.lacks_tokenizer
    if runs and not report.edited and (len(report.files) == 1 or os.path.isdir(report.destination)):
        show(f"  To check with {_ENGINES[report.to_layout]}, run:")
        show_command("refold", "diff", report.source, report.destination, "--run")


def _list_changes(report: ConvertReport) -> str:
    outcomes = {"mended": report.mended, "accepted": report.accepted, "edited": report.edited}
    return "; ".join(f"{what} {', '.join(names)}" for what, names in outcomes.items() if names)


def _verb(report: ConvertReport) -> str:
    return "Would write" if report.dry_run else "Wrote"


def _journey(report: ConvertReport) -> str:
    return f"{report.family or 'unknown architecture'}, {report.from_layout} to {report.to_layout}"


def _time(report: ConvertReport) -> str:
    return "" if report.dry_run else f" in {report.seconds:.1f} s"


def _show_plan(report: ConvertReport) -> None:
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


def _show_types_and_notes(report: ConvertReport) -> None:
    counts, sizes = Counter[str](), Counter[str]()
    for row in report.tensors:
        counts[row["dtype"]] += 1
        sizes[row["dtype"]] += row["bytes"]
    origins, lines = defaultdict[str, list[str]](list), []
    levels = {"note": report.notes, "open": report.open_choices, "lossy": report.lossy}
    for level, texts in levels.items():
        for text in texts:
            if (change := _TYPE_CHANGE.match(text)) and change[2] in counts:
                origins[change[2]].append(
                    f"{change[1]}, {'lossy' if level == 'lossy' else 'exact'}"
                )
            else:
                lines.append(f"  {level}: {text}")
    if origins:
        rows = [
            (dtype, f"{counts[dtype]:,}", format_size(size), "; ".join(origins[dtype]) or "kept")
            for dtype, size in sizes.most_common()
        ]
        show_table([("type", "tensors", "size", "from"), *rows], "    ", right=(1, 2))
    for line in lines:
        show(line)
