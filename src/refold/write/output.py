"""One result of a job, from its plan to its report."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from refold.basics.threads import Progress
from refold.model.job import Job
from refold.model.model import Model
from refold.pipeline.translation import Translation
from refold.storage.locate import Location
from refold.tensors.tally import Tally
from refold.write.calibrating import require_planned_bytes
from refold.write.journal import digest_of
from refold.write.overflow import overflow_remedy, refuse_overflows
from refold.write.plan import Plan
from refold.write.protocols import Destination
from refold.write.receipts import Receipt
from refold.write.replacing import Replacement
from refold.write.report import ConvertReport, build_report

if TYPE_CHECKING:
    from refold.calibrate.calibration import Calibrated


@dataclass(eq=False)
class Output:
    destination: Destination
    label: str  # what took the place of `{quant}`, if anything did
    job: Job
    translation: Translation
    replacement: Replacement[Any]
    fingerprint: str
    stamps: dict[str, str]  # of its local sources
    receipt: Receipt | None = None  # if an earlier run has published it
    remembered: bool = False  # that run has left no work to carry on from
    tally: Tally = field(default_factory=Counter)
    verified: str | None = None  # the verdict of `--verify`
    calibrated: "Calibrated | None" = None
    compared: list[Any] = field(default_factory=list)  # tokenizers, by any output of the job

    @property
    def plan(self) -> Plan:
        return self.replacement.plan

    @property
    def identity(self) -> str:
        """What its receipt must say."""
        return digest_of(self.fingerprint, sorted(self.stamps.items()))

    @property
    def is_merge(self) -> bool:
        content = self.translation.content
        return isinstance(content, Model) and bool(content.merged)

    @property
    def figures(self) -> dict[str, Any]:
        """What calibration measured, in this run or the one that wrote it."""
        if self.receipt:
            return self.receipt.figures
        return self.calibrated.figures if self.calibrated else {}

    def check_counts(self, tally: Tally) -> None:
        if tally:
            remedy = overflow_remedy(self.job.options, self.translation.target.quants)
            refuse_overflows(tally, remedy, self.job.notes)

    def settle(self, tally: Tally, written: Location) -> None:
        """Take in what only the values showed, in this run or an earlier one. It may refuse."""
        self.tally, notes = tally, self.job.notes
        self.check_counts(tally)
        for finish in notes.after_run:
            finish(tally)
        if self.is_merge:
            from refold.compare.verify import measure_merge

            with self.plan.reads.paused():
                measure_merge(self.translation, written, self.job)
        notes.require_accepted()

    def verify(self, written: Location, threads: int, progress: Progress | None) -> None:
        from refold.compare.pair import Workers
        from refold.compare.verify import verify_output

        workers = Workers(threads, progress)
        with self.plan.reads.paused():
            if self.calibrated and not self.receipt:
                require_planned_bytes(self.plan, written)
            self.verified = verify_output(
                self.translation, written, self.job, workers, self.compared
            )

    def report(self, seconds: float, dry_run: bool) -> ConvertReport:
        translation, notes = self.translation, self.job.notes
        report = build_report(translation, self.destination.typed, self.plan, notes, self.tally)
        return replace(
            report,
            dry_run=dry_run,
            seconds=seconds,
            verified=self.verified,
            label=self.label,
            kept=self.receipt is not None,
            **self.figures,
        )
