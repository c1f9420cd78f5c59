"""DeepSpeed, consolidated by its `zero_to_fp32`."""

from functools import partial

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import zero_to_fp32

from tests.layouts.trainers.savers import students

deepspeed.ops.__compatible_ops__.clear()  # or it would compile its shared-memory transport


def engine_of(model, stage, **zero):
    """With two parameter groups, as every trainer that spares norms their weight decay has."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if (p.dim() > 1) == wide]} for wide in (True, False)]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**5, **zero},
    }
    optimizer = torch.optim.AdamW([group for group in groups if group["params"]], lr=1e-3)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def save(folder, stage, tied=False, frozen=False, lora=False, **zero):
    """After a step, so that the F32 masters differ from the BF16 weights."""
    model = students.llama("bfloat16", tie_word_embeddings=tied)
    model.model.layers[0].mlp.requires_grad_(not frozen)
    engine = engine_of(students.with_lora(model) if lora else model, stage, **zero)
    for _ in range(2):
        engine.backward(students.loss(engine))
        engine.step()
        engine.save_checkpoint(folder)
    dist.barrier()
    if dist.get_rank():
        return None
    model.config.save_pretrained(folder)
    if lora:
        engine.module.peft_config["default"].save_pretrained(folder)
    if stage == 0:
        return engine.module.state_dict()
    return zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(folder)


JOBS = {
    "zero0": partial(save, stage=0),
    "zero1": partial(save, stage=1),
    "zero1-frozen": partial(save, stage=1, frozen=True),
    "zero2": partial(save, stage=2, tied=True, frozen=True),
    "zero3": partial(save, stage=3, tied=True, frozen=True, sub_group_size=20_000),
    "zero3-lora": partial(save, stage=3, lora=True),
}
