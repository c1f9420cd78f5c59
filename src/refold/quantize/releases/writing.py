"""Writing a quantized release: what every format's writer shares."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.catalog.strangers import has_conv1d
from refold.containers.output import OutputFile
from refold.model.config import Config
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.quantize.policy import TypePolicy
from refold.quantize.releases import engine_classes, linear_experts, vllm
from refold.quantize.releases.projections import is_projection, is_stacked
from refold.quantize.releases.quant_names import FP8, FP8_CHANNEL, MXFP8
from refold.tensors import ops
from refold.tensors.codec import FLOATS, BlockCodec
from refold.tensors.codecs.nearest import SharedPeak
from refold.tensors.tensor import Planes, Tensors


class Writer(ABC):
    """One format, for one model's tensors."""

    def __init__(self, entries: Sequence[Entry], model: Model, job: Job) -> None:
        self.model, self.job, self.flag = model, job, f"--quant {job.options.quant}"
        if has_conv1d(model.config):
            raise RefoldError(
                f"{self.flag}: transformers has no such form of this model's Conv1D layers."
            )
        engine_classes.check_engines(model, str(job.options.quant), job.notes)
        self.entries = {entry.name: entry for entry in self.arrange(entries)}
        projections = {n: entry for n, entry in self.entries.items() if is_projection(entry, model)}
        self.joins = vllm.find_joins(projections.values(), model)
        self.chosen = self.choose(projections)  # the weights to quantize
        self.plain = TypePolicy(model, job, "hf")
        self._packed = TypePolicy(model, job, "hf", lambda c: c == self._codec or c in FLOATS)
        self._codec: BlockCodec | None = None  # of the weight at hand
        self._weighted = False

    @abstractmethod
    def quantize(self, entry: Entry) -> Tensors | None:
        """Return the codes and scales of a weight, or None if it stays in floats."""

    @abstractmethod
    def settings(self, floats: Sequence[Entry], quantized: Collection[str]) -> Config:
        """Return the `quantization_config`, given the matrices in floats and the other weights."""

    def files(self) -> list[OutputFile]:
        """Return the files that state the scheme beside config.json."""
        return []

    def holds_stacked(self, entry: Entry) -> bool:
        """Return whether the format can quantize these experts as one tensor."""
        return False

    def transformers_splits_experts(self) -> bool:
        """Return whether transformers gives each expert a module, in this format."""
        return False

    def takes(self, entry: Entry) -> bool:
        """Return whether engines take this projection in the format."""
        return True

    def arrange(self, entries: Sequence[Entry]) -> Iterator[Entry]:
        """Yield the entries, with all experts split if the format cannot quantize some together."""
        stacks = (e for e in entries if is_stacked(e) and is_projection(e, self.model))
        unfit = [e for e in stacks if not (self.holds_stacked(e) or self._is_spared(e))]
        for entry in unfit:
            self._require_splittable(entry)
        for entry in entries:
            splits = unfit and is_stacked(entry) and linear_experts.holds_experts(entry)
            yield from linear_experts.split_experts(entry, self.model) if splits else [entry]

    def _require_splittable(self, entry: Entry) -> None:
        if self.job.options.experts or not linear_experts.holds_experts(entry):
            advice = "Leave out --experts, or keep" if self.job.options.experts else "Keep"
            raise RefoldError(
                f"{self.flag}: {entry.name} holds all experts, and this format needs a module "
                f"for each. {advice} them in floats with --precision."
            )
        text = (
            "Quantized experts need a module each. vLLM loads those, but for this model "
            "transformers gives them random weights without failing. For transformers, "
            "keep the experts in floats with --precision"
        )
        if not self.transformers_splits_experts():
            self.job.notes.refuse("experts", text, entry.name)

    def choose(self, projections: dict[str, Entry]) -> dict[str, Entry]:
        """Return the projections that neither the precision map nor an engine needs in floats."""
        chosen = {n: e for n, e in projections.items() if self.takes(e) and not self._is_spared(e)}
        in_floats = vllm.find_float_only(chosen, self.model)
        if in_floats and in_floats == chosen.keys():
            text = "vLLM cannot load a quantized Mamba, and transformers loads one only in FP8."
            if self.job.options.quant in (FP8, FP8_CHANNEL, MXFP8):
                self.job.notes.caveat("mamba", text)
            else:
                self.job.notes.refuse("mamba", f"{text} Give --quant {FP8_CHANNEL}.")
            return chosen
        return {name: entry for name, entry in chosen.items() if name not in in_floats}

    def write(self) -> tuple[Tensors, Config]:
        """Return the stored tensors, and their `quantization_config`."""
        stored: Tensors = {}
        floats: list[Entry] = []
        quantized: dict[str, None] = {}
        for name, entry in self.entries.items():
            if tensors := self.quantize(entry):
                quantized[name] = None
            else:
                tensors = {name: self.plain.apply(entry)}
                floats += [entry] if len(entry.tensor.shape) > 1 else []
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
        if self.job.precision:
            vllm.require_one_type(self.joins, self.entries, quantized, self.job.notes)
        return stored, self.settings(floats, quantized)

    def _is_spared(self, entry: Entry) -> bool:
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
        for join in self.joins:
            tensors = (self.entries[name].tensor for name in join.names)
            peaks |= dict.fromkeys(join.names, SharedPeak(*tensors))
        return peaks
