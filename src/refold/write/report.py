"""What a conversion did, or would do."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from refold.basics.errors import RefoldError
from refold.containers.gguf.file import MMPROJ
from refold.model.adapter import Adapter
from refold.model.model import Model
from refold.storage.locate import Location
from refold.tensors.cast_losses import NOT_FINITE, OVERFLOW, UNDERFLOW
from refold.tensors.notes import Level, Notes
from refold.tensors.packed import size_in_bytes
from refold.tensors.tally import Tally
from refold.tensors.tensor import Tensor
from refold.tokenizers.side_files import holds_tokenizer
from refold.write.saved_map import save_map

if TYPE_CHECKING:  # `inspect` needs this module, and no conversion
    from refold.pipeline.translation import Translation
    from refold.write.plan import Plan

_MUCH_LARGER = 1.05


def tensor_rows(tensors: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    return [
        {"name": name, "shape": list(t.shape), "dtype": t.codec.name, "bytes": size_in_bytes(t)}
        for name, t in tensors.items()
    ]


@dataclass(frozen=True)
class ConvertReport:
    """The fields are those of `refold convert --json`."""

    source: str
    destination: str
    from_layout: str
    to_layout: str
    family: str | None
    dry_run: bool
    parameters: int
    bytes: int  # of all files
    bits_per_weight: float
    files: list[dict[str, Any]] = field(repr=False)  # name, bytes
    tensors: list[dict[str, Any]] = field(repr=False)  # name, shape, dtype, bytes; and rank
    lossy: list[str]
    warnings: list[str]
    notes: list[str]
    open_choices: list[str]  # what a dry run could not decide without reading values
    overflows: int
    seconds: float
    verified: str | None = None  # the verdict of `--verify`
    underflows: int = 0
    # The names of the differences from the source, by their outcome.
    mended: list[str] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)  # by flags, and keys of `--set`
    caveats: list[str] = field(default_factory=list)
    lacks_tokenizer: bool = False  # the source is a model, and has none
    kl: float | None = None  # the divergence from the source, where it was measured
    same_top: float | None = None  # the share of those tokens with the source's likeliest next one
    label: str = ""  # what took the place of `{quant}` in DST
    kept: bool = False  # an earlier run had written it
    # In a set, the report of each output. The other fields then sum them up.
    outputs: list["ConvertReport"] = field(default_factory=list, repr=False)
    precision_map: dict[str, Any] | None = field(default=None, repr=False)  # what `--fit` chose

    def save_precision(self, path: Location) -> None:
        """Write the choice of `fit` as a precision map, replacing the file if there is one."""
        if self.precision_map is None:
            raise RefoldError("There is no choice to save, since this job had no single --fit.")
        save_map(self.precision_map, path)


@dataclass(frozen=True)
class ImatrixReport:
    """The fields are those of `refold imatrix --json`."""

    source: str
    destination: str
    entries: int
    tokens: int
    device: str
    bytes: int
    warnings: list[str]
    seconds: float


def build_report(
    translation: "Translation",
    destination: str,
    plan: "Plan",
    notes: Notes,
    tally: Tally,
) -> ConvertReport:
    """Return the report of one output, without how the job ran."""
    content, draft = translation.content, translation.draft
    overflows = _note_count(tally, OVERFLOW, notes, "lossy", "{:,} values overflowed to infinity")
    underflows = _note_count(tally, UNDERFLOW, notes, "lossy", "{:,} values underflowed to zero")
    _note_count(tally, NOT_FINITE, notes, "warning", "The source holds {:,} NaN or infinite values")
    ranks = [draft.typed] if draft.typed else draft.ranks
    tensors = [
        row | ({"rank": rank} if len(ranks) > 1 else {})
        for rank, stored in enumerate(ranks)
        for row in tensor_rows(stored)
    ]
    return ConvertReport(
        source=translation.opened.checkpoint.source.name,
        destination=destination,
        from_layout=translation.opened.layout_name,
        to_layout=translation.target.name,
        family=family_name(content),
        dry_run=False,
        parameters=content.parameters,
        bytes=plan.size,
        bits_per_weight=8 * sum(row["bytes"] for row in tensors) / max(1, content.parameters),
        files=[{"name": file.name, "bytes": file.size} for file in plan.files],
        tensors=tensors,
        lossy=notes.texts("lossy"),
        warnings=notes.texts("warning"),
        notes=notes.texts("info"),
        open_choices=notes.texts("open"),
        overflows=overflows,
        underflows=underflows,
        seconds=0.0,
        mended=notes.names("mended"),
        accepted=notes.names("accepted"),
        edited=notes.names("edited"),
        caveats=notes.names("caveat"),
        lacks_tokenizer=isinstance(content, Model) and not holds_tokenizer(content),
        precision_map=translation.fitted,
    )


def warn_of_growth(translation: "Translation") -> None:
    """Warn if a quantized model is quantized again in its own layout, only to become larger."""
    content, draft, job = translation.content, translation.draft, translation.job
    same_layout = translation.opened.layout.name == translation.target.name
    if not (isinstance(content, Model) and same_layout and content.main_codec.quantized):
        return
    after = [*(draft.typed or draft.ranks[0]).values()]
    in_blocks = sum(tensor.size for tensor in after if tensor.codec.quantized)
    if job.options.changes_weights or 2 * in_blocks <= content.parameters:
        return
    before = [*content.tensors.values(), *content.extras.values()]
    old, new = (8 * sum(map(size_in_bytes, ts)) / sum(t.size for t in ts) for ts in (before, after))
    if job.options.quantizes and new > _MUCH_LARGER * old:
        job.notes.add(
            "warning",
            f"The source has only {old:.1f} bits per weight, so nothing is gained by a larger "
            "type: the result is no better than the source. Start from the model in floats.",
        )


def merge_notes(notes: Mapping[str, Notes], level: Level) -> list[str]:
    """Return each note of a set once, with the labels of its outputs unless all have it."""
    found: dict[str, dict[str, str]] = {}
    for label, own in notes.items():
        for opening, whole in own.with_openings(level):
            found.setdefault(opening, {})[label] = whole
    every, merged = {label for label in notes if not label.startswith(MMPROJ)}, []
    for opening, texts in found.items():
        text = texts[next(iter(texts))] if len({*texts.values()}) == 1 else f"{opening}."
        merged.append(text if every <= texts.keys() else f"{text} (in {', '.join(texts)})")
    return merged


def report_of_set(
    reports: list[ConvertReport], notes: Mapping[str, Notes], destination: str
) -> ConvertReport:
    """Return the sum of the reports. `notes` are those of each output, by its label."""

    def merge_lists(name: str) -> list[str]:
        return list(dict.fromkeys(text for report in reports for text in getattr(report, name)))

    fitted = [report for report in reports if report.precision_map]
    verdicts = {report.verified for report in reports}
    return replace(
        reports[-1],
        destination=destination,
        bytes=sum(report.bytes for report in reports),
        bits_per_weight=sum(report.bits_per_weight for report in reports) / len(reports),
        files=[file for report in reports for file in report.files],
        tensors=[],
        lossy=merge_notes(notes, "lossy"),
        warnings=merge_notes(notes, "warning"),
        notes=merge_notes(notes, "info"),
        mended=merge_lists("mended"),
        accepted=merge_lists("accepted"),
        edited=merge_lists("edited"),
        caveats=merge_lists("caveats"),
        open_choices=merge_notes(notes, "open"),
        overflows=sum(report.overflows for report in reports),
        underflows=sum(report.underflows for report in reports),
        verified=verdicts.pop() if len(verdicts) == 1 else "close",
        label="",
        kept=all(report.kept for report in reports),
        precision_map=None if len(fitted) > 1 else reports[-1].precision_map,
        kl=None,
        same_top=None,
        outputs=reports,
    )


def _note_count(tally: Tally, kind: str, notes: Notes, level: Level, text: str) -> int:
    """Return the total of one kind of count, and add a note that names its tensors."""
    counts = {name: count for (what, name), count in tally.items() if what == kind}
    total = sum(counts.values())
    for name in counts:
        notes.add(level, text.format(total), name)
    return total


def family_name(content: Model | Adapter) -> str | None:
    family = (content if isinstance(content, Model) else content.base).family
    return family.name if family else None
