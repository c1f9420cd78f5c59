"""The first lines of a report: what was shown, and about what."""

from typing import Any

from refold.compare.report import DiffReport


def reason(report: DiffReport, *, stored_bytes: bool = False) -> str:
    """Return why the verdict is what it is."""
    tensors = f"{report.tensors:,} tensors"
    if report.verdict == "identical":
        return f"{tensors} with the same {'bytes' if stored_bytes else 'values'}"
    if not report.tensors and (report.only_in_a or report.only_in_b):
        return f"{len(report.only_in_a):,} tensors only in A, {len(report.only_in_b):,} only in B"
    if not report.tensors and report.run and not report.config:
        return f"the engines {'agree' if report.passed else 'disagree'}"
    if report.verdict == "close":
        worst = max((error or 0 for error in report.errors.values()), default=0)
        ending = "" if report.passed else ", but --exact allows none"
        return f"{_describe_evidence(report)}; {tensors} with errors up to {worst:.2g}{ending}"
    of_tokenizer = sum(row["key"].startswith("tokenizer.") for row in report.config)
    counts = (
        (len(report.only_in_a), "only in A"),
        (len(report.only_in_b), "only in B"),
        (len(report.config) - of_tokenizer, "of the config's facts"),
        (of_tokenizer, "in the tokenizer"),
    )
    others = "".join(f"; {count:,} {what}" for count, what in counts if count)
    others += "; the engines disagree" if report.run and not report.run["passed"] else ""
    changed = f"; {_same_type(report)}" if report.same_type.get("differing") else ""
    return f"{len(report.mismatches):,} of {tensors} mismatch{others}{changed}"


def _describe_evidence(report: DiffReport) -> str:
    quantized = {"A": "A is the quantization of B", "B": "B is the quantization of A"}
    words = {
        "quantized": quantized.get(report.quantized_side or "", "one side quantizes the other"),
        "within_error": "only within the type's error",
        "rounded": "within the rounding of the two float types",
    }
    shown = {text: count for kind, text in words.items() if (count := report.evidence.get(kind))}
    same_type = [_same_type(report)] if report.evidence.get("same_type") else []
    if len(shown) == 1 and not same_type:
        return next(iter(shown))
    return "; ".join([*(f"{text} in {n:,} tensors" for text, n in shown.items()), *same_type])


def _same_type(report: DiffReport) -> str:
    counts = report.same_type
    return f"{counts['differing']:,} of {counts['values']:,} values differ in the same type"


def scope(report: DiffReport) -> str:
    """Return one line that says what was compared and what was not."""
    skipped = ", ".join(report.not_compared) or "nothing"
    return f"compared: {', '.join(report.compared)}; not compared: {skipped}"


def engine_figures(run: dict[str, Any]) -> str:
    figures = [f"{run['a']} against {run['b']}: {run['positions']:,} tokens"]
    if run.get("kl") is not None:
        figures.append(f"KL {run['kl']:.2g} (the types allow {run['allowed_kl']:.2g})")
        figures.append(f"the same top token at {run['same_top']:.1%}")
    return ", ".join(figures)
