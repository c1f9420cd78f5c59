"""A conversion, from start to end."""

import os
import time
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from typing import Any

from refold.basics.errors import RefoldError, TransientError
from refold.basics.threads import Progress
from refold.model.options import Options
from refold.storage.connections import sharing_clients
from refold.storage.folder import Source
from refold.storage.local import TouchedError
from refold.storage.locate import Location
from refold.write.calibrating import calibration_folder
from refold.write.card import require_place_for_card, write_card
from refold.write.drafting import plan_outputs
from refold.write.executor import Runner, on_threads
from refold.write.failures import blaming_lost_work, explaining_failures, naming_output
from refold.write.journal import digest_of
from refold.write.options import Run
from refold.write.output import Output
from refold.write.protocols import Claim, Filling, Staged
from refold.write.receipts import Receipt, remember_receipt
from refold.write.replacing import Replacement
from refold.write.report import ConvertReport, merge_notes, report_of_set
from refold.write.reuse import EncodedTensors
from refold.write.saved_map import require_place_for_map
from refold.write.staging import claiming

_MOST_RESTARTS = 8


@sharing_clients()
def run_conversion(
    source: Location | Source, destination: Location, options: Options, run: Run
) -> ConvertReport:
    """Plan every output of a job, and then write, verify and publish one after another."""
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
        reports[-1].save_precision(run.save_precision)
    if run.card is not None and not run.dry_run:
        write_card(run.card, outputs, reports)
    if len(reports) == 1:
        return reports[0]
    notes = {output.label: output.job.notes for output in outputs}
    return report_of_set(reports, notes, os.fspath(destination))


def _convert(
    source: Location | Source, destination: Location, options: Options, run: Run
) -> list[Output]:
    outputs = plan_outputs(source, destination, options, run)
    if run.card is not None:
        require_place_for_card(run.card, outputs)
    destinations = [output.destination for output in outputs]
    with explaining_failures(destinations[0].typed):
        if missing := [output for output in outputs if not output.receipt]:
            for output in missing:
                output.replacement.old_paths()
            if warning := _check_space(missing, run.dry_run):
                for output in outputs:
                    output.job.notes.add("warning", warning)
    run.warn(merge_notes({output.label: output.job.notes for output in outputs}, "warning"))
    if not run.dry_run:
        with explaining_failures(destination, destinations):
            _write(outputs, run)
    return outputs


def _check_space(outputs: list[Output], dry_run: bool) -> str | None:
    """Refuse if the largest output does not fit, and return a warning if they all do not."""
    places, sizes = [each.destination for each in outputs], [each.plan.size for each in outputs]
    rounded = sum(output.calibrated.store.size for output in outputs if output.calibrated)
    if shortage := places[0].lack_of_space(rounded + max(sizes), places):
        if not dry_run:
            raise RefoldError(shortage)
        return shortage
    shortage = places[0].lack_of_space(rounded + sum(sizes), places) if outputs[1:] else None
    return shortage and f"{shortage} Move each output away when it appears, or the job will stop."


def _write(outputs: list[Output], run: Run) -> None:
    """Make each output that is missing. One is published before the next is begun."""
    encoded, missing = EncodedTensors(), [output for output in outputs if not output.receipt]
    unfinished = [output for output in outputs if not output.remembered]
    reads = outputs[0].plan.reads
    read_for_plans = reads.drain()
    with ExitStack() as stack:
        # This work folder lasts until the end, so it holds every receipt, and the calibration.
        first = [stack.enter_context(each.destination.claiming()) for each in unfinished[:1]]
        for output in outputs:
            if output.receipt:
                _take_as_published(output, output.receipt, run, encoded)
            if output.receipt and output in unfinished[1:]:
                with output.destination.claiming():  # which removes what a kill left of its work
                    pass
        if not missing:
            return
        runner = stack.enter_context(_runner(run))
        if any(output.calibrated for output in missing):
            _calibrate(unfinished, stack)
        for output in missing:
            place, is_first = output.destination, output is unfinished[0]
            with nullcontext(first[0]) if is_first else place.claiming() as claim:
                _require_room(output, missing)
                reads.extend(read_for_plans)
                own_run = _with_overall_bar(run, output, missing)
                with naming_output(place.name) if outputs[1:] else nullcontext():
                    stage = _fill(output, claim, encoded, runner, own_run)
                receipt = _publish(output, stage, [claim] if is_first else [claim, *first])
            if output is not missing[-1]:
                _offer_tensors(output, receipt, encoded)


