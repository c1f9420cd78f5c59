"""`--quant fp8` and `mxfp8`: E4M3 codes with a scale for each block, or for each 32 of a row."""

from collections.abc import Collection, Sequence

from refold.basics.errors import RefoldError
from refold.model.config import Config
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.traits import Trait
from refold.quantize.releases import block_edges, engine_classes, float_modules
from refold.quantize.releases.fp8 import SCALE_SUFFIX, retype
from refold.quantize.releases.projections import is_stacked
from refold.quantize.releases.quant_names import (
    COMPRESSED_TENSORS,
    METHOD,
    MXFP8,
    POWERS_OF_TWO,
    SCALE_FORMAT,
)
from refold.quantize.releases.to_compressed import DYNAMIC_FP8, describe_scheme
from refold.quantize.releases.writing import Writer
from refold.tensors import ops
from refold.tensors.codec import F8_E8M0, F32, U8, BlockCodec
from refold.tensors.codecs import mxfp4
from refold.tensors.codecs.fp8 import BLOCK, BLOCK_FP8, SIDE
from refold.tensors.codecs.nearest import CODES, FP8, SCALES, nearest
from refold.tensors.codecs.scaled import grid
from refold.tensors.tensor import Tensors

_MX_BLOCK = (1, mxfp4.BLOCK)
_TO_COMPRESSED = f"--set {METHOD}={COMPRESSED_TENSORS}"


class Fp8Writer(Writer):
    """In the form of DeepSeek's and MiniMax's releases, or else in compressed-tensors'."""

    def __init__(self, entries: Sequence[Entry], model: Model, job: Job) -> None:
        quant = str(job.options.quant)
        self.is_mx, self.block = quant == MXFP8, _MX_BLOCK if quant == MXFP8 else BLOCK
        self.renames_scales = engine_classes.renames_block_scales(model)
        # transformers cannot decode experts in compressed-tensors' blocks.
        dense = not any(Trait.EXPERT in entry.traits for entry in entries)
        usual = COMPRESSED_TENSORS if self.renames_scales and dense else quant
        self.method = job.setting(METHOD, usual, (quant, COMPRESSED_TENSORS))
        self.is_compressed = self.method == COMPRESSED_TENSORS
        scale_format = job.setting(SCALE_FORMAT, "float", ("float", POWERS_OF_TWO))
        self.powers_of_two = self.is_mx or scale_format == POWERS_OF_TWO
        self.codec: BlockCodec = BLOCK_FP8
        if self.powers_of_two:
            scales = F8_E8M0 if self.is_mx else F32
            self.codec = nearest(FP8, self.block, scales, arithmetic=F32, powers_of_two=True)
        super().__init__(entries, model, job)
        if not self.is_mx:
            for name in block_edges.choose_spared(self.chosen, self.joins, job.notes):
                del self.chosen[name]

    def holds_stacked(self, entry: Entry) -> bool:
        """Return whether a stack of experts can be quantized as it is.

        No engine finds the scales of a module whose one weight has every gate and up.
        """
        is_module = entry.name.endswith(".weight")
        return not (self.is_compressed or is_module)

    def takes(self, entry: Entry) -> bool:
        if Trait.ONLY_BLOCK_FP8 in entry.traits and (self.is_mx or self.is_compressed):
            return False
        return not self.is_mx or not entry.keys or entry.tensor.cols >= mxfp4.BLOCK

    def quantize(self, entry: Entry) -> Tensors | None:
        name, shape = entry.name, entry.tensor.shape
        if name not in self.chosen:
            return None
        if not self.codec.fits(shape[-1]):
            raise RefoldError(
                f"{self.flag}: {name} has rows of {shape[-1]} values, which do not divide into "
                f"groups of {self.block[1]}. Keep it in floats with --precision."
            )
        if is_stacked(entry):
            text = (
                "Without a GPU, transformers ignores the scales of fused experts, and runs another "
                "model. vLLM reads them, and so does transformers on a GPU"
            )
            self.job.notes.refuse("fused_experts", text, name)
        planes = self.planes(entry, self.codec)
        scales = ops.reshape(planes[SCALES], grid(shape, self.block))
        suffix = "_scale" if self.is_compressed else SCALE_SUFFIX
        return {
            name: ops.reshape(planes[CODES], shape),
            name + suffix: retype(scales, U8) if self.is_mx else scales,
        }

    def settings(self, floats: Sequence[Entry], quantized: Collection[str]) -> Config:
        if failure := self._failure_to_load():
            self.job.notes.caveat(METHOD, failure)
        if self.is_compressed:
            ignore = float_modules.list_for_compressed_tensors(floats, quantized, self.model)
            return describe_scheme(*self._compressed_form(), ignore)
        return {
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "modules_to_not_convert": float_modules.list_for_fp8(floats, quantized, self.model),
            METHOD: self.method,
            **({SCALE_FORMAT: POWERS_OF_TWO} if self.powers_of_two else {}),
            "weight_block_size": list(self.block),
        }

    def _failure_to_load(self) -> str | None:
        """Return which engine stops at this form with an error, and the form that it loads."""
        if self.is_compressed and any(Trait.EXPERT in e.traits for e in self.chosen.values()):
            return "transformers cannot load experts in this form of compressed-tensors. vLLM can."
        if not self.is_compressed and (self.is_mx or self.renames_scales):
            return (
                f"vLLM cannot load this model's scales in this form. For it, give {_TO_COMPRESSED}."
            )
        return None

    def _compressed_form(self) -> tuple[str, Config, Config]:
        """Return the format, and the settings of weights and of activations."""
        grouped = {"strategy": "group", "group_size": self.block[1]}
        weights: Config = {"type": "float", "num_bits": 8}
        if self.is_mx:
            grouped["scale_dtype"] = "torch.uint8"
            return "mxfp8-quantized", weights | grouped, DYNAMIC_FP8 | grouped
        blocks = {"strategy": "block", "block_structure": [SIDE, SIDE]}
        return "float-quantized", weights | blocks, DYNAMIC_FP8 | grouped
