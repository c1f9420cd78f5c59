"""The layouts of trainers, which are asked before the others. Their pieces make another's files."""

import fnmatch
import importlib
from collections.abc import Iterator
from typing import NamedTuple

from refold.basics.errors import RefoldError
from refold.containers.weight_set import WeightSource
from refold.layouts.common.trainer import Gathered, Trainer


class _Listing(NamedTuple):
    name: str
    module: str  # under refold.layouts.trainers
    signs: str  # globs; a folder with none of these is not worth importing the module for
    files: str = ""  # those that describe this layout, and so would be false beside another


_TRAINERS = (
    _Listing(
        "deepspeed",
        "deepspeed",
        "latest global_step*/ *_states.pt",
        "latest latest_universal zero_to_fp32.py zero_to_torch.py",
    ),
    _Listing(
        "verl",
        "verl",
        "global_step_*/ actor/ critic/ model/ huggingface/ *_world_size_*",
        "fsdp_config.json lora_train_meta.json",
    ),
    _Listing("hf", "hf_shards", "shard-*"),
    _Listing("hf", "accelerate_fsdp", "pytorch_model_fsdp_0/"),
)
TRAINER_NAMES = [listing.name for listing in _TRAINERS if listing.name != "hf"]
TRAINER_FILES = [name for listing in _TRAINERS for name in listing.files.split()]


def _load(listing: _Listing) -> Trainer:
    trainer: Trainer = importlib.import_module(f"refold.layouts.trainers.{listing.module}").LAYOUT
    return trainer


def all_trainers() -> Iterator[Trainer]:
    return (_load(listing) for listing in _TRAINERS if listing.name in TRAINER_NAMES)


def gather(source: WeightSource, layout: str | None) -> Gathered | None:
    """Return the model in a source, if a trainer saved it in pieces. `layout` is `--from`."""
    names, named = source.folder.names(), (layout or "").lower()
    for listing in _TRAINERS:
        likely = any(fnmatch.filter(names, sign) for sign in listing.signs.split())
        asked = likely and (named == listing.name or named not in TRAINER_NAMES)
        if asked and (gathered := _load(listing).gather(source, named == listing.name)):
            return gathered
    if named in TRAINER_NAMES:
        raise RefoldError(f"{source.name}: holds no checkpoint of {named}.")
    return None
