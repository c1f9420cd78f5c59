"""Planning every output of a job, before any is written."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from refold.basics.errors import RefoldError
from refold.model.job import Job
from refold.model.options import Options
from refold.pipeline.reading import start_job
from refold.pipeline.readings import Readings
from refold.pipeline.translation import Translation, translate
from refold.quantize.precision import load_precision
from refold.storage.folder import Source
from refold.storage.locate import Location, locate
from refold.storage.provenance import Provenance, recording
from refold.storage.read_log import ReadLog
from refold.write.failures import explaining_failures
from refold.write.journal import digest_of, fingerprint
from refold.write.local_destination import LocalDestination
from refold.write.options import Run
from refold.write.output import Output
from refold.write.plan import plan_files
from refold.write.protocols import Destination
from refold.write.receipts import Receipt, recall_receipt
from refold.write.replacing import Replacement, require_permission
from refold.write.report import warn_of_growth
from refold.write.sets import Wanted, shares_towers, wanted_outputs, wanted_towers

if TYPE_CHECKING:
    from refold.calibrate.calibration import Calibration


def plan_outputs(
    source: Location | Source, destination: Location, options: Options, run: Run
) -> list[Output]:
    """Return the outputs in the order in which they will be written, a set's mmproj first."""
    wanted = wanted_outputs(destination, options)
    if isinstance(source, Source) and run.ray is not None:
        raise RefoldError("Ray's workers cannot read a mapping in this process. Leave out `ray`.")
    inputs = [None if isinstance(source, Source) else source, options.base, options.imatrix]
    inputs += [options.calibrate, *options.average, *options.lora, *(w.own_map for w in wanted)]
    places = _Places([item for item in inputs if item is not None], run)
    with explaining_failures(destination):
        found = places.find(wanted)
    with recording(None if run.dry_run else ReadLog()) as sources:
        # `--fit` samples rows, and must make the same choice in a dry run.
        shared = start_job(options, reads_values=not run.dry_run or bool(options.fit))
        apart = bool(wanted[0].label) and shares_towers(destination)
        shared = replace(shared, threads=run.thread_count, towers_apart=apart)
        if isinstance(source, Source):  # nothing shows that it is unchanged, so no work is resumed
            located, sources.versions["memory://"] = source, os.urandom(16).hex()
        else:
            located = locate(source, headers_only=run.dry_run)
        calibration = _start_calibration(located, shared, run)
        outputs = []
        draft = partial(translate, located, readings=Readings())
        for each, place in zip(wanted, found, strict=True):
            job = replace(shared, rounding=calibration.add_output() if calibration else None)
            outputs.append(_plan_output(draft, each, place, job, sources, run.force))
        if calibration:
            planned = calibration.take_plans([output.translation for output in outputs])
            for output, calibrated in zip(outputs, planned, strict=True):
                output.calibrated = calibrated
        if kind := outputs[0].translation.draft.towers_type:
            towers = wanted_towers(destination, options, kind)
            with explaining_failures(destination):
                [place] = places.find([towers])
            job = replace(shared, precision=None, imatrix=None)
            outputs.insert(0, _plan_output(draft, towers, place, job, sources, run.force))
    for output in outputs:  # only now are all the files known that they read
        output.replacement = replace(output.replacement, sources=[*places.read, *sources.versions])
        output.compared = outputs[0].compared
        if not run.dry_run:
            shared_part = fingerprint(output.plan, output.job.options, sources)
            output.fingerprint = digest_of(shared_part, output.fingerprint)
            places.match_receipt(output)
    return outputs


def _start_calibration(source: Source, job: Job, run: Run) -> "Calibration | None":
    if job.options.calibrate is None:
        return None
    from refold.calibrate.calibration import Calibration

    return Calibration(source, job, run.start_step)


def _plan_output(
    draft: Callable[[Job], Translation],
    wanted: Wanted,
    place: Destination,
    job: Job,
    sources: Provenance,
    force: bool,
) -> Output:
    """Plan one output. Its fingerprint so far is that of the files that it alone reads."""
    job = replace(job, options=wanted.options, output_name=place.name, notes=job.notes.blank())
    with recording() as own:
        if wanted.own_map is not None:
            job = replace(job, precision=load_precision(wanted.own_map))
    translation = draft(job)
    plan = plan_files(translation.draft, sources)
    warn_of_growth(translation)
    job.notes.require_accepted()
    place.require_fitting(plan)
    replacement = Replacement(plan, place.store, place.path, (), force)
    own_files = digest_of(own.versions, own.stamps)
    return Output(place, wanted.label, job, translation, replacement, own_files, sources.stamps)


class _Places:
    """The destinations of a job, and what earlier runs have put there whole."""

    def __init__(self, read: list[Location], run: Run) -> None:
        self.read, self._run = read, run
        self._in_work: list[tuple[str, Receipt]] = []  # each with the work folder of its output
        self._remembered: dict[Destination, Receipt] = {}

    def find(self, wanted: list[Wanted]) -> list[Destination]:
        """Return the destinations, or refuse one that is taken by what no receipt vouches for."""
        places, run = [_find_destination(each.destination, self._run) for each in wanted], self._run
        if not run.dry_run:
            self._in_work += [each for place in places for each in place.recover().items()]
        for each, place in zip(wanted, places, strict=True):
            receipt = recall_receipt(place.work) if each.label and not run.force else None
            if receipt and not run.dry_run and receipt.is_whole(place.signature):
                self._remembered[place] = receipt
            elif not self._unfinished(place):
                require_permission(place.store, [place.path], self.read, run.force)
        return places

    def match_receipt(self, output: Output) -> None:
        """Give an output the receipt of an earlier run of the same job, if there is one."""
        place = output.destination
        remembered = self._remembered.get(place)
        for receipt in filter(None, [*self._unfinished(place), remembered]):
            if receipt.job == output.identity:
                output.receipt, output.remembered = receipt, receipt is remembered
                return
        if remembered:
            raise RefoldError(
                f"{place.typed}: already exists, and was made with other options, sources or "
                "another build of refold. Give --force to replace it, or leave it out."
            )

    def _unfinished(self, place: Destination) -> list[Receipt]:
        own = (receipt for owner, receipt in self._in_work if owner == os.fspath(place.work))
        return [receipt for receipt in own if receipt.is_whole(place.signature)]


def _find_destination(location: Location, run: Run) -> Destination:
    if not os.fspath(location).startswith("s3://"):
        return LocalDestination(location)
    if run.ray is not None:
        raise RefoldError("--ray writes to a shared disk, and not to s3://. Leave one of them out.")
    from refold.write.bucket.destination import BucketDestination

    return BucketDestination(os.fspath(location))
