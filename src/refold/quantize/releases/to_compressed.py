"""`--quant fp8-channel`, `int4`, `int8` and `nvfp4`: weights in compressed-tensors' format."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from refold.basics.errors import RefoldError
from refold.model.config import Config
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.traits import Trait
from refold.quantize.releases import engine_classes, float_modules
from refold.quantize.releases.projections import is_projection
from refold.quantize.releases.quant_names import (
    ACTIVATIONS,
    COMPRESSED_TENSORS,
    FP8_CHANNEL,
    GROUP_SIZE,
    METHOD,
    NVFP4,
)
from refold.quantize.releases.writing import Writer
from refold.tensors import ops
from refold.tensors.codec import F32, F64, WHOLE, BlockCodec
from refold.tensors.codecs import nvfp4
from refold.tensors.codecs.nearest import CODES, FP8, PACKED_INT4, PACKED_INT8, SCALES, nearest
from refold.tensors.computed import Cast
from refold.tensors.leaves import InMemory
from refold.tensors.tensor import Tensors

_INTEGERS = {"int4": PACKED_INT4, "int8": PACKED_INT8}
_PER_ROW = -1
_GROUP_SIZES = (32, 64, 128, _PER_ROW)  # those that vLLM has kernels for
_SYMMETRIC: Config = {"dynamic": False, "symmetric": True}
DYNAMIC_FP8 = _SYMMETRIC | {"dynamic": True, "num_bits": 8, "type": "float"}
_NARROWEST = 32  # a role with shorter rows is a few coefficients, and stays in floats


class CompressedWriter(Writer):
    def __init__(self, entries: Sequence[Entry], model: Model, job: Job) -> None:
        self.quant = str(job.options.quant)
        self.dtype = job.options.dtype or (F32 if model.dtype == F64 else model.dtype)
        self.group = nvfp4.GROUP if self.quant == NVFP4 else _PER_ROW
        if self.quant in _INTEGERS:
            self.group = int(job.setting(GROUP_SIZE, 128, _GROUP_SIZES))
        super().__init__(entries, model, job)
        self.peaks = self.joined_peaks() if self.quant == NVFP4 else {}

    def arrange(self, entries: Sequence[Entry]) -> Iterator[Entry]:
        """Yield the entries in the type of `--dtype`, which the library would load them in."""
        dtype = self.job.options.dtype
        for entry in super().arrange(entries):
            if dtype and entry.tensor.codec != dtype and is_projection(entry, self.model):
                yield replace(entry, tensor=Cast(entry.tensor, dtype, entry.name))
            else:
                yield entry

    def transformers_splits_experts(self) -> bool:
        return engine_classes.splits_compressed_experts(self.model)

    def takes(self, entry: Entry) -> bool:
        too_narrow = entry.keys and self.group != _PER_ROW and entry.tensor.cols < _NARROWEST
        return not (too_narrow or Trait.ONLY_BLOCK_FP8 in entry.traits)

    def quantize(self, entry: Entry) -> Tensors | None:
        name, shape = entry.name, entry.tensor.shape
        if name not in self.chosen:
            return None
        codec = self._codec_for(name)
        if not codec.fits(shape[1]):
            raise self._misfit(name, codec)
        planes = {n: ops.matrix(plane) for n, plane in self.planes(entry, codec).items()}
        if self.quant == FP8_CHANNEL:
            return {name: planes[CODES], f"{name}_scale": planes[SCALES]}
        stored = {f"{name}_packed": planes[CODES], f"{name}_scale": planes[SCALES]}
        if not isinstance(codec, nvfp4.Nvfp4):
            return stored | {f"{name}_shape": InMemory(np.array(shape, np.int64))}
        if Trait.EXPERT in entry.traits and not self.transformers_splits_experts():
            text = (
                "transformers ignores the global scales of NVFP4 experts, and runs another model. "
                "vLLM reads them. Both run --quant int4"
            )
            self.job.notes.refuse("nvfp4_experts", text, name)
        return stored | {f"{name}_global_scale": codec.overall_tensor()}

    def _codec_for(self, name: str) -> BlockCodec:
        if self.quant == NVFP4:
            return nvfp4.encoder(self.peaks[name], self.dtype)
        group = (1, WHOLE if self.group == _PER_ROW else self.group)
        return nearest(_INTEGERS.get(self.quant, FP8), group, self.dtype)

    def _misfit(self, name: str, codec: BlockCodec) -> RefoldError:
        widths = (entry.tensor.cols for entry in self.chosen.values())
        common = math.gcd(*widths)
        fitting = [size for size in _GROUP_SIZES if common % max(size, 8) == 0]
        remedy = "Keep it in floats with --precision"
        if self.quant in _INTEGERS and fitting:
            remedy = f"Give --set {GROUP_SIZE}={max(fitting)}, or spare it with --precision"
        return RefoldError(
            f"{self.flag}: {name} has rows of {self.entries[name].tensor.cols} values, which do "
            f"not divide into groups of {codec.block(1)}. {remedy}."
        )

    def settings(self, floats: Sequence[Entry], quantized: Collection[str]) -> Config:
        activations = DYNAMIC_FP8 | {"strategy": "token"} if self._scales_activations() else None
        ignore = float_modules.list_for_compressed_tensors(floats, quantized, self.model)
        return describe_scheme(*self._weights(), activations, ignore)

    def _scales_activations(self) -> bool:
        if self.quant != FP8_CHANNEL:
            return False
        asked = bool(self.job.setting(ACTIVATIONS, None, (None, "dynamic")))
        if asked or not any(Trait.EXPERT in entry.traits for entry in self.chosen.values()):
            return asked
        need = "vLLM loads FP8 experts only if their activations are quantized too"
        if self.job.notes.mend(ACTIVATIONS, f"{need}, so the config asks for that."):
            return True
        self.job.notes.refuse(ACTIVATIONS, f"{need}, and these are not.")
        return False

    def _weights(self) -> tuple[str, Config]:
        grouped: Config = {"strategy": "channel", "group_size": None}
        if self.group != _PER_ROW:
            grouped = {"strategy": "group", "group_size": self.group}
        if self.quant == FP8_CHANNEL:
            return "float-quantized", grouped | {"type": "float", "num_bits": 8}
        if self.quant == NVFP4:
            own = {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
            return "nvfp4-pack-quantized", grouped | {"type": "float", "num_bits": 4} | own
        return "pack-quantized", grouped | {"type": "int", "num_bits": _INTEGERS[self.quant].width}


def describe_scheme(
    form: str, weights: Config, activations: Config | None, ignore: list[str]
) -> Config:
    """Return the `quantization_config` of one scheme for every linear module not in `ignore`."""
    group = {
        "format": form,
        "input_activations": activations,
        "output_activations": None,
        "targets": ["Linear"],
        "weights": dict(sorted((_SYMMETRIC | weights).items())),
    }
    return {
        "config_groups": {"group_0": group},
        "format": form,
        "ignore": ignore,
        "kv_cache_scheme": None,
        METHOD: COMPRESSED_TENSORS,
        "quantization_status": "compressed",
    }
