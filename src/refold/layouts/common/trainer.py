"""What the layout of a trainer provides: it gathers pieces, and another layout reads the whole."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from refold.basics import limits
from refold.basics.errors import RefoldError, listed
from refold.containers.shards import STANDARD_NAMES
from refold.containers.weight_set import WeightSource
from refold.storage.folder import Folder

# A folder that has one of these beside a trainer's pieces is read as that.
WHOLE_MODELS = (*STANDARD_NAMES, "adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Gathered:
    trainer: str
    source: WeightSource  # as if the trainer had saved a whole model
    evidence: str
    settings: Mapping[str, Any] = field(default_factory=dict)  # what it states in place of `--set`


class Trainer(ABC):
    name: str
    summary: str

    @abstractmethod
    def gather(self, source: WeightSource, named: bool) -> Gathered | None:
        """Return the model in a source, from headers alone; None if the source is not of this kind.

        With `named`, the user chose this layout, so it wins over a whole model in the same folder.
        """


def rank_files(folder: Folder, template: str, count: int) -> list[str]:
    """Return the file of each rank, whose number fills `template`. A missing one is an error."""
    if not 0 < count <= limits.RANKS:
        raise RefoldError(f"{folder.name}: {count:,} ranks is over the limit of {limits.RANKS:,}.")
    files = [template.format(rank) for rank in range(count)]
    if missing := [rank for rank, file in enumerate(files) if not folder.has(file)]:
        raise missing_ranks(folder, missing, count, files[missing[0]])
    return files


def missing_ranks(folder: Folder, ranks: Collection[int], count: int, file: str) -> RefoldError:
    which = f"rank {listed(ranks)} of {count} is"
    if len(ranks) > 1:
        which = f"ranks {listed(ranks)} of {count} are"
    return RefoldError(
        f"{folder.name}: {which} missing ({file}). "
        "Each node may have saved to its own disk: gather all the files in one folder."
    )


def pointed_step(root: Folder, pointer: str, template: str = "{}") -> Folder:
    """Return the subfolder that a small file names, as `latest` does."""
    name = template.format(root.open(pointer).head(256).decode(errors="replace").strip())
    if not name or not root.has(f"{root.confined(name)}/"):
        raise RefoldError(
            f"{root.name}: {pointer} points to {name!r}, which is missing. "
            "Name the folder of the step that you want."
        )
    return root.sub(name)
