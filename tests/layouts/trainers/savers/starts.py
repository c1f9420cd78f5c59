"""Runs that start from what refold wrote. Each returns what its ranks hold after loading it."""

from functools import partial

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.tensor import init_device_mesh
from torchtitan.components.checkpointer.base import ModelWrapper

import refold
from tests.layouts.trainers.savers import fsdp, titan
from tests.support import models


def write_start(run, family, to):
    if dist.get_rank() == 0:
        models.save_tiny(run / "source", family, tie_word_embeddings=family == "qwen3")
        refold.convert(run / "source", run / "start", to=to, container="torch_dist", verify=True)
    dist.barrier()
    return run / "start"


def start_fsdp(run, family):
    start = write_start(run, family, "hf")
    model = fsdp.fsdp2(models.make_tiny(family, seed=1), init_device_mesh("cpu", (2,)))
    dcp.load(state := get_model_state_dict(model), checkpoint_id=start)
    set_model_state_dict(model, state)
    return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}


def start_titan(run, family, make):
    """As its checkpointer loads an `initial_load_path`."""
    start, (config, adapter) = write_start(run, family, "torchtitan"), make()
    wrapper = ModelWrapper(model := config.build())
    dcp.load(state := wrapper.state_dict(), checkpoint_id=start)
    wrapper.load_state_dict(state)
    return {name: t.clone() for name, t in adapter(config, None).to_hf(model.state_dict()).items()}


JOBS = {
    "start-fsdp": partial(start_fsdp, family="mixtral"),
    "start-llama": partial(start_titan, family="llama", make=titan.llama),
    "start-qwen3": partial(start_titan, family="qwen3", make=partial(titan.qwen, sparse=False)),
    "start-qwen3_moe": partial(
        start_titan, family="qwen3_moe", make=partial(titan.qwen, sparse=True)
    ),
}
