"""A conversion, from start to end."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from refold.conversion.destination import lack_of_space, resolve, work_folder
from refold.conversion.executor import Progress, Runner, execute, on_threads, repair
from refold.conversion.journal import fingerprint
from refold.conversion.plan import Plan
from refold.conversion.publishing import publish
from refold.conversion.replacing import Replacement, require_permission
from refold.conversion.report import ConvertReport, build_report
from refold.conversion.staging import Stage, staged
from refold.errors import RefoldError, TransientError, VerificationError
from refold.job import Job, Options
from refold.lazy.tally import Tally
from refold.notes import Notes
from refold.pipeline.reading import start_job
from refold.pipeline.translation import Translation, translate
from refold.sizes import format_size
from refold.storage.locate import Location
from refold.storage.provenance import recording

_RESUME_HINT = "The work so far is kept. Run the same command again to carry on."


@dataclass(frozen=True)
class Run:
    """The flags that decide how a job runs, and change no byte of its result."""

    threads: int
    ray: str | None = None
    verify: bool = False
    dry_run: bool = False
    force: bool = False
    warn: Callable[[list[str]], None] = lambda warnings: None  # gets the plan's, before any work
    start_step: Callable[[str], Progress | None] = lambda label: None  # such as `verifying`


def convert(source: Location, destination: Location, options: Options, run: Run) -> ConvertReport:
    started = time.monotonic()
    named = [item for item in (source, options.base, *options.lora) if item is not None]
    with _explaining_failures(destination):
        path = resolve(destination)
        require_permission([path], named, run.force)

    with recording() as sources:
        job = start_job(options, reads_values=not run.dry_run, output_name=path.name)
        translation = translate(source, job)
        draft = translation.draft
        plan = Plan(draft.files(), draft.in_folder, side_by_side=len(draft.ranks) > 1)
    replacement = Replacement(plan, path, [*named, *sources], run.force)
    with _explaining_failures(path):
        replacement.old_paths()
        shortage = lack_of_space(plan.size, work_folder(path))
    if shortage:
        if not run.dry_run:
            raise RefoldError(shortage)
        job.notes.add("warning", shortage)
    run.warn(job.notes.texts("warning"))

    tally: Tally = Counter()
    verified = None
    if not run.dry_run:
        identity = fingerprint(plan, options, sources)
        tally, verified = _write(translation, replacement, identity, job, run)
    seconds = time.monotonic() - started
    return build_report(translation, os.fspath(destination), plan, job, tally, seconds, verified)


def _write(
    translation: Translation, replacement: Replacement, identity: str, job: Job, run: Run
) -> tuple[Tally, str | None]:
    """Write, verify and publish a plan. Return the run's counts and the verdict of `--verify`."""
    plan, path, verified = replacement.plan, replacement.destination, None
    work = work_folder(path)
    with (
        _explaining_failures(path, work),
        _runner(run) as runner,
        staged(plan, work, identity) as stage,
    ):
        try:
            _carry_on(stage, job.notes, run)
            execute(stage, runner, run.threads, run.start_step("converting"))
            if run.verify:
                from refold.comparison.verify import verify_output

                progress = run.start_step("verifying")
                verified = verify_output(translation, stage.result, job, run.threads, progress)
            stage.require_intact()
            publish(plan, stage.folder, path, _old_paths_after_work(replacement))
        except (OSError, RefoldError) as error:
            stage.require_intact()  # if it is not, that is the true cause
            if isinstance(error, VerificationError) and isinstance(error.__cause__, TransientError):
                raise error.__cause__ from None
            raise
    for finish in job.notes.after_run:
        finish(stage.done.tally)
    return stage.done.tally, verified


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
    if repaired := repair(stage, run.threads, run.start_step("checking earlier work")):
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
        return nullcontext(on_threads(run.threads))
    from refold.conversion.ray_runner import on_ray

    return on_ray(run.ray)
