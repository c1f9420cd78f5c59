"""`--quant fp8-channel`, `int4`, `int8` and `nvfp4`: weights in compressed-tensors' format."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from refold.basics.errors import RefoldError
from refold.model.config import Config
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.traits import Trait, traits_by_name
from refold.quantize.releases.projections import is_projection
from refold.quantize.releases.quant_names import ACTIVATIONS, FP8_CHANNEL, GROUP_SIZE, NVFP4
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
_PER_TOKEN = _SYMMETRIC | {"dynamic": True, "num_bits": 8, "strategy": "token", "type": "float"}
_LEVELS = re.compile(r"(.*\.)?(model|language_model|vision_model)\.")


class CompressedWriter(Writer):
    def __init__(self, entries: Sequence[Entry], model: Model, job: Job) -> None:
        dtype = job.options.dtype
        if dtype:  # the library quantizes a model that it has loaded in one type
            entries = [
                replace(e, tensor=Cast(e.tensor, dtype, e.name))
                if e.tensor.codec != dtype and is_projection(e, model)
                else e
                for e in entries
            ]
        super().__init__(entries, model, job)
        self.quant = str(job.options.quant)
        self.dtype = dtype or (F32 if model.dtype == F64 else model.dtype)
        self.peaks = self.joined_peaks() if self.quant == NVFP4 else {}
        self.group = nvfp4.GROUP if self.quant == NVFP4 else _PER_ROW
        if self.quant in _INTEGERS:
            self.group = int(job.setting(GROUP_SIZE, 128, _GROUP_SIZES))

    def quantized(self, entry: Entry) -> Tensors | None:
        if not is_projection(entry, self.model) or self.is_spared(entry):
            return None
        name, shape = entry.name, entry.tensor.shape
        if len(shape) == 3:
            raise RefoldError(
                f"{self.flag}: {name} holds all experts, and compressed-tensors has a module for "
                "each. Give --experts split, or keep them in floats with --precision."
            )
        codec = self._codec_for(name)
        if not codec.fits(shape[1]):
            raise self._misfit(name, codec)
        planes = {n: ops.matrix(plane) for n, plane in self.planes(entry, codec).items()}
        if self.quant == FP8_CHANNEL:
            return {name: planes[CODES], f"{name}_scale": planes[SCALES]}
        stored = {f"{name}_packed": planes[CODES], f"{name}_scale": planes[SCALES]}
        if not isinstance(codec, nvfp4.Nvfp4):
            return stored | {f"{name}_shape": InMemory(np.array(shape, np.int64))}
        if ".experts." in name:
            text = "transformers cannot load experts in NVFP4, since it ignores their global scales"
            self.job.notes.add("warning", text, name)
        return stored | {f"{name}_global_scale": codec.overall_tensor()}

    def _codec_for(self, name: str) -> BlockCodec:
        if self.quant == NVFP4:
            return nvfp4.encoder(self.peaks[name], self.dtype)
        group = (1, WHOLE if self.group == _PER_ROW else self.group)
        return nearest(_INTEGERS.get(self.quant, FP8), group, self.dtype)

    def _misfit(self, name: str, codec: BlockCodec) -> RefoldError:
        widths = (e.tensor.cols for e in self.entries.values() if is_projection(e, self.model))
        common = math.gcd(*widths)
        fitting = [size for size in _GROUP_SIZES if common % max(size, 8) == 0]
        remedy = "Keep it in floats with --precision"
        if self.quant in _INTEGERS and fitting:
            remedy = f"Give --set {GROUP_SIZE}={max(fitting)}, or spare it with --precision"
        return RefoldError(
            f"{self.flag}: {name} has rows of {self.entries[name].tensor.cols} values, which do "
            f"not divide into groups of {codec.block(1)}. {remedy}."
        )

    def settings(self, left_out: list[str], quantized: Collection[str]) -> Config:
        form, weights = self._weights()
        dynamic = self.quant == FP8_CHANNEL and self.job.setting(
            ACTIVATIONS, None, (None, "dynamic")
        )
        group = {
            "format": form,
            "input_activations": _PER_TOKEN if dynamic else None,
            "output_activations": None,
            "targets": ["Linear"],
            "weights": dict(sorted((_SYMMETRIC | weights).items())),
        }
        return {
            "config_groups": {"group_0": group},
            "format": form,
            "ignore": _ignored(left_out, quantized),
            "kv_cache_scheme": None,
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
        }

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


def _ignored(left_out: list[str], quantized: Collection[str]) -> list[str]:
    """A multimodal model's class renames its modules on loading, so those go by patterns."""
    modules = [name.removesuffix(".weight") for name in quantized]
    if not any(Trait.OTHER_TOWER in traits_by_name(name, ()) for name in left_out):
        return left_out
    parts = {part for module in modules for part in module.split(".")}
    endings = {module[dot.end() :] for module in modules for dot in re.finditer(r"^|\.", module)}

    def pattern(module: str) -> str:
        tower = module.removeprefix("model.").partition(".")[0]
        if tower not in parts:
            return rf"re:(.*\.)?{re.escape(tower)}(\..*)?$"
        ending = _LEVELS.sub("", module, 1)
        return module if ending in endings else rf"re:(.*\.)?{re.escape(ending)}$"

    return list(dict.fromkeys(map(pattern, left_out)))
