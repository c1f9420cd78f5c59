"""`--calibrate`: claim tensors while a job is planned, and round them before it is written."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
from xxhash import xxh3_128_hexdigest

from refold.basics.errors import RefoldError
from refold.basics.sizes import format_size
from refold.calibrate.importance import measure_sensitivity
from refold.calibrate.output import Claimant, Output, trace_claims
from refold.calibrate.session import Session
from refold.calibrate.state import State, open_state
from refold.calibrate.subject import Request, StartStep, Subject, untie
from refold.engines.channel import Message
from refold.layouts.common.layout import Layout
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.roles import EMBED, HEAD
from refold.model.traits import Trait
from refold.pipeline.translation import Translation
from refold.quantize.drift import typical_error
from refold.storage.folder import Source
from refold.tensors.tensor import Tensor

FLAG = "--calibrate"
_NO_EFFECT = f"{FLAG} has no effect here, since no tensor gets a type that it rounds"
SECONDS_BETWEEN_SNAPSHOTS = 60.0
_MEMORY_OF_LIBRARIES = 2**30


class Calibration:
    """What the outputs of one job share."""

    def __init__(self, source: Source, job: Job, start_step: StartStep) -> None:
        self.source, self.threads, self.start_step = source, job.threads, start_step
        self.request = Request.of(FLAG, FLAG, job.options)
        self._measured: Mapping[str, Tensor] | None = None

    def add_output(self) -> "Calibrated":
        return Calibrated(self)

    def take_plans(self, translations: Sequence[Translation]) -> list["Calibrated | None"]:
        """Return each output that has tensors to round, or refuse a job that cannot be done."""
        outputs: list[Calibrated | None] = []
        for translation in translations:
            output = translation.job.rounding
            assert isinstance(output, Calibrated)
            if output.has_claims:
                output.prepare(translation)
            else:
                translation.job.notes.add("info", f"{_NO_EFFECT}.")
            outputs.append(output if output.has_claims else None)
        if not any(outputs) and not any(each.job.options.fit for each in translations):
            raise RefoldError(
                f"{_NO_EFFECT}. Those are the quantized types of gguf, q2 to q8 of mlx, and int4 "
                "and int8 of hf."
            )
        return outputs

    def measure(self, model: Model, target: Layout[Any], job: Job) -> Mapping[str, Tensor]:
        if self._measured is None:
            subject = Subject(self.source, job, self.request)
            self._measured = measure_sensitivity(subject, model, target, job, self.start_step)
        return self._measured


class Calibrated(Claimant):
    """One output, from its planning to its report."""

    def __init__(self, calibration: Calibration) -> None:
        super().__init__()
        self.calibration = calibration
        self.translation: Translation
        self.run_id = ""  # new after every fresh start, since a GPU may then give other bytes
        self.figures: dict[str, Any] = {}  # for the report

    def measure(self, model: Model, target: Layout[Any], job: Job) -> Mapping[str, Tensor]:
        return self.calibration.measure(model, target, job)

    def prepare(self, translation: Translation) -> None:
        _require_memory([claim.entry for claim in self.claims.values()])
        types = ((claim.grid.codec, claim.entry.tensor.size) for claim in self.claims.values())
        self.translation, self.store.typical_error = translation, typical_error(types)

    def report(self, result: Message, reached: Collection[str]) -> None:
        self.figures, notes = (
            {key: result[key] for key in ("kl", "same_top")},
            self.translation.job.notes,
        )
        text = f"Calibrated on {result['tokens']:,} tokens ({result['device']})."
        if result["kl"] is not None:
            text += (
                f" On {result['judged_tokens']:,} that were held back, the KL divergence from the "
                f"source is {result['kl']:.3g}, and the top token is the same at "
                f"{result['same_top']:.1%}."
            )
        notes.add("info", text)
        for name, claim in self.claims.items():
            if name not in reached and Trait.LOOKUP not in claim.entry.traits:
                notes.add(
                    "info", "Rounded without feedback, since the text gave them no inputs", name
                )


def _require_memory(entries: Sequence[Entry]) -> None:
    """Refuse a matrix whose statistics would not fit in memory.

    The worker holds a covariance and its factor, and refold holds that factor too.
    """
    widest = max(entries, key=lambda entry: entry.tensor.cols)
    needed = _MEMORY_OF_LIBRARIES + 3 * 4 * widest.tensor.cols**2
    if needed > (present := psutil.virtual_memory().total):
        raise RefoldError(
            f"{FLAG}: the {widest.tensor.cols:,} inputs of {widest.name} need about "
            f"{format_size(needed)} of memory, and this machine has {format_size(present)}. "
            "`refold imatrix` and --imatrix need far less."
        )


def round_outputs(outputs: Sequence[Calibrated], folder: Path, job: str) -> None:
    """Round every claim, into files in `folder`. `job` tells whether those are this job's."""
    for number, output in enumerate(outputs):
        output.store.path = folder / f"rounded-{number}"
    types = [[claim.grid.codec.name for claim in output.claims.values()] for output in outputs]
    sizes = {output.store.path: output.store.size for output in outputs}
    state = open_state(folder, xxh3_128_hexdigest(ascii((job, types)).encode()), sizes)
    if state.finished:
        count = sum(map(len, state.finished))
        text = f"Carried on from an earlier run, which had calibrated {count:,} tensors."
        outputs[0].translation.job.notes.add("info", text)
    if state.result is None:
        _run_worker(outputs, folder, state)
    assert state.result
    for output, reached, own in zip(outputs, state.reached, state.result["outputs"], strict=True):
        output.run_id = state.run
        output.report(state.result | own, set(reached))


def _run_worker(planned: Sequence[Calibrated], folder: Path, state: State) -> None:
    calibration, first = planned[0].calibration, planned[0].translation
    model, threads = first.content, calibration.threads
    assert isinstance(model, Model)
    claims = [claim for each in planned for claim in each.claims.values()]
    untied = any(HEAD in claim.entry.keys for claim in claims)
    subject = Subject(calibration.source, first.job, calibration.request, untied=untied)
    model, outputs = untie(model) if untied else model, []
    for number, each in enumerate(planned):
        traced = trace_claims(model, first.target, each.translation.job, subject.marks)
        outputs.append(Output(each.claims, traced, subject, threads))
        subject.add_output(number, outputs[-1].read_rounded)
    for output, finished, reached in zip(outputs, state.finished, state.reached, strict=False):
        output.reached.update(reached)
        for name in finished:
            output.claims[name].finished = True

    def commit(snapshot: int) -> None:
        for claim in claims:
            if claim.begun:  # a stack, some of whose experts saw no token
                claim.finish(threads)
        state.finished = [[n for n, c in each.claims.items() if c.finished] for each in outputs]
        state.reached, state.snapshot = [sorted(each.reached) for each in outputs], snapshot
        state.save(folder)

    tied = model.family and model.geometry.get(HEAD) and HEAD not in model.tensors
    result = subject.run(
        "calibration",
        folder / "worker",
        calibration.start_step,
        {**Session(subject, outputs, threads).handlers, "commit": commit},
        outputs=len(outputs),
        tied=bool(tied) and any(EMBED in c.entry.keys and not c.finished for c in claims),
        snapshots=str(folder),
        snapshot=state.snapshot,
        interval=SECONDS_BETWEEN_SNAPSHOTS,
    )
    for claim in claims:
        claim.finish(threads)
    for output, figures in zip(outputs, result["outputs"], strict=True):
        if output.seen_unrounded:  # the figures would flatter the output
            figures.update(kl=None, same_top=None)
    state.result = result
    commit(-1)
