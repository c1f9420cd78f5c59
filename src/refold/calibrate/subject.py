"""The model that the worker runs: the job's source, as the `hf` layout would store it."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from refold.basics.errors import RefoldError
from refold.basics.options import options_of
from refold.basics.threads import Progress
from refold.calibrate.text import read_text
from refold.calibrate.tracing import Marks, Placement, Replacing, groups_of, trace
from refold.containers.output import OutputFile
from refold.engines.channel import Message
from refold.engines.inputs import write_files
from refold.engines.worker_process import Handlers, UnknownModelError, run_task
from refold.layouts.common.hf_folder import CONFIG
from refold.layouts.common.layout import Draft
from refold.model.job import Job
from refold.model.model import Model
from refold.model.options import CHANGING, LEAST_TOKENS, READING, Options
from refold.model.roles import HEAD
from refold.pipeline.translation import translate
from refold.storage.folder import Source
from refold.tensors.codec import F32, FLOATS, I64, DType
from refold.tensors.index import Array, simplify_index
from refold.tensors.packed import size_in_bytes
from refold.tensors.tensor import Tensor
from refold.tokenizers.side_files import has_tokenizer, is_tokenizer_file

StartStep = Callable[[str], Progress | None]
USUAL_TOKENS = 32768
_OF_THE_MODEL = [each.name for each in options_of(Options) if each.section in (READING, CHANGING)]


@dataclass(frozen=True)
class Request:
    """What the user asked of the worker. `flag` starts its errors."""

    flag: str
    text: str
    tokens: int | None
    device: str | None
    python: str

    @staticmethod
    def of(flag: str, flag_of_text: str, options: Options) -> "Request":
        assert options.calibrate is not None
        python = os.path.expanduser(options.python) if options.python else sys.executable
        content = read_text(options.calibrate, flag_of_text, options.tokens or USUAL_TOKENS)
        return Request(flag, content, options.tokens, options.device, python)


class Subject:
    """`job` is one that has opened `source`. With `untied`, the head is a role of its own."""

    def __init__(self, source: Source, job: Job, request: Request, *, untied: bool = False) -> None:
        self.request, self.marks = request, Marks()
        self._source, self._job, self._untied = source, job, untied
        self._replacing: dict[int | None, Replacing | None] = {None: None}
        try:
            self._draft_model(text_only=True)
        except RefoldError:  # an unknown architecture, or one that exists only beside its towers
            self._draft_model(text_only=False)

    def add_output(self, number: int, replacing: Replacing) -> None:
        """Let the worker read a copy of the model in which some weights are replaced."""
        self._replacing[number] = replacing

    def place(self, first_column: Array, first_row: Array, last_row: Array) -> Placement | None:
        """Return where a weight that the worker describes lies in the roles."""
        return Placement.of_edges(*map(self._trace, (first_column, first_row, last_row)))

    def run(
        self, task: str, folder: Path, start_step: StartStep, handlers: Handlers, **more: object
    ) -> Message:
        """Return the worker's result. `folder` is emptied first, and then left to the caller."""
        try:
            return self._run(task, folder, start_step, handlers, more)
        except UnknownModelError:
            if not self._translation.job.options.text_only:
                raise
        self._draft_model(text_only=False)
        return self._run(task, folder, start_step, handlers, more)

    def _draft_model(self, *, text_only: bool) -> None:
        job, flag = self._job, self.request.flag
        kept = Options(**{name: getattr(job.options, name) for name in _OF_THE_MODEL})
        options = replace(kept, set=job.fact_overrides, text_only=text_only, to="hf", dtype=F32)
        try:
            base = job.base and replace(job.base, own_class=None)  # no remote code ever runs
            found = translate(self._source, Job(options, base=base, notes=job.notes.blank()))
        except RefoldError as error:
            raise type(error)(f"{flag}: transformers cannot run this model.\n{error}") from error
        if not isinstance(found.content, Model):
            raise RefoldError(
                f"{flag}: the source is an adapter. Give it to --lora, with its base."
            )
        self._translation = found
        self.model = untie(found.content) if self._untied else found.content

    def _run(
        self, task: str, folder: Path, start_step: StartStep, handlers: Handlers, more: Message
    ) -> Message:
        drafts = {number: self._redraft(each) for number, each in self._replacing.items()}
        self._outputs = {number: [*draft.ranks[0].values()] for number, draft in drafts.items()}
        shutil.rmtree(folder, ignore_errors=True)
        write_files(self._side_files(drafts[None]), folder)
        request, stored, bars = self.request, drafts[None].ranks[0], dict[str, Progress | None]()
        size = sum(map(size_in_bytes, (*self.model.tensors.values(), *self.model.extras.values())))

        def progress(step: str, done: int, total: int) -> None:
            if step not in bars:
                bars[step] = start_step(step)
            if bar := bars[step]:
                bar(size * done // max(total, 1), size)

        details = {
            "task": task,
            "folder": str(folder),
            "tensors": [(name, t.shape, _sent_type(t).name) for name, t in stored.items()],
            "text": request.text,
            "tokens": request.tokens or USUAL_TOKENS,
            "least_tokens": request.tokens or LEAST_TOKENS,
            "device": request.device,
            "threads": self._job.threads,
        }
        own: Handlers = {"read": self._read, "progress": progress}
        return run_task(request.python, request.flag, details | more, {**own, **handlers})

    def _side_files(self, draft: Draft) -> list[OutputFile]:
        files = {file.name: file for file in draft.files()}
        for what, present in ((CONFIG, CONFIG in files), ("tokenizer", has_tokenizer(files))):
            if not present:
                raise RefoldError(
                    f"{self.request.flag}: the source has no {what}, which transformers needs. "
                    "Give --base a model that has it."
                )
        wanted = (name for name in files if name == CONFIG or is_tokenizer_file(name))
        return [files[name] for name in wanted if not name.endswith(".py")]

    def _redraft(self, replacing: Replacing | None) -> Draft:
        job = self._translation.job
        job = replace(job, notes=job.notes.blank())
        return self._translation.target.write(self.marks.mark(self.model, replacing), job)

    def _read(self, output: int | None, number: int, rows: Array) -> Message:
        tensor = self._outputs[output][number]
        return {"values": tensor.read(simplify_index(rows), range(tensor.cols), _sent_type(tensor))}

    def _trace(self, places: Array) -> Array:
        found = np.empty((3, places.shape[1]), np.int64)
        for number, chosen in groups_of(places[0]):
            tensor = self._outputs[None][number]
            found[:, chosen] = trace(tensor, *np.divmod(places[1, chosen], tensor.cols))
        return found


def untie(model: Model) -> Model:
    """Return the model with a head of its own, for a target that stores a tied one twice."""
    if HEAD in model.tensors:
        return model
    return model.with_head().with_facts(tie_word_embeddings=False)


def _sent_type(tensor: Tensor) -> DType:
    return F32.dtype if tensor.codec.quantized or tensor.codec in FLOATS else I64.dtype
