"""`--quant fp8`: the projections in block FP8, as DeepSeek and Qwen release them."""

import re
from collections.abc import Collection

from refold.model.config import Config
from refold.model.mapping.assembly import Entry
from refold.quantize.releases import vllm
from refold.quantize.releases.fp8 import SCALE_SUFFIX
from refold.quantize.releases.projections import is_projection
from refold.quantize.releases.writing import Writer
from refold.tensors import ops
from refold.tensors.codecs.fp8 import BLOCK, BLOCK_FP8, SIDE
from refold.tensors.codecs.scaled import grid
from refold.tensors.tensor import Tensors


class Fp8Writer(Writer):
    def quantized(self, entry: Entry) -> Tensors | None:
        if not is_projection(entry, self.model) or self.is_spared(entry):
            return None
        name, shape, note = entry.name, entry.tensor.shape, self.job.notes.add
        if any(size > SIDE and size % SIDE for size in shape[-2:]):
            text = (
                "These have short blocks at an edge, and transformers' decoder for the CPU takes "
                "all blocks to be of one size, so it fails or misreads them"
            )
            note("warning", text, name)
        if len(shape) == 3:
            text = "These are fused experts, whose scales transformers' decoder for the CPU ignores"
            note("warning", text, name)
        planes = self.planes(entry, BLOCK_FP8)
        return {
            name: ops.reshape(planes["codes"], shape),
            name + SCALE_SUFFIX: ops.reshape(planes["scales"], grid(shape, BLOCK)),
        }

    def settings(self, left_out: list[str], quantized: Collection[str]) -> Config:
        weights = {name: self.entries[name].tensor for name in quantized}
        vllm.warn_of_split_blocks(weights, SIDE, self.job.notes)
        # Naming a module leaves out all that it holds, so one with FP8 inside must not be named.
        parents = {name[: dot.start()] for name in quantized for dot in re.finditer(r"\.", name)}
        return {
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "modules_to_not_convert": [module for module in left_out if module not in parents],
            "quant_method": "fp8",
            "weight_block_size": list(BLOCK),
        }
