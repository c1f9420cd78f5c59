"""A conversion, from start to end."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from refold.basics.errors import RefoldError, TransientError, VerificationError
from refold.model.job import Job
from refold.model.model import Model
from refold.model.options import Options
from refold.pipeline.reading import start_job
from refold.pipeline.translation import Translation, translate
from refold.storage.blob import Blob
from refold.storage.local import LocalFile, TouchedError
from refold.storage.locate import Location, local_path, locate
from refold.storage.provenance import recording
from refold.storage.read_log import ReadLog
from refold.tensors.tally import Tally
from refold.write.destination import (
    lack_of_space,
    require_fitting_link,
    resolve,
    typed_name,
    work_folder,
)
from refold.write.executor import Runner, execute, on_threads
from refold.write.journal import digest_of, fingerprint
from refold.write.options import Run
from refold.write.overflow import bf16_remedy, refuse_overflows
from refold.write.plan import Outcome, Plan, plan_files
from refold.write.publishing import final_files, publish, sign_files
from refold.write.quant_sets import EncodedTensors, wanted_outputs
from refold.write.receipts import Receipt, load_receipts, save_receipts
from refold.write.replacing import Replacement, require_permission
from refold.write.report import ConvertReport, build_report, report_of_set
from refold.write.resuming import carry_on
from refold.write.saved_map import require_place_for_map
from refold.write.staging import Stage, claiming, open_stage, recover_from_kill

_RESUME_HINT = "The work so far is kept. Run the same command again to carry on."
_MOST_RESTARTS = 8


@dataclass
class _Output:
    """One result of a run, which has several only under `--quant a,b,c`."""

    destination: str
    job: Job
    translation: Translation
    replacement: Replacement
    fingerprint: str
    stamps: dict[str, str]  # of its local sources
    receipt: Receipt | None = None  # if an earlier run of this job has published it
    tally: Tally = field(default_factory=Counter)
    verified: str | None = None  # the verdict of `--verify`

    @property
    def path(self) -> Path:
        return self.replacement.destination

    @property
    def plan(self) -> Plan:
        return self.replacement.plan

    @property
    def identity(self) -> str:
        """What its receipt must say."""
        return digest_of(self.fingerprint, sorted(self.stamps.items()))

    def report(self, seconds: float, dry_run: bool) -> ConvertReport:
        translation, notes = self.translation, self.job.notes
        report = build_report(translation, self.destination, self.plan, notes, self.tally)
        return replace(report, dry_run=dry_run, seconds=seconds, verified=self.verified)


def run_conversion(
    source: Location, destination: Location, options: Options, run: Run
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


def _convert(source: Location, destination: Location, options: Options, run: Run) -> list[_Output]:
    outputs = _plan_outputs(source, destination, options, run)
    missing = [output for output in outputs if not output.receipt]
    with _explaining_failures(outputs[0].path):
        for output in missing:
            output.replacement.old_paths()
        size = sum(output.plan.size for output in missing)
        shortage = lack_of_space(size, *(work_folder(output.path) for output in outputs))
    if shortage:
        if not run.dry_run:
            raise RefoldError(shortage)
        outputs[0].job.notes.add("warning", shortage)
    for output in outputs:
        run.warn(output.job.notes.texts("warning"))
    if not run.dry_run:
        _write(outputs, run)
    return outputs


def _plan_outputs(
    source: Location, destination: Location, options: Options, run: Run
) -> list[_Output]:
    wanted = wanted_outputs(destination, options)
    inputs = (source, options.base, options.imatrix, *options.lora)
    named = [item for item in inputs if item is not None]
    with _explaining_failures(destination):
        paths = [resolve(place) for place, _ in wanted]
        receipts = {} if run.dry_run else _published_earlier(paths)
        require_permission([path for path in paths if path not in receipts], named, run.force)

    drafted = []
    with recording(None if run.dry_run else ReadLog()) as sources:
        # `--fit` samples rows, and must make the same choice in a dry run.
        shared = start_job(options, reads_values=not run.dry_run or options.fit is not None)
        shared = replace(shared, threads=run.thread_count)
        located = locate(source, headers_only=run.dry_run)
        for path, (place, own) in zip(paths, wanted, strict=True):
            name = typed_name(place, path)
            job = replace(shared, options=own, output_name=name, notes=shared.notes.blank())
            translation = translate(located, job)
            drafted.append((job, translation, plan := plan_files(translation.draft, sources)))
            job.notes.require_accepted()
            require_fitting_link(place, path, plan)
    outputs = [
        _Output(
            os.fspath(place),
            job,
            translation,
            Replacement(plan, path, [*named, *sources.versions], run.force),
            "" if run.dry_run else fingerprint(plan, job.options, sources),
            sources.stamps,
        )
        for path, (place, _), (job, translation, plan) in zip(paths, wanted, drafted, strict=True)
    ]
    for output in outputs:
        if (receipt := receipts.get(output.path)) and receipt.job == output.identity:
            output.receipt = receipt
    return outputs


def _published_earlier(paths: list[Path]) -> dict[Path, Receipt]:
    """Return the receipts of the results that an unfinished job has put there whole."""
    works = [work_folder(path) for path in paths]
    for work in works:
        recover_from_kill(work)
    receipts = [each for work in works for each in load_receipts(work).items()]
    return {
        path: receipt
        for path, work in zip(paths, works, strict=True)
        for owner, receipt in receipts
        if owner == str(work) and receipt.is_whole()
    }


def _write(outputs: list[_Output], run: Run) -> None:
    """Write and verify every output that is missing, and only then publish them."""
    encoded, staged, claims = EncodedTensors(), [], []
    reads = outputs[0].plan.reads
    read_for_plans = reads.drain()
    with ExitStack() as stack:
        stack.enter_context(_explaining_failures(outputs[0].path, work_folder(outputs[0].path)))
        runner = stack.enter_context(_runner(run))
        for output in outputs:
            draft, label = output.translation.draft, f" {output.path.name}" if outputs[1:] else ""
            claims.append(stack.enter_context(claiming(work_folder(output.path))))
            if output.receipt:
                files = final_files(output.plan, output.path)
                _take_as_published(output, output.receipt, files, run, label)
            else:
                plan = encoded.copy_into(output.plan, draft)
                stage = open_stage(plan, claims[-1], f"{output.fingerprint} {encoded.digest()}")
                reads.extend(read_for_plans)
                with _blaming_lost_work(stage):
                    _fill(output, stage, runner, run, label)
                files = [stage.folder / file.name for file in plan.files]
                staged.append((output, stage))
            if output is not outputs[-1]:
                encoded.add(draft, output.plan, (Blob.of(LocalFile(path)) for path in files))
        for _, stage in staged:
            stage.require_intact()
        old_paths = [_old_paths_after_work(output.replacement) for output, _ in staged]
        for (output, stage), old in zip(staged, old_paths, strict=True):
            with _blaming_lost_work(stage):
                _publish(output, stage, old, claims[0])


def _publish(output: _Output, stage: Stage, old_paths: list[Path], last_removed: Path) -> None:
    """Rename a result into place. Its receipt lasts until the whole job has ended."""
    files = sign_files(stage.plan, stage.folder, output.path)
    receipt = Receipt(output.identity, files, output.tally, output.verified)
    for claim in dict.fromkeys([stage.folder.parent, last_removed]):
        save_receipts({str(work_folder(output.path)): receipt}, claim)
    publish(stage.plan, stage.folder, output.path, old_paths)


def _take_as_published(
    output: _Output, receipt: Receipt, files: list[Path], run: Run, label: str
) -> None:
    output.job.notes.add("info", "Carried on from an earlier run, which had finished this output.")
    output.verified = receipt.verified
    whole = output.plan.in_folder or len(files) == 1
    written = local_path(output.destination) if whole else files[0]
    _settle(output, receipt.tally, written)
    if run.verify and not output.verified:
        _verify(output, written, run, label)


def _fill(output: _Output, stage: Stage, runner: Runner, run: Run, label: str) -> None:
    notes = output.job.notes
    remedy = bf16_remedy(output.job.options, output.translation.target.quants)

    def check(outcome: Outcome) -> None:
        segment = stage.plan.files[outcome.tile.file].segments[outcome.tile.segment]
        refuse_overflows(outcome.tally, segment.tensor.codec, remedy, notes)

    carry_on(stage, output.stamps, notes, run)
    execute(stage, runner, run.thread_count, run.start_step(f"converting{label}"), check)
    _settle(output, stage.done.tally, stage.result)
    if run.verify:
        _verify(output, stage.result, run, label)


def _settle(output: _Output, tally: Tally, written: Path) -> None:
    """Take in what only the values showed, which may refuse the result."""
    output.tally, notes = tally, output.job.notes
    for finish in notes.after_run:
        finish(tally)
    if isinstance(content := output.translation.content, Model) and content.merged:
        from refold.compare.verify import measure_merge

        with output.plan.reads.paused():
            measure_merge(output.translation, written, output.job)
    notes.require_accepted()


def _verify(output: _Output, written: Path, run: Run, label: str) -> None:
    from refold.compare.verify import verify_output

    progress = run.start_step(f"verifying{label}")
    with output.plan.reads.paused():
        output.verified = verify_output(
            output.translation, written, output.job, run.thread_count, progress
        )


@contextmanager
def _blaming_lost_work(stage: Stage) -> Iterator[None]:
    """Report a removed work folder or a lost connection in place of the failure that it caused."""
    try:
        yield
    except (OSError, RefoldError) as error:
        stage.require_intact()
        if isinstance(error, VerificationError) and isinstance(error.__cause__, TransientError):
            raise error.__cause__ from None
        raise


def _old_paths_after_work(replacement: Replacement) -> list[Path]:
    """DST may have appeared or changed in the meantime, which is no reason to lose the work."""
    try:
        return replacement.old_paths()
    except RefoldError as error:
        raise TransientError(str(error)) from error


@contextmanager
def _explaining_failures(destination: Location, work: Path | None = None) -> Iterator[None]:
    """Turn a failure of the disk or the network into a refusal that says what was kept."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if work and os.path.exists(work):
            interrupt.add_note(_RESUME_HINT)
        raise
    except (OSError, TransientError) as error:
        cause = str(error)
        if isinstance(error, OSError):
            cause = f"{os.fspath(destination)}: cannot be written ({error.strerror})."
        hint = f"\n{_RESUME_HINT}" if work and os.path.exists(work) else ""
        raise RefoldError(cause + hint) from error


def _runner(run: Run) -> AbstractContextManager[Runner]:
    if run.ray is None:
        return nullcontext(on_threads(run.thread_count))
    from refold.write.ray_runner import on_ray

    return on_ray(run.ray)
