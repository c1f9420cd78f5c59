"""A conversion, from start to end."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from refold.basics.errors import RefoldError, TransientError, VerificationError
from refold.model.job import Job
from refold.model.model import Model
from refold.model.options import Options
from refold.pipeline.reading import start_job
from refold.pipeline.translation import Translation, translate
from refold.storage.connections import sharing_clients
from refold.storage.folder import Source
from refold.storage.local import TouchedError
from refold.storage.locate import Location, locate
from refold.storage.provenance import recording
from refold.storage.read_log import ReadLog
from refold.tensors.tally import Tally
from refold.write.calibrating import calibration_folder, require_planned_bytes
from refold.write.executor import Runner, on_threads
from refold.write.journal import digest_of, fingerprint
from refold.write.local_destination import LocalDestination
from refold.write.options import Run
from refold.write.overflow import overflow_remedy, refuse_overflows
from refold.write.plan import Plan, plan_files
from refold.write.protocols import Claim, Destination, Filling, Staged
from refold.write.quant_sets import EncodedTensors, wanted_outputs
from refold.write.receipts import Receipt
from refold.write.replacing import Replacement, require_permission
from refold.write.report import ConvertReport, build_report, report_of_set
from refold.write.saved_map import require_place_for_map
from refold.write.staging import claiming

if TYPE_CHECKING:
    from refold.calibrate.calibration import Calibrated

_MOST_RESTARTS = 8


@dataclass
class _Output:
    """One result of a run, which has several only under `--quant a,b,c`."""

    destination: Destination
    job: Job
    translation: Translation
    replacement: Replacement[Any]
    fingerprint: str
    stamps: dict[str, str]  # of its local sources
    receipt: Receipt | None = None  # if an earlier run of this job has published it
    tally: Tally = field(default_factory=Counter)
    verified: str | None = None  # the verdict of `--verify`
    calibrated: "Calibrated | None" = None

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

    def report(self, seconds: float, dry_run: bool) -> ConvertReport:
        translation, notes = self.translation, self.job.notes
        report = build_report(translation, self.destination.typed, self.plan, notes, self.tally)
        report = replace(report, **self.calibrated.figures) if self.calibrated else report
        return replace(report, dry_run=dry_run, seconds=seconds, verified=self.verified)


@sharing_clients()
def run_conversion(
    source: Location | Source, destination: Location, options: Options, run: Run
) -> ConvertReport:
    """Plan, write, verify and publish every output of a job."""
    started = time.monotonic()
    if run.save_precision is not None:
        require_place_for_map(run.save_precision, destination, options, run.force)
    for restarts in range(_MOST_RESTARTS + 1):
        try:
            outputs = _convert(source, destination, options, run)
            break
        except RefoldError as error:  # resuming finds out whether a touched source has changed
            if restarts == _MOST_RESTARTS or not isinstance(error.__cause__ or error, TouchedError):
                raise
    reports = [output.report(time.monotonic() - started, run.dry_run) for output in outputs]
    if run.save_precision is not None:
        reports[0].save_precision(run.save_precision)
    return reports[0] if len(reports) == 1 else report_of_set(reports, os.fspath(destination))


def _convert(
    source: Location | Source, destination: Location, options: Options, run: Run
) -> list[_Output]:
    outputs = _plan_outputs(source, destination, options, run)
    missing = [output for output in outputs if not output.receipt]
    destinations = [output.destination for output in outputs]
    with _explaining_failures(destinations[0].typed):
        for output in missing:
            output.replacement.old_paths()
        size = sum(output.plan.size for output in missing)
        size += sum(output.calibrated.store.size for output in missing if output.calibrated)
        shortage = destinations[0].lack_of_space(size, destinations)
    if shortage:
        if not run.dry_run:
            raise RefoldError(shortage)
        outputs[0].job.notes.add("warning", shortage)
    for output in outputs:
        run.warn(output.job.notes.texts("warning"))
    if not run.dry_run:
        with _explaining_failures(destinations[0].typed, destinations):
            _write(outputs, run)
    return outputs


def _plan_outputs(
    source: Location | Source, destination: Location, options: Options, run: Run
) -> list[_Output]:
    wanted = wanted_outputs(destination, options)
    if isinstance(source, Source) and run.ray is not None:
        raise RefoldError("Ray's workers cannot read a mapping in this process. Leave out `ray`.")
    inputs = (
        None if isinstance(source, Source) else source,
        options.base,
        options.imatrix,
        options.calibrate,
    )
    named = [item for item in (*inputs, *options.average, *options.lora) if item is not None]
    with _explaining_failures(destination):
        places = [_find_destination(place, run) for place, _ in wanted]
        receipts = {} if run.dry_run else _published_earlier(places)
        for place in places:
            if place not in receipts:
                require_permission(place.store, [place.path], named, run.force)

    drafted = []
    with recording(None if run.dry_run else ReadLog()) as sources:
        # `--fit` samples rows, and must make the same choice in a dry run.
        shared = start_job(options, reads_values=not run.dry_run or options.fit is not None)
        shared = replace(shared, threads=run.thread_count)
        if isinstance(source, Source):  # nothing shows that it is unchanged, so no work is resumed
            located, sources.versions["memory://"] = source, os.urandom(16).hex()
        else:
            located = locate(source, headers_only=run.dry_run)
        calibration = None
        if options.calibrate is not None:
            from refold.calibrate.calibration import Calibration

            calibration = Calibration(located, shared, run.start_step)
        for place, (_, own) in zip(places, wanted, strict=True):
            job = replace(shared, options=own, output_name=place.name, notes=shared.notes.blank())
            job = replace(job, rounding=calibration.add_output() if calibration else None)
            translation = translate(located, job)
            drafted.append((job, translation, plan := plan_files(translation.draft, sources)))
            job.notes.require_accepted()
            place.require_fitting(plan)
    outputs = [
        _Output(
            place,
            job,
            translation,
            Replacement(plan, place.store, place.path, [*named, *sources.versions], run.force),
            "" if run.dry_run else fingerprint(plan, job.options, sources),
            sources.stamps,
        )
        for place, (job, translation, plan) in zip(places, drafted, strict=True)
    ]
    if calibration:
        planned = calibration.take_plans([output.translation for output in outputs])
        for output, calibrated in zip(outputs, planned, strict=True):
            output.calibrated = calibrated
    for output in outputs:
        if (receipt := receipts.get(output.destination)) and receipt.job == output.identity:
            output.receipt = receipt
    return outputs


def _find_destination(location: Location, run: Run) -> Destination:
    if not os.fspath(location).startswith("s3://"):
        return LocalDestination(location)
    if run.ray is not None:
        raise RefoldError("--ray writes to a shared disk, and not to s3://. Leave one of them out.")
    from refold.write.bucket.destination import BucketDestination

    return BucketDestination(os.fspath(location))


def _published_earlier(places: list[Destination]) -> dict[Destination, Receipt]:
    """Return the receipts of the results that an unfinished job has put there whole."""
    receipts = [each for place in places for each in place.recover().items()]
    return {
        place: receipt
        for place in places
        for owner, receipt in receipts
        if owner == os.fspath(place.work) and receipt.is_whole(place.signature)
    }


def _write(outputs: list[_Output], run: Run) -> None:
    """Write and verify every output that is missing, and only then publish them."""
    encoded, staged, claims = EncodedTensors(), [], []
    reads = outputs[0].plan.reads
    read_for_plans = reads.drain()
    with ExitStack() as stack:
        runner = stack.enter_context(_runner(run))
        for output in outputs:
            place, draft = output.destination, output.translation.draft
            label = f" {place.name}" if outputs[1:] else ""
            claims.append(claim := stack.enter_context(place.claiming()))
            if output is outputs[0] and any(each.calibrated for each in outputs):
                _calibrate(outputs, stack)
            if output.receipt:
                _take_as_published(output, output.receipt, run, label)
                reusable_files = partial(place.reusable_files, output.plan)
            else:
                plan = encoded.copy_into(output.plan, draft)
                run_id = output.calibrated.run_id if output.calibrated else ""
                job = f"{output.fingerprint} {encoded.digest()}{run_id}"
                stage = claim.open_stage(plan, job, run.verify or output.is_merge)
                reads.extend(read_for_plans)
                with _blaming_lost_work(stage):
                    _fill(output, stage, runner, run, label)
                reusable_files = partial(stage.reusable_files)
                staged.append((output, stage, claim))
            if output is not outputs[-1] and not output.calibrated and (files := reusable_files()):
                encoded.add(draft, output.plan, files)
        for _, stage, _ in staged:
            stage.require_intact()
        old_paths = [_old_paths_after_work(output.replacement) for output, _, _ in staged]
        for (output, stage, claim), old in zip(staged, old_paths, strict=True):
            with _blaming_lost_work(stage):
                # The first work folder is removed last, so there a receipt outlasts the others.
                _publish(output, stage, old, [claim] if claim is claims[0] else [claim, claims[0]])


def _calibrate(outputs: list[_Output], stack: ExitStack) -> None:
    """Round the tensors of all the outputs, into files that last until `stack` closes."""
    from refold.calibrate.calibration import round_outputs

    folder = stack.enter_context(claiming(calibration_folder(outputs[0].destination.work)))
    with outputs[0].plan.reads.paused():  # its work is kept only while no source is even touched
        job = digest_of(*(output.identity for output in outputs))
        round_outputs([output.calibrated for output in outputs if output.calibrated], folder, job)


def _publish(output: _Output, stage: Staged, old_paths: list[Any], claims: list[Claim]) -> None:
    """Put a result in place, having left its receipt with each of these claims."""
    receipt = Receipt(output.identity, stage.sign(), output.tally, output.verified)
    for claim in claims:
        claim.save_receipts({os.fspath(output.destination.work): receipt})
    stage.publish(old_paths)


def _take_as_published(output: _Output, receipt: Receipt, run: Run, label: str) -> None:
    output.job.notes.add("info", "Carried on from an earlier run, which had finished this output.")
    output.verified, written = receipt.verified, output.destination.published_result(output.plan)
    _settle(output, receipt.tally, written)
    if run.verify and not output.verified:
        _verify(output, written, run, label)


def _fill(output: _Output, stage: Staged, runner: Runner, run: Run, label: str) -> None:
    check = partial(_check_counts, output)
    filling = Filling(run, runner, f"converting{label}", output.stamps, output.job.notes, check)
    _settle(output, stage.fill(filling), stage.result)
    if run.verify:
        _verify(output, stage.result, run, label)


def _check_counts(output: _Output, tally: Tally) -> None:
    if tally:
        remedy = overflow_remedy(output.job.options, output.translation.target.quants)
        refuse_overflows(tally, remedy, output.job.notes)


def _settle(output: _Output, tally: Tally, written: Location) -> None:
    """Take in what only the values showed, in this run or an earlier one. It may refuse."""
    output.tally, notes = tally, output.job.notes
    _check_counts(output, tally)
    for finish in notes.after_run:
        finish(tally)
    if output.is_merge:
        from refold.compare.verify import measure_merge

        with output.plan.reads.paused():
            measure_merge(output.translation, written, output.job)
    notes.require_accepted()


def _verify(output: _Output, written: Location, run: Run, label: str) -> None:
    from refold.compare.verify import verify_output

    progress = run.start_step(f"verifying{label}")
    with output.plan.reads.paused():
        if output.calibrated and not output.receipt:
            require_planned_bytes(output.plan, written)
        output.verified = verify_output(
            output.translation, written, output.job, run.thread_count, progress
        )


@contextmanager
def _blaming_lost_work(stage: Staged) -> Iterator[None]:
    """Report a removed work folder or a lost connection in place of the failure that it caused."""
    try:
        yield
    except (OSError, RefoldError) as error:
        stage.require_intact()
        if isinstance(error, VerificationError) and isinstance(error.__cause__, TransientError):
            raise error.__cause__ from None
        raise


def _old_paths_after_work(replacement: Replacement[Any]) -> list[Any]:
    """DST may have appeared or changed in the meantime, which is no reason to lose the work."""
    try:
        return replacement.old_paths()
    except RefoldError as error:
        raise TransientError(str(error)) from error


@contextmanager
def _explaining_failures(name: Location, working: Sequence[Destination] = ()) -> Iterator[None]:
    """Turn a failure of the disk or the network into a refusal that says what was kept."""

    def kept_work() -> list[str]:
        texts = filter(None, (place.describe_kept_work() for place in working))
        return list(dict.fromkeys(line for text in texts for line in text.splitlines()))

    try:
        yield
    except KeyboardInterrupt as interrupt:
        for line in kept_work():
            interrupt.add_note(line)
        raise
    except (OSError, TransientError) as error:
        cause = str(error)
        if isinstance(error, OSError):
            cause = f"{os.fspath(name)}: cannot be written ({error.strerror})."
        raise RefoldError("\n".join([cause, *kept_work()])) from error


def _runner(run: Run) -> AbstractContextManager[Runner]:
    if run.ray is None:
        return nullcontext(on_threads(run.thread_count))
    from refold.write.ray_runner import on_ray

    return on_ray(run.ray)
