"""Where each trainer puts the weights, the arguments and the tokenizer."""

import re
from dataclasses import dataclass
from typing import Any

from refold.basics.errors import RefoldError
from refold.containers import distcp
from refold.containers.distcp import DistributedCheckpoint
from refold.containers.documents import Document, read_json, read_yaml
from refold.containers.tar import unpacked_folder
from refold.containers.torch_reader import read_torch
from refold.layouts.common import hf_folder
from refold.layouts.common.rank_files import MEGATRON_FILE, NEMO_FILE, rank_files
from refold.layouts.megatron import arguments
from refold.layouts.megatron.arguments import Arguments
from refold.spellings.megatron import names
from refold.storage.blob import Blob
from refold.storage.folder import Folder, Source
from refold.tokenizers.side_files import side_files

TRACKER = "latest_checkpointed_iteration.txt"
BACKEND, COMMON = "metadata.json", "common.pt"
NEMO_1_CONFIG, NEMO_2_CONFIG = "model_config.yaml", "context/model.yaml"
BRIDGE_CONFIG = "run_config.yaml"

_MODEL_SECTIONS = {NEMO_1_CONFIG: None, NEMO_2_CONFIG: "config", BRIDGE_CONFIG: "model"}
# NeMo 2's, NeMo 1's, and verl's two.
_WEIGHT_FOLDERS = ("weights", "model_weights", "dist_ckpt", "model/dist_ckpt")
_HF_FOLDERS = ("huggingface", "model/huggingface")  # verl keeps the config and tokenizer there
_TOKENIZER_FOLDERS = ("tokenizer", "context/nemo_tokenizer", *_HF_FOLDERS)
_OWN_FILES = (TRACKER, BACKEND, COMMON, distcp.METADATA, NEMO_1_CONFIG, BRIDGE_CONFIG)
_NOT_CARRIED = (
    *_OWN_FILES,
    "adapter_metadata.json",
    "progress.txt",
    *("transformer_config.json", "ckpt_contents.json", "huggingface/*", "model/*"),
)
_ARTIFACT = re.compile(r"^[0-9a-f]{32}_(?=\w)")  # NeMo 1 puts this before a tokenizer's file name


@dataclass(frozen=True)
class Found:
    """One saved step. It has either a distributed checkpoint or files for each rank."""

    root: Folder  # what the user named, or the inside of that archive
    step: Folder
    distributed: DistributedCheckpoint | None
    rank_files: dict[tuple[int, ...], str]  # by the numbers in a folder's name

    @property
    def evidence(self) -> str:
        if self.distributed:
            return f"{self.distributed.folder.name} is a distributed checkpoint of Megatron's"
        return f"it has {next(iter(self.rank_files.values()))}"

    def yaml(self) -> tuple[str, Document] | None:
        """NeMo's or Megatron-Bridge's config, with its name."""
        name = next(filter(self.step.has, _MODEL_SECTIONS), None)
        return (name, read_yaml(self.step.open(name))) if name else None

    def arguments(self, state: Any = None) -> Arguments:
        """`state` is the first rank's, where ranks have files of their own."""
        if config := self.yaml():
            name, document = config
            section = _MODEL_SECTIONS[name]
            where = f"{self.step.name}/{name}"
            return arguments.from_yaml(document.get(section) if section else document, where)
        if self.distributed:
            state = _common_state(self.distributed)
        return arguments.from_state(state, self.step.name)

    def hf_folder(self) -> Folder | None:
        """Return the folder in which the trainer kept the model's HF config, if it did."""
        held = (name for name in _HF_FOLDERS if self.step.has(f"{name}/{hf_folder.CONFIG}"))
        return next(map(self.step.sub, held), None)

    def side_files(self) -> dict[str, Blob]:
        folders = [*map(self.step.sub, _TOKENIZER_FOLDERS), self.step, self.root]
        return {
            _ARTIFACT.sub("", name): blob
            for folder in folders
            for name, blob in side_files(Source(folder), own=_NOT_CARRIED).items()
        }


def find(source: Source) -> Found | None:
    """Call it through `source.once`."""
    root, file = source.once(unpacked_folder), source.file
    if root is source.folder and file and not file.endswith((distcp.DATA_SUFFIX, *_OWN_FILES)):
        return None
    step = _latest_step(root)
    inner = (step.sub(name) for name in _WEIGHT_FOLDERS if step.has(f"{name}/"))
    for folder in (step, *inner):
        if distcp.is_distributed(folder):
            holder = source if folder is source.folder else Source(folder)
            saved = holder.once(distcp.open_distributed)
            ours = any(map(names.is_megatron_name, saved.names))
            return Found(root, step, saved, {}) if ours else None
        _refuse_zarr(folder)
    ranks = rank_files(step, (MEGATRON_FILE, NEMO_FILE))
    return Found(root, step, None, ranks) if ranks else None


def _latest_step(root: Folder) -> Folder:
    steps = [name for name in root.names() if re.fullmatch(r"(iter_\d+|release)/", name)]
    if not steps or not root.has(TRACKER):
        alone = len(steps) == 1 and not root.has(hf_folder.CONFIG)
        return root.sub(steps[0]) if alone else root
    latest = root.open(TRACKER).head(32).decode(errors="replace").strip()
    name = f"iter_{int(latest):07d}/" if latest.isdecimal() else f"{latest}/"
    if name not in steps:
        raise RefoldError(
            f"{root.name}: {TRACKER} points to {name!r}, which is missing. "
            f"Name the folder of the iteration that you want, such as {steps[-1]}"
        )
    return root.sub(name)


def _refuse_zarr(folder: Folder) -> None:
    is_candidate = folder.has(BACKEND) and folder.has(COMMON)
    if is_candidate and read_json(folder.open(BACKEND)).get("sharded_backend") == "zarr":
        raise RefoldError(
            f"{folder.name}: is in Megatron's old zarr format, which refold does not read. "
            "Load it with the trainer and save it as torch_dist."
        )


def _common_state(saved: DistributedCheckpoint) -> Any:
    if saved.folder.has(COMMON):
        return read_torch(saved.folder.open(COMMON), any_class=True)
    held = saved.item("common_state/shard_0_1")  # where newer releases keep it
    return held[0] if isinstance(held, list) and held else {"args": saved.item("args")}
