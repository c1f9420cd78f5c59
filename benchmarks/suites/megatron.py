"""A Megatron `torch_dist` checkpoint of 1.07B parameters, with optimizer state."""

import argparse
import itertools
import math

from benchmarks import inputs, measure

RANKS = 2  # tensor-parallel
CONFIG = inputs.LLAMA_1B
ARGS = {
    "num_layers": CONFIG["num_hidden_layers"],
    "hidden_size": CONFIG["hidden_size"],
    "ffn_hidden_size": CONFIG["intermediate_size"],
    "num_attention_heads": CONFIG["num_attention_heads"],
    "num_query_groups": CONFIG["num_key_value_heads"],
    "vocab_size": CONFIG["vocab_size"],
    "max_position_embeddings": CONFIG["max_position_embeddings"],
    "norm_epsilon": CONFIG["rms_norm_eps"],
    "rotary_base": CONFIG["rope_theta"],
    "untie_embeddings_and_output_weights": False,
    "tensor_model_parallel_size": RANKS,
}
# Adam's moments are in BF16, so that the peer, which loads everything, fits in memory.
PREFIXES = ("", "optimizer.state.exp_avg.", "optimizer.state.exp_avg_sq.")
PEER = """
import sys
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
dcp_to_torch_save(sys.argv[1], sys.argv[2])
"""


def weights():
    """Each name with its shape, and the number of chunks along each axis."""
    layers, hidden, inner = ARGS["num_layers"], ARGS["hidden_size"], ARGS["ffn_hidden_size"]
    qkv = hidden + 2 * ARGS["num_query_groups"] * hidden // ARGS["num_attention_heads"]
    layer = {
        "self_attention.linear_qkv.layer_norm_weight": ((hidden,), (1,)),
        "self_attention.linear_qkv.weight": ((qkv, hidden), (RANKS, 1)),
        "self_attention.linear_proj.weight": ((hidden, hidden), (1, RANKS)),
        "mlp.linear_fc1.layer_norm_weight": ((hidden,), (1,)),
        "mlp.linear_fc1.weight": ((2 * inner, hidden), (2 * RANKS, 1)),
        "mlp.linear_fc2.weight": ((hidden, inner), (1, RANKS)),
    }
    yield "embedding.word_embeddings.weight", (ARGS["vocab_size"], hidden), (RANKS, 1)
    yield "decoder.final_layernorm.weight", (hidden,), (1,)
    for name, (shape, counts) in layer.items():
        yield f"decoder.layers.{name}", (layers, *shape), (layers, *counts)


def build(folder):
    """By torch's own writer, which asks for one chunk at a time."""
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import metadata, planner

    items, properties = [], metadata.TensorProperties(torch.bfloat16)
    for prefix, (name, shape, counts) in itertools.product(PREFIXES, weights()):
        size = torch.Size(whole // count for whole, count in zip(shape, counts, strict=True))
        for start in itertools.product(*map(range, [0] * len(shape), shape, size)):
            chunk = metadata.ChunkStorageMetadata(torch.Size(start), size)
            data = planner.TensorWriteData(chunk, properties, torch.Size(shape))
            index = metadata.MetadataIndex(prefix + name, start)
            items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data))
    largest = max(math.prod(item.tensor_data.chunk.sizes) for item in items)
    pool = torch.randn(largest, dtype=torch.bfloat16) * 0.02

    class Planner(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            return planner.SavePlan(items, planner_data={})

        def resolve_data(self, item):
            size = item.tensor_data.chunk.sizes
            return pool[: math.prod(size)].reshape(size).clone()

    writer = dcp.FileSystemWriter(folder, thread_count=RANKS)
    dcp.save({}, storage_writer=writer, planner=Planner(), no_dist=True)
    torch.save({"args": argparse.Namespace(**ARGS)}, folder / "common.pt")


def run():
    source = inputs.cached("megatron-1b", build)
    out, job = measure.output("hf"), "Megatron torch_dist, 1.07B with optimizer state, to hf"
    ours = measure.refold("convert", source, out)
    yield measure.row(job, ours, "`cp` of the output", measure.copy_floor(out), at_most=2)
    saved = measure.output("saved.pt")
    theirs = measure.python(PEER, source, saved, writes=saved)
    measure.remove(saved)
    yield measure.row(job, ours, "`dcp_to_torch_save`", theirs, faster=1)

    ranks = measure.output("ranks")
    ours = measure.refold("convert", out, ranks, "--to", "megatron", "--tp", 2, "--pp", 2)
    job = "Llama 1.07B to Megatron's per-rank files, TP 2 x PP 2"
    yield measure.row(job, ours, "`cp` of the output", measure.copy_floor(ranks))
    measure.remove(ranks)

    start = measure.output("start")
    ours = measure.refold("convert", out, start, "--to", "megatron", "--container", "torch_dist")
    job = "Llama 1.07B to Megatron's torch_dist"
    yield measure.row(job, ours, "`cp` of the output", measure.copy_floor(start), at_most=1.5)
