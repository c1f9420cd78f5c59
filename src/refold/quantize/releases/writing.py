"""Writing a quantized release: what every format's writer shares."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.catalog.strangers import has_conv1d
from refold.containers.output import OutputFile
from refold.model.config import Config
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.quantize.policy import TypePolicy
from refold.quantize.releases import vllm
from refold.tensors import ops
from refold.tensors.codec import FLOATS, BlockCodec
from refold.tensors.codecs.nearest import SharedPeak
from refold.tensors.tensor import Planes, Tensors

HEAD = "lm_head"


class Writer(ABC):
    """One format, for one model's tensors."""

    def __init__(self, entries: Sequence[Entry], model: Model, job: Job) -> None:
        self.model, self.job, self.flag = model, job, f"--quant {job.options.quant}"
        self.entries = {entry.name: entry for entry in entries}
        self.plain = TypePolicy(model, job, "hf")
        self._packed = TypePolicy(model, job, "hf", lambda c: c == self._codec or c in FLOATS)
        self._codec: BlockCodec | None = None  # of the weight at hand
        self._weighted = False

    @abstractmethod
    def quantized(self, entry: Entry) -> Tensors | None:
        """Return the codes and scales of a weight, or None if it stays in floats."""

    @abstractmethod
    def settings(self, left_out: list[str], quantized: Collection[str]) -> Config:
        """Return the `quantization_config`, given the modules in floats and the other weights."""

    def files(self) -> list[OutputFile]:
        """Return the files that state the scheme beside config.json."""
        return []

    def write(self) -> tuple[Tensors, Config]:
        """Return the stored tensors, and their `quantization_config`."""
        if has_conv1d(self.model.config):
            raise RefoldError(
                f"{self.flag}: transformers has no such form of this model's Conv1D layers."
            )
        stored: Tensors = {}
        left_out = {HEAD: None}  # a tied head is a module without a tensor
        quantized: dict[str, None] = {}
        for name, entry in self.entries.items():
            if tensors := self.quantized(entry):
                quantized[name] = None
            else:
                tensors = {name: self.plain.apply(entry)}
                if len(entry.tensor.shape) > 1:
                    left_out[name.rpartition(".")[0] or name] = None
            if clashes := tensors.keys() & stored.keys():
                raise RefoldError(
                    f"{self.flag}: the source holds {min(clashes)} already, beside a weight that "
                    "is not quantized. Remove the tensor first."
                )
            stored |= tensors
        if not quantized:
            raise RefoldError(
                f"{self.flag}: no tensor has the name and shape of a layer's projection."
            )
        if self.job.imatrix and not self._weighted:
            raise RefoldError(f"--imatrix has no effect on {self.flag}, only on int4 and int8.")
        vllm.require_fused_alike(self.entries, quantized, self.flag, self.job.notes)
        return stored, self.settings(list(left_out), quantized)

    def is_spared(self, entry: Entry) -> bool:
        """Return whether the precision map keeps a weight in floats."""
        return bool(self.job.precision and self.job.precision.choose(entry) in FLOATS)

    def planes(self, entry: Entry, codec: BlockCodec) -> Planes:
        """Return the planes of a weight in this type. Blocks start afresh in each of a stack."""
        shape, self._codec = entry.tensor.shape, codec
        self._weighted |= codec.uses_importance
        apart = len(shape) == 3 and shape[1] % codec.block(0)
        matrices = ops.unstack(entry.tensor) if apart else [entry.tensor]
        typed = (self._packed.apply(replace(entry, tensor=matrix), codec) for matrix in matrices)
        each = [tensor.planes() or {} for tensor in typed]
        return {plane: ops.stack([planes[plane] for planes in each]) for plane in codec.planes}

    def joined_peaks(self) -> dict[str, SharedPeak]:
        """Return a peak for each weight, shared among those that vLLM joins into one matrix."""
        peaks = {name: SharedPeak(entry.tensor) for name, entry in self.entries.items()}
        for names in vllm.joined_weights(self.entries):
            peaks |= dict.fromkeys(names, SharedPeak(*(self.entries[n].tensor for n in names)))
        return peaks
