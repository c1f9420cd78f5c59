"""verl's checkpoint manager and accelerate's, consolidated by torch, and by verl's merger."""

import os
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
import transformers
from accelerate import FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from verl.model_merger.base_model_merger import ModelMergerConfig
from verl.model_merger.fsdp_model_merger import FSDPModelMerger
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

from tests.layouts.trainers.savers import students


def fsdp2(model, mesh):
    for module in model.modules():
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp1(model, mesh):
    """Its state dict has DTensors if it is given a mesh, and ShardedTensors if not."""
    policy = ModuleWrapPolicy([type(model.model.layers[0])])
    cpu = torch.device("cpu")
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_mesh=mesh, device_id=cpu)


def with_tensor_parallelism(model, mesh):
    plan = {"self_attn.q_proj": ColwiseParallel(), "self_attn.o_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh["tp"], plan)
    return fsdp2(model, mesh["fsdp"])


def save_as_trainer(run, lora=False):
    """What transformers' Trainer calls for SHARDED_STATE_DICT."""
    model, step = students.llama(), run / "checkpoint-30"
    model = students.with_lora(model) if lora else model
    whole = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model = fsdp2(model, init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    os.environ["MASTER_ADDR"] = "127.0.0.1"  # asked for, though the group exists already
    PartialState(cpu=True)  # which its logger needs
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    host = SimpleNamespace(num_processes=2, process_index=dist.get_rank(), is_fsdp2=True)
    save_fsdp_model(plugin, host, model, str(step), adapter_only=lora)
    save_fsdp_optimizer(plugin, host, optimizer, model, str(step))
    return whole


def save(run, wrap, lora=False, tied=False, critic=False, **axes):
    model = students.llama(tie_word_embeddings=tied)
    if critic:  # as `from_pretrained` leaves the config
        model.config.update({"num_labels": 1, "architectures": [type(model).__name__]})
        model = transformers.AutoModelForTokenClassification.from_config(model.config)
    model = students.with_lora(model) if lora else model
    whole = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    mesh = init_device_mesh("cpu", (*axes.values(),), mesh_dim_names=(*axes,)) if axes else None
    model = wrap(model, mesh)
    optimizer, folder = torch.optim.AdamW(model.parameters()), run / "global_step_7/actor"
    FSDPCheckpointManager(model, optimizer).save_checkpoint(str(folder), global_step=7)
    if dist.get_rank() == 0:
        (run / "latest_checkpointed_iteration.txt").write_text("7")  # as verl's trainer does
        if list(axes) == ["fsdp"] and not (lora or critic):
            target, config = f"{run}-merged", str(folder / "huggingface")
            places = {
                "local_dir": str(folder),
                "target_dir": target,
                "hf_model_config_path": config,
            }
            FSDPModelMerger(ModelMergerConfig("merge", "fsdp", **places)).merge_and_save()
    return whole


JOBS = {
    "verl-fsdp2": partial(save, wrap=fsdp2, tied=True, fsdp=2),
    "verl-replicas": partial(save, wrap=fsdp2, ddp=2, fsdp=1),
    "verl-tp": partial(save, wrap=with_tensor_parallelism, fsdp=1, tp=2),
    "verl-fsdp1": partial(save, wrap=fsdp1, fsdp=2),
    "verl-fsdp1-no-mesh": partial(save, wrap=fsdp1),
    "verl-lora": partial(save, wrap=fsdp2, lora=True, fsdp=2),
    "verl-critic": partial(save, wrap=fsdp2, critic=True, fsdp=2),
    "trainer": save_as_trainer,
    "trainer-lora": partial(save_as_trainer, lora=True),
}
