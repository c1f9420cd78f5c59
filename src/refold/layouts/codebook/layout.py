"""The layout itself: `gguf`'s names and metadata, in another container."""

from collections import Counter
from collections.abc import Collection
from functools import partial

from refold.basics.errors import RefoldError, listed
from refold.containers.output import OutputFile
from refold.layouts.codebook.folder import (
    ARRAYS,
    MANIFEST,
    METADATA,
    Unpacked,
    arrays_of,
    output_files,
)
from refold.layouts.codebook.manifest import FORMAT
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.gguf.layout import LAYOUT as GGUF
from refold.layouts.gguf.reading import to_model
from refold.layouts.gguf.writing import ggml_holds, weights_and_config, with_tokenizer
from refold.model.family import Family
from refold.model.job import Job
from refold.model.model import Model
from refold.model.spelling import Spelling
from refold.storage.folder import Source
from refold.tensors.codec import Codec
from refold.tensors.codecs.ggml.arrays import RESPELLED, ROUNDED
from refold.tensors.codecs.ggml.types import GGML_FP8
from refold.tensors.codecs.ternary import Ternary
from refold.tensors.notes import Level, Notes
from refold.tensors.tally import Tally
from refold.tensors.tensor import Tensors

_COUNTED: dict[str, tuple[Level, str]] = {
    ROUNDED: ("lossy", "Rounded edited scales or offsets to F16, in which ggml stores them"),
    RESPELLED: (
        "warning",
        "Some blocks are not spelled as ggml writes them, and will return with the same weights "
        "in other bytes",
    ),
}


class Codebook(Layout[Model]):
    name = "codebook"
    summary = "a GGUF's codes and scales as plain arrays, to train and pack again"
    companion_files = (METADATA,)
    flags = ("max_shard_size", "imatrix")
    quants, settings = GGUF.quants, GGUF.settings
    as_held = staticmethod(GGUF.as_held)

    @property
    def names(self) -> str:
        return GGUF.name

    def quant_in_names(self, quant: str) -> str:
        return quant.upper()

    def auxiliary_roles(self, family: Family) -> Collection[str]:
        return GGUF.auxiliary_roles(family)

    def why_no_mtp(self, model: Model) -> str:
        return GGUF.why_no_mtp(model)

    def holds(self, family: Family) -> bool:
        return GGUF.holds(family)

    def spellings(self, family: Family) -> list[Spelling]:
        return GGUF.spellings(family)

    def detect(self, source: Source) -> str | None:
        folder, file = source.folder, source.file or MANIFEST
        if not folder.has(MANIFEST) or not (file == MANIFEST or file.startswith(ARRAYS)):
            return None
        # Some HF models have a codebook.json of their own.
        ours = FORMAT.encode() in folder.open(MANIFEST).head(4096) or not folder.has("config.json")
        return f"there is a {MANIFEST}" if ours else None

    def open(self, source: Source, job: Job) -> Checkpoint:
        unpacked = Unpacked.open(source.folder)
        arrays = {key: array for held in unpacked.files.values() for key, array in held.items()}
        return Checkpoint(source, [arrays], details=unpacked)

    def packed(self, checkpoint: Checkpoint, job: Job) -> Tensors:
        unpacked: Unpacked = checkpoint.details
        return unpacked.gguf().tensors

    def read(self, checkpoint: Checkpoint, job: Job) -> Model:
        job.notes.after_run.append(partial(_report, ROUNDED, job.notes))
        return to_model(checkpoint.details.gguf(), job, self.name)

    def write(self, content: Model, job: Job) -> Draft:
        job.notes.after_run.append(partial(_report, RESPELLED, job.notes))
        gguf = weights_and_config(content, job, self.name, _holds)
        arrays = {name: arrays_of(name, tensor) for name, tensor in gguf.tensors.items()}
        names = Counter(key for own in arrays.values() for key in own)
        if twice := [key for key, count in names.items() if count > 1]:
            raise RefoldError(f"{listed(twice)} would name both a tensor and a field of another.")
        flat = {key: array for own in arrays.values() for key, array in own.items()}

        def files() -> list[OutputFile]:
            whole = with_tokenizer(gguf, content, job)
            return output_files(whole, arrays, job.options.max_shard_size)

        return Draft([flat], files, typed=gguf.tensors)


def _holds(codec: Codec) -> bool:
    return isinstance(codec, Ternary) or (ggml_holds(codec) and codec != GGML_FP8)


def _report(counted: str, notes: Notes, tally: Tally) -> None:
    for what, name in tally:
        if what == counted:
            notes.add(*_COUNTED[what], name)


LAYOUT = Codebook()
