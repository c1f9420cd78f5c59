"""What `refold convert` prints for people."""

import re
from collections import Counter, defaultdict

from refold.basics.sizes import format_size
from refold.cli.terminal import show, show_table
from refold.write.report import ConvertReport

# The notes that say no more than which type became which. The table of types takes their place.
_TYPE_CHANGE = re.compile(
    r"(?:Cast|Decoded|Quantized|Requantized) (\S+) to (\S+?)(?:, which (?:is exact|rounds))?: "
)


def summarise(report: ConvertReport) -> None:
    for output in report.outputs or [report]:
        _summarise_one(output, alone=not report.outputs)
    if report.outputs:
        verb = "Would write" if report.dry_run else "Wrote"
        size = format_size(report.bytes)
        show(f"{verb} {len(report.outputs)} outputs, {size}{_time(report)}")


def _time(report: ConvertReport) -> str:
    return "" if report.dry_run else f" in {report.seconds:.1f} s"


def _summarise_one(report: ConvertReport, alone: bool) -> None:
    if report.dry_run and alone:
        _show_plan(report)
    files = len(report.files)
    verb = "Would write" if report.dry_run else "Wrote"
    time = _time(report) if alone else ""
    show(
        f"{verb} {report.destination}: {report.family or 'unknown architecture'}, "
        f"{report.from_layout} to {report.to_layout}"
    )
    show(
        f"  {len(report.tensors):,} tensors, {files:,} file{'s' * (files > 1)}, "
        f"{format_size(report.bytes)} ({report.bits_per_weight:.2f} bits per weight){time}"
    )
    _show_types_and_notes(report)
    if not (report.lossy or report.accepted):
        show("  No step is lossy.")
    outcomes = {"mended": report.mended, "accepted": report.accepted, "edited": report.edited}
    named = [f"{what} {', '.join(names)}" for what, names in outcomes.items() if names]
    if report.verified and report.lacks_tokenizer:
        show("  The source has no tokenizer, so the verdict is of its weights and config alone.")
    if report.verified and named:
        show(f"  Verified against the source, with these changes: {'; '.join(named)}.")
    elif report.verified:
        show(f"  Verified: {report.verified} to the source.")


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
