"""`refold imatrix`, from start to end."""

import os
import time
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.calibrate.importance import collect_importance
from refold.calibrate.subject import Request, Subject
from refold.containers.imatrix import Imatrix, imatrix_file
from refold.engines.inputs import write_files
from refold.model.options import Options
from refold.pipeline.reading import start_job
from refold.pipeline.translation import translate
from refold.storage import system
from refold.storage.locate import Location, locate
from refold.storage.provenance import recording
from refold.write.destination import resolve, work_folder
from refold.write.options import Run
from refold.write.replacing import LocalStore, require_permission
from refold.write.report import ImatrixReport
from refold.write.staging import claiming


def write_imatrix(
    source: Location, destination: Location, options: Options, run: Run
) -> ImatrixReport:
    """Collect a matrix on the text `options.calibrate`, and rename it into place."""
    started, path, text = time.monotonic(), resolve(destination), options.calibrate
    assert text is not None
    if path.is_dir():
        raise RefoldError(f"{path}: is a folder. Name the file to write, such as imatrix.gguf.")
    named = [item for item in (source, text, options.base, *options.lora) if item is not None]
    require_permission(LocalStore(), [path], named, run.force)
    with recording() as sources:
        request, located = Request.of("imatrix", "--text", options), locate(source)
        job = start_job(replace(options, to="gguf", text_only=True))
        gguf = translate(located, replace(job, threads=run.thread_count))
        subject = Subject(located, gguf.job, request)
    named += sources.versions
    require_permission(LocalStore(), [path], named, run.force)
    with claiming(work_folder(path), resumable=False) as work:
        entries, result = collect_importance(subject, gguf, work / "worker", run.start_step)
        matrix = Imatrix(path.name, entries, os.fspath(text), result["chunks"])
        file = imatrix_file("imatrix.gguf", matrix, result["chunk_size"])
        write_files([file], work)
        system.sync(work / file.name)
        require_permission(LocalStore(), [path], named, run.force)
        system.rename(work / file.name, path)
    unseen = sum(int((entry.counts == 0).sum()) for entry in entries.values())
    warning = f"{unseen:,} matrices of experts saw no token. Give more text, or more varied text."
    return ImatrixReport(
        source=located.name,
        destination=os.fspath(destination),
        entries=len(entries),
        tokens=result["chunks"] * result["chunk_size"],
        device=result["device"],
        bytes=file.size,
        warnings=[warning] if unseen else [],
        seconds=time.monotonic() - started,
    )
