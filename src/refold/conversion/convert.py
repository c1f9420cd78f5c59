"""A conversion, from start to end."""

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from refold.conversion import destination as dst
from refold.conversion import staging
from refold.conversion.executor import Progress, Runner, execute, on_threads
from refold.conversion.journal import fingerprint
from refold.conversion.plan import Plan
from refold.conversion.report import ConvertReport, build_report
from refold.errors import RefoldError, TransientError
from refold.job import Job, Options
from refold.lazy.tally import Tally
from refold.pipeline.reading import start_job
from refold.pipeline.translation import Translation, translate
from refold.sizes import format_size
from refold.storage.locate import Location
from refold.storage.provenance import recording

RESUME_HINT = "The work so far is kept. Run the same command again to carry on."


@dataclass(frozen=True)
class Run:
    """The flags that decide how a job runs, and change no byte of its result."""

    threads: int
    ray: str | None = None
    verify: bool = False
    dry_run: bool = False
    force: bool = False
    progress: Progress | None = None


def convert(source: Location, destination: Location, options: Options, run: Run) -> ConvertReport:
    started = time.monotonic()
    path = dst.resolve(destination)
    named = [item for item in (source, options.base, *options.lora) if item is not None]
    dst.check_replaceable([path], named, run.force)

    with recording() as sources:
        job = start_job(options, reads_values=not run.dry_run, output_name=path.name)
        translation = translate(source, job)
        draft = translation.draft
        plan = Plan(draft.files(), draft.in_folder, side_by_side=len(draft.ranks) > 1)
    guard = partial(
        dst.check_replaceable, staging.final_paths(plan, path), [*named, *sources], run.force
    )
    guard()
    if shortage := dst.lack_of_space(plan.size, staging.work_folder(path)):
        if not run.dry_run:
            raise RefoldError(shortage)
        job.notes.add("warning", shortage)

    tally: Tally = Counter()
    verified = None
    if not run.dry_run:
        identity = fingerprint(plan, options, sources)
        tally, verified = _write(translation, plan, path, identity, guard, job, run)
    seconds = time.monotonic() - started
    return build_report(translation, os.fspath(destination), plan, job, tally, seconds, verified)


def _write(
    translation: Translation,
    plan: Plan,
    path: Path,
    identity: str,
    guard: Callable[[], None],
    job: Job,
    run: Run,
) -> tuple[Tally, str | None]:
    """The run's counts, and the verdict of `--verify`."""
    verified = None
    try:
        with _runner(run) as runner, staging.staged(plan, path, identity) as stage:
            if stage.done.size:
                kept = format_size(stage.done.size)
                job.notes.add("info", f"Carried on from an earlier run, which had written {kept}.")
            execute(stage, runner, run.threads, run.progress)
            if run.verify:
                from refold.comparison.verify import verify_output

                written = stage.folder if plan.in_folder else stage.folder / plan.files[0].name
                verified = verify_output(translation, written, job, run.threads, run.progress)
            guard()  # DST may have appeared or changed in the meantime
            stage.publish()
    except (OSError, TransientError) as error:
        cause = (
            f"{path}: cannot be written ({error.strerror})."
            if isinstance(error, OSError)
            else error
        )
        hint = f"\n{RESUME_HINT}" if staging.work_folder(path).exists() else ""
        raise RefoldError(f"{cause}{hint}") from error
    for finish in job.notes.after_run:
        finish(stage.done.tally)
    return stage.done.tally, verified


def _runner(run: Run) -> AbstractContextManager[Runner]:
    if run.ray is None:
        return nullcontext(on_threads(run.threads))
    from refold.conversion.ray_runner import on_ray

    return on_ray(run.ray)
