"""Lightning, and torch's own savers."""

import collections
from functools import partial

import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

from tests.layouts.trainers.savers import students
from tests.support import models

Schedule = collections.namedtuple("Schedule", "rate steps")


class Student(lightning.LightningModule):
    def __init__(self, config, schedule):
        super().__init__()
        self.save_hyperparameters()  # which pickles objects of any class
        self.net = students.llama()

    def training_step(self, batch, number):
        return students.loss(self.net)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.schedule.rate)


def save_lightning(folder):
    student = Student(students.llama().config, Schedule(1e-3, 1))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    strategy = DDPStrategy(cluster_environment=LightningEnvironment())
    trainer = lightning.Trainer(
        max_steps=1, devices=2, strategy=strategy, default_root_dir=folder, **quiet
    )
    trainer.fit(student, torch.utils.data.DataLoader(range(2)))
    return student.net.state_dict()


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def save_hf_shards(folder):
    model = students.llama()
    state = sharded(model).state_dict()
    files = {name: 1 + ("layers.1" in name) for name in state}
    writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    dcp.save(state, storage_writer=writer)
    if dist.get_rank():
        return None
    model.config.save_pretrained(folder)
    whole = folder.with_name(f"{folder.name}-consolidated")
    whole.mkdir()
    consolidate_safetensors_files(str(folder), str(whole), files)
    return {name: tensor.clone() for name, tensor in models.tensors(whole).items()}


def save_peft(folder, adapter_only):
    model = students.with_lora(students.llama())
    if dist.get_rank() == 0:
        model.save_pretrained(f"{folder}-adapter")
    options = StateDictOptions(ignore_frozen_params=adapter_only)
    dcp.save({"model": get_model_state_dict(sharded(model), options=options)}, checkpoint_id=folder)


JOBS = {
    "lightning": save_lightning,
    "hf-shards": save_hf_shards,
    "distcp-peft": partial(save_peft, adapter_only=False),
    "distcp-adapter": partial(save_peft, adapter_only=True),
}