def _require_room(output: Output, missing: list[Output]) -> None:
    """Stop before a later output of a set fills the disk."""
    place = output.destination
    if output is not missing[0] and (shortage := place.lack_of_space(output.plan.size, [place])):
        raise TransientError(f"{shortage} Move the finished outputs away.")


def _with_overall_bar(run: Run, output: Output, missing: list[Output]) -> Run:
    """Return a run whose two steps for this output advance one bar for the whole set."""
    if len(missing) == 1:
        return run
    number, sizes = missing.index(output), [each.plan.size for each in missing]
    steps = ["converting", "verifying"][: 1 + run.verify]
    share, total = sizes[number] // len(steps), sum(sizes)

    def start_step(label: str) -> Progress | None:
        progress = run.start_step(f"{label} {number + 1} of {len(missing)}")
        if progress is None or label not in steps:
            return progress
        before = sum(sizes[:number]) + share * steps.index(label)
        return lambda done, whole: progress(before + share * done // max(1, whole), total)

    return replace(run, start_step=start_step)


def _calibrate(outputs: list[Output], stack: ExitStack) -> None:
    """Round the tensors of all the outputs, into files that last until `stack` closes."""
    from refold.calibrate.calibration import round_outputs

    folder = stack.enter_context(claiming(calibration_folder(outputs[0].destination.work)))
    with outputs[0].plan.reads.paused():  # its work is kept only while no source is even touched
        job = digest_of(*(output.identity for output in outputs))
        round_outputs([output.calibrated for output in outputs if output.calibrated], folder, job)


def _fill(
    output: Output, claim: Claim, encoded: EncodedTensors, runner: Runner, run: Run
) -> Staged:
    """Return the output, written and verified."""
    plan = encoded.copy_into(output.plan, output.translation)
    run_id = output.calibrated.run_id if output.calibrated else ""
    job = f"{output.fingerprint} {encoded.digest()}{run_id}"
    stage = claim.open_stage(plan, job, run.verify or output.is_merge)
    notes = output.job.notes
    with blaming_lost_work(stage):
        filling = Filling(run, runner, "converting", output.stamps, notes, output.check_counts)
        output.settle(stage.fill(filling), stage.result)
        if run.verify:
            output.verify(stage.result, run.thread_count, run.start_step("verifying"))
    return stage


def _publish(output: Output, stage: Staged, claims: list[Claim]) -> Receipt:
    """Put a result in place, having left its receipt with each of these claims."""
    stage.require_intact()
    old_paths, work = _old_paths_after_work(output.replacement), output.destination.work
    with blaming_lost_work(stage):
        signed = stage.sign()
        receipt = Receipt(output.identity, signed, output.tally, output.verified, output.figures)
        for claim in claims:
            claim.save_receipts({os.fspath(work): receipt})
        stage.publish(old_paths)
    if output.label:
        remember_receipt(receipt, work)
    return receipt


def _take_as_published(output: Output, receipt: Receipt, run: Run, encoded: EncodedTensors) -> None:
    if not output.remembered:
        text = "Carried on from an earlier run, which had finished this output."
        output.job.notes.add("info", text)
    output.verified, written = receipt.verified, output.destination.published_result(output.plan)
    output.settle(receipt.tally, written)
    if run.verify and not output.verified:
        output.verify(written, run.thread_count, run.start_step("verifying"))
    if output.label:
        remember_receipt(replace(receipt, verified=output.verified), output.destination.work)
        _offer_tensors(output, receipt, encoded)


def _offer_tensors(output: Output, receipt: Receipt, encoded: EncodedTensors) -> None:
    """Let later outputs copy from this one, unless it has been taken away already."""
    with suppress(RefoldError):
        files = [] if output.calibrated else output.destination.reusable_files(output.plan)
        if files and receipt.is_whole(output.destination.signature):
            encoded.add(output.translation, output.plan, files)


def _old_paths_after_work(replacement: Replacement[Any]) -> list[Any]:
    """Check DST again. If it has appeared or changed, that is no reason to lose the work."""
    try:
        return replacement.old_paths()
    except RefoldError as error:
        raise TransientError(str(error)) from error


def _runner(run: Run) -> AbstractContextManager[Runner]:
    if run.ray is None:
        return nullcontext(on_threads(run.thread_count))
    from refold.write.ray_runner import on_ray

    return on_ray(run.ray)
