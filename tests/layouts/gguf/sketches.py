"""GGUFs with a few rows for each tensor, and importance matrices, all written by gguf-py."""

import math
from dataclasses import dataclass, field

import gguf
import numpy as np

from tests.layouts.gguf.home_made import finish


@dataclass
class Sketch:
    """llama-quantize reads counts from the metadata, and only row lengths from the tensors."""

    architecture: str
    layers: int
    heads: int = 6
    groups: int = 2
    experts: int = 0
    hidden: int = 256
    inner: int = 512
    tied: bool = False
    attention: str = "q k v"
    more: dict = field(default_factory=dict)

    def shapes(self):
        rows = (self.experts, 2) if self.experts else (2,)
        suffix = "_exps" if self.experts else ""
        layer = {f"attn_{part}.weight": (2, self.hidden) for part in self.attention.split()}
        layer |= {"attn_output.weight": (2, self.hidden), "attn_norm.weight": (self.hidden,)}
        layer |= {f"ffn_{part}{suffix}.weight": (*rows, self.hidden) for part in ("gate", "up")}
        layer[f"ffn_down{suffix}.weight"] = (*rows, self.inner)
        if self.experts:
            layer["ffn_gate_inp.weight"] = layer["ffn_down_exps.bias"] = (self.experts, self.hidden)
        ends = ["token_embd"] if self.tied else ["token_embd", "output"]
        shapes = {f"{name}.weight": (2, self.hidden) for name in ends}
        # In the order of names, as shards often are, so that layer 10 comes before layer 2.
        for number in sorted(range(self.layers), key=str):
            shapes |= {f"blk.{number}.{name}": shape for name, shape in layer.items()}
        return shapes | self.more

    def write(self, path):
        writer = gguf.GGUFWriter(path, self.architecture)
        writer.add_block_count(self.layers)
        writer.add_context_length(64)
        writer.add_embedding_length(self.heads * 16)
        writer.add_feed_forward_length(self.inner)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.groups)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_layer_norm_eps(1e-5)
        writer.add_sliding_window(0 if self.architecture == "phi3" else 8)
        if self.experts:
            writer.add_expert_count(self.experts)
            writer.add_expert_used_count(2)
            writer.add_expert_feed_forward_length(self.inner)
        random = np.random.default_rng(0)
        for name, shape in self.shapes().items():
            writer.add_tensor(name, random.normal(0, 0.02, shape).astype(np.float32))
        finish(writer)
        return path


def activations(shapes):
    """name: (sums, counts) for the matrices of each layer. The second expert saw no data."""
    random, entries = np.random.default_rng(1), {}
    for name, shape in shapes.items():
        if name.startswith("blk.") and name.endswith(".weight") and len(shape) > 1:
            counts = random.integers(3, 900, (math.prod(shape[:-2]), 1)).astype(np.float32)
            counts[1:2] = 0
            sums = random.lognormal(0, 1.5, (len(counts), shape[-1])).astype(np.float32) * counts
            entries[name] = (sums, counts)
    return entries


def write_imatrix(path, entries):
    writer = gguf.GGUFWriter(path, "")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["first.txt", "second.txt"])
    writer.add_uint32("imatrix.chunk_count", 7)
    writer.add_uint32("imatrix.chunk_size", 128)
    for name, (sums, counts) in entries.items():
        writer.add_tensor(f"{name}.in_sum2", sums)
        writer.add_tensor(f"{name}.counts", counts)
    finish(writer)
    return path
