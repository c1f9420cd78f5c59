"""A conversion, from start to end."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from refold.basics.errors import RefoldError, TransientError, VerificationError
from refold.basics.sizes import format_size
from refold.model.job import Job
from refold.model.options import Options
from refold.pipeline.reading import start_job
from refold.pipeline.translation import Translation, translate
from refold.storage.locate import Location, locate
from refold.storage.provenance import recording
from refold.tensors.notes import Notes
from refold.tensors.tally import Tally
from refold.write.destination import lack_of_space, resolve, work_folder
from refold.write.executor import Runner, execute, on_threads, repair
from refold.write.journal import fingerprint
from refold.write.options import Run
from refold.write.plan import plan_files
from refold.write.publishing import publish
from refold.write.quant_sets import EncodedTensors, wanted_outputs
from refold.write.replacing import Replacement, require_permission
from refold.write.report import ConvertReport, build_report, report_of_set
from refold.write.saved_map import require_place_for_map
from refold.write.staging import Stage, staged

_RESUME_HINT = "The work so far is kept. Run the same command again to carry on."


@dataclass
class _Output:
    """One result of a run, which has several only under `--quant a,b,c`."""

    destination: str
    job: Job
    translation: Translation
    replacement: Replacement
    fingerprint: str
    tally: Tally = field(default_factory=Counter)
    verified: str | None = None  # the verdict of `--verify`

    @property
    def path(self) -> Path:
        return self.replacement.destination

    def report(self, seconds: float, dry_run: bool) -> ConvertReport:
        plan = self.replacement.plan
        report = build_report(
            self.translation, self.destination, plan, self.job, self.tally, seconds, self.verified
        )
        return replace(report, dry_run=dry_run)


def run_conversion(
    source: Location, destination: Location, options: Options, run: Run
) -> ConvertReport:
    """Plan, write, verify and publish every output of a job."""
    started = time.monotonic()
    if run.save_precision is not None:
        require_place_for_map(run.save_precision, destination, options, run.force)
    outputs = _planned(source, destination, options, run)
    with _explaining_failures(outputs[0].path):
        for output in outputs:
            output.replacement.old_paths()
        size = sum(output.replacement.plan.size for output in outputs)
        shortage = lack_of_space(size, *(work_folder(output.path) for output in outputs))
    if shortage:
        if not run.dry_run:
            raise RefoldError(shortage)
        outputs[0].job.notes.add("warning", shortage)
    for output in outputs:
        run.warn(output.job.notes.texts("warning"))
    if not run.dry_run:
        _write(outputs, run)
    reports = [output.report(time.monotonic() - started, run.dry_run) for output in outputs]
    if run.save_precision is not None:
        reports[0].save_precision(run.save_precision)
    return reports[0] if len(reports) == 1 else report_of_set(reports, os.fspath(destination))


def _planned(source: Location, destination: Location, options: Options, run: Run) -> list[_Output]:
    wanted = wanted_outputs(destination, options)
    inputs = (source, options.base, options.imatrix, *options.lora)
    named = [item for item in inputs if item is not None]
    with _explaining_failures(destination):
        paths = [resolve(place) for place, _ in wanted]
        require_permission(paths, named, run.force)

    drafted = []
    with recording() as sources:
        # `--fit` samples rows, and must make the same choice in a dry run.
        shared = start_job(options, reads_values=not run.dry_run or options.fit is not None)
        shared = replace(shared, threads=run.thread_count)
        located = locate(source, headers_only=run.dry_run)
        for path, (_, own) in zip(paths, wanted, strict=True):
            job = replace(shared, options=own, output_name=path.name, notes=shared.notes.blank())
            translation = translate(located, job)
            drafted.append((job, translation, plan_files(translation.draft, sources)))
            job.notes.require_accepted()
    return [
        _Output(
            os.fspath(place),
            job,
            translation,
            Replacement(plan, path, [*named, *sources], run.force),
            "" if run.dry_run else fingerprint(plan, job.options, sources),
        )
        for path, (place, _), (job, translation, plan) in zip(paths, wanted, drafted, strict=True)
    ]


def _write(outputs: list[_Output], run: Run) -> None:
    """Write and verify every output, and only then publish them, so that a set resumes whole."""
    encoded, stages = EncodedTensors(), []
    with ExitStack() as stack:
        stack.enter_context(_explaining_failures(outputs[0].path, work_folder(outputs[0].path)))
        runner = stack.enter_context(_runner(run))
        for output in outputs:
            draft, work = output.translation.draft, work_folder(output.path)
            plan = encoded.copied_into(output.replacement.plan, draft)
            stage = stack.enter_context(staged(plan, work, output.fingerprint))
            with _blaming_lost_work(stage):
                _fill(output, stage, runner, run, f" {output.path.name}" if outputs[1:] else "")
            if output is not outputs[-1]:
                encoded.add(draft, stage)
            stages.append(stage)
        for stage in stages:
            stage.require_intact()
        old_paths = [_old_paths_after_work(output.replacement) for output in outputs]
        for output, stage, old in zip(outputs, stages, old_paths, strict=True):
            with _blaming_lost_work(stage):
                publish(stage.plan, stage.folder, output.path, old)


def _fill(output: _Output, stage: Stage, runner: Runner, run: Run, label: str) -> None:
    _carry_on(stage, output.job.notes, run)
    execute(stage, runner, run.thread_count, run.start_step(f"converting{label}"))
    output.tally = stage.done.tally
    for finish in output.job.notes.after_run:
        finish(output.tally)
    output.job.notes.require_accepted()
    if run.verify:
        from refold.compare.verify import verify_output

        progress = run.start_step(f"verifying{label}")
        output.verified = verify_output(
            output.translation, stage.result, output.job, run.thread_count, progress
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


def _carry_on(stage: Stage, notes: Notes, run: Run) -> None:
    if not stage.done.size:
        return
    kept = format_size(stage.done.size)
    notes.add("info", f"Carried on from an earlier run, which had written {kept}.")
    if repaired := repair(stage, run.thread_count, run.start_step("checking earlier work")):
        notes.add(
            "warning",
            f"{format_size(repaired)} of the earlier run's work had been damaged since, and was "
            "written again. If nothing touched those files, check the disk.",
        )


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
