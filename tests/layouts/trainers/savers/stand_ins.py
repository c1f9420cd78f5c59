"""Lets verl and torchtitan be imported without the packages that their savers never use."""

import importlib.abc
import importlib.machinery
import sys
import types
from unittest import mock

from tests.support.oracles import TRAINERS

_UNUSED = (
    *("tensordict", "ray", "hydra", "codetiming", "grain", "datasets", "pyarrow", "wandb"),
    *("renderers", "attn_gym", "torch_checkpointing", "verl.workers"),
)


class _Anything(types.ModuleType):
    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.MagicMock()


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        unused = any(f"{name}.".startswith(f"{package}.") for package in _UNUSED)
        return importlib.machinery.ModuleSpec(name, self) if unused else None

    def create_module(self, spec):
        return _Anything(spec.name)

    def exec_module(self, module):
        pass


def install():
    """Call it after transformers and DeepSpeed have looked for their optional packages."""
    sys.meta_path.insert(0, _Finder())
    for package in ("verl", "verl.utils"):  # whose own imports reach the whole of verl
        module = sys.modules[package] = types.ModuleType(package)
        module.__path__ = [str(TRAINERS.joinpath(*package.split(".")))]
    for loader in ("hf_processor", "hf_tokenizer"):  # the students have neither
        setattr(module, loader, lambda *arguments, **options: None)
    pipelining = importlib.import_module("torch.distributed.pipelining")
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):  # of a later torch
        vars(pipelining).setdefault(name, None)
