"""A ZeRO-3 checkpoint of 1.07B parameters on two ranks."""

import json
import math

from benchmarks import inputs, measure

RANKS = 2
TRAINERS = measure.ROOT / ".oracles/trainers"
PEER = """
import os, sys
os.environ["DS_ACCELERATOR"] = "cpu"
sys.path.append(sys.argv[3])
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert
convert(sys.argv[1], sys.argv[2], safe_serialization=True)
"""


def build(folder):
    """In DeepSpeed's form but without Adam's moments, since a real step would take 20 GB."""
    import torch

    shapes = {name: torch.Size(shape) for name, shape in inputs.llama_shapes().items()}
    groups = [{n: s for n, s in shapes.items() if len(s) == axes} for axes in (2, 1)]
    state = {
        "module": {name: torch.empty(0, dtype=torch.bfloat16) for name in shapes},
        "buffer_names": [],
        "param_shapes": groups,
        "shared_params": {"lm_head.weight": "model.embed_tokens.weight"},
        "dp_world_size": RANKS,
    }
    step, pool = folder / "global_step1", torch.randn(2**22 + 1) * 0.02
    step.mkdir(parents=True)
    for rank in range(RANKS):
        sizes = [sum(math.ceil(s.numel() / RANKS) for s in group.values()) for group in groups]
        masters = [pool.roll(rank).repeat(size // len(pool) + 1)[:size] for size in sizes]
        optimizer = {"zero_stage": 3, "partition_count": RANKS, "fp32_flat_groups": masters}
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save(state, step / f"{stem}_model_states.pt")
        torch.save({"optimizer_state_dict": optimizer}, step / f"bf16_{stem}_optim_states.pt")
        del masters, optimizer
    (folder / "latest").write_text(step.name)
    (folder / "config.json").write_text(json.dumps(inputs.LLAMA_1B))


def run():
    source = inputs.cached("zero3-1b", build)
    out, job = measure.output("hf"), "DeepSpeed ZeRO-3, 1.07B on two ranks, to hf in F32"
    ours = measure.refold("convert", source, out)
    yield measure.row(job, ours, "`cp` of the output", measure.copy_floor(out), at_most=1.5)
    measure.remove(out)
    theirs = measure.python(PEER, source, out, TRAINERS, writes=out)
    yield measure.row(job, ours, "`zero_to_fp32`", theirs, faster=1)
