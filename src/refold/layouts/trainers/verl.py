"""`verl`: a torch file for each FSDP rank, or Megatron's files, beside a folder with the config."""

import re
from dataclasses import replace

from refold.basics.errors import RefoldError, listed
from refold.containers import distcp
from refold.containers.documents import Document, read_json
from refold.containers.rank_shares import join_ranks
from refold.containers.selection import Selection
from refold.containers.shards import find_weights
from refold.containers.torch_reader import read_torch
from refold.containers.weight_set import WeightSet, WeightSource
from refold.layouts.common.trainer import Gathered, Trainer, pointed_step, rank_files
from refold.model.adapter import ALPHA
from refold.storage.folder import Folder, Source

_NAME = "verl"
_TRACKER = "latest_checkpointed_iteration.txt"
_RANK_FILE = re.compile(r"(model|optim|extra_state)_world_size_(\d{1,9})_rank_\d+\.pt")
_HF, _MEGATRON = "huggingface/", "dist_ckpt/"
_LORA_FILES = ("lora_train_meta.json", "lora_adapter/adapter_config.json")
_ROLES = ("actor", "critic")  # the first that a step has is read, unless `--entry` names another


class Verl(Trainer):
    name = _NAME
    summary = "verl's FSDP ranks, on any mesh, and its Megatron folders"

    def gather(self, source: WeightSource, named: bool) -> Gathered | None:
        folder, selection = source.folder, source.selection
        if source.file:
            return _from_fsdp(folder, selection) if _RANK_FILE.fullmatch(source.file) else None
        if not named and folder.has("config.json") and not _world_sizes(folder):
            return None
        if folder.has(_TRACKER) and any(n.startswith("global_step_") for n in folder.names()):
            folder = pointed_step(folder, _TRACKER, "global_step_{}")
        if roles := [role for role in _ROLES if folder.has(f"{role}/")]:
            if selection.entry and folder.has(f"{folder.confined(selection.entry)}/"):
                roles, selection = [selection.entry], replace(selection, entry=None)
            folder = folder.sub(roles[0])
        return _from_fsdp(folder, selection) or _from_megatron(folder, selection)


def _world_sizes(folder: Folder) -> list[int]:
    return sorted({int(file[2]) for file in map(_RANK_FILE.fullmatch, folder.names()) if file})


def _from_fsdp(folder: Folder, selection: Selection) -> Gathered | None:
    sizes = _world_sizes(folder)
    if not sizes:
        return None
    if len(sizes) > 1:
        raise RefoldError(
            f"{folder.name}: has the files of several runs, with {listed(sizes)} ranks. "
            "Keep only those of one."
        )
    beside = folder.sub(_HF) if folder.has(_HF) else folder  # early versions have no subfolder
    evidence = f"{folder.name} has the files of {sizes[0]} FSDP ranks"
    has_ranks = any(name.startswith("model_world_size_") for name in folder.names())
    if not has_ranks and beside is not folder and find_weights(Source(beside)):
        return Gathered(_NAME, WeightSource(beside, selection=selection), f"it has {beside.name}")
    files = rank_files(folder, f"model_world_size_{sizes[0]}_rank_{{}}.pt", sizes[0])
    states = ((blob.name, read_torch(blob, any_class=True)) for blob in map(folder.open, files))
    weights = WeightSet(join_ranks(states, folder.name))
    source = WeightSource(beside, selection=selection, gathered=weights)
    return Gathered(_NAME, source, evidence, settings=_lora_settings(folder))


def _lora_settings(folder: Folder) -> Document:
    """Return the alpha of an adapter that the ranks hold, which its tensors do not show."""
    file = next(filter(folder.has, _LORA_FILES), None)
    alpha = file and read_json(folder.open(file)).get(ALPHA)
    return {ALPHA: alpha} if alpha else {}


def _from_megatron(role: Folder, selection: Selection) -> Gathered | None:
    """Choose between the Megatron worker's own files and the HF ones that it may save too."""
    model = role.sub("model") if role.has(f"model/{_HF}") else role
    if not model.has(_HF):
        return None
    hf, saved = model.sub(_HF), model.sub(_MEGATRON)
    has_saved = model.has(_MEGATRON) and distcp.is_distributed(saved)
    # Beside an adapter, the HF weights are those of the model before training.
    is_adapter = has_saved and any(
        ".adapter." in name for name in distcp.DistributedCheckpoint(saved).names
    )
    if hf.has("adapter/"):
        chosen = found = hf.sub("adapter")
    elif find_weights(Source(hf)) and not is_adapter:
        chosen = found = hf
    elif has_saved:
        chosen, found = role, saved
    else:
        return None
    return Gathered(_NAME, WeightSource(chosen, selection=selection), f"it has {found.name}")


LAYOUT = Verl()
