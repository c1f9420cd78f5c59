"""A conversion, from start to end."""

import os
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from refold.conversion import staging
from refold.conversion.executor import Progress, execute
from refold.conversion.plan import Plan
from refold.conversion.report import ConvertReport, build_report
from refold.errors import RefoldError
from refold.layouts.job import Job, Options
from refold.layouts.loading import Translation, start_job, translate
from refold.lazy.tally import Tally
from refold.storage.locate import Location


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
    path = Path(os.path.abspath(Path(destination).expanduser()))
    inputs = (source, options.base, options.precision, *options.lora)
    local = [Path(item) for item in inputs if item is not None and os.path.exists(item)]
    staging.check_destination([path], local, run.force)

    job = start_job(options, reads_values=not run.dry_run, output_name=path.name)
    translation = translate(source, job)
    plan = Plan(translation.draft.files(), translation.draft.in_folder)
    staging.check_destination(staging.final_paths(plan, path), local, run.force)
    if shortage := staging.lack_of_space(plan, path):
        if not run.dry_run:
            raise RefoldError(shortage)
        job.notes.add("warning", shortage)

    tally: Tally = Counter()
    verified = None
    if not run.dry_run:
        try:
            with staging.staged(plan, path) as folder:
                tally = execute(plan, folder, run.threads, run.progress)
                verified = _verify(translation, plan, folder, job, run) if run.verify else None
        except OSError as error:
            raise RefoldError(f"{destination}: cannot be written ({error.strerror}).") from error
        for finish in job.notes.after_run:
            finish(tally)
    seconds = time.monotonic() - started
    return build_report(translation, os.fspath(destination), plan, job, tally, seconds, verified)


def _verify(translation: Translation, plan: Plan, folder: Path, job: Job, run: Run) -> str:
    from refold.comparison.verify import verify_output

    written = folder if plan.in_folder else folder / plan.files[0].name
    return verify_output(translation, written, job, run.threads, run.progress)
