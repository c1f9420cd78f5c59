"""How far a calibration has safely come, so that the same command can carry on from there."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from refold.storage import system

_STATE = "state.json"


@dataclass
class State:
    job: str  # what another run must share to carry on
    run: str = field(default_factory=lambda: os.urandom(8).hex())  # new with every fresh start
    snapshot: int = -1  # the layer whose outputs the worker has saved
    finished: list[list[str]] = field(default_factory=list)  # the claims of each output
    reached: list[list[str]] = field(default_factory=list)
    result: dict[str, Any] | None = None  # the worker's, once it is done

    def save(self, folder: Path) -> None:
        """Sync the folder's other files first, so that the state never claims what was lost."""
        fresh = folder / f"{_STATE}.new"
        fresh.write_text(json.dumps(asdict(self)), encoding="utf-8")
        for path in filter(Path.is_file, folder.iterdir()):
            if path.name.startswith("layer-") and not path.name.startswith(
                f"layer-{self.snapshot}-"
            ):
                continue
            system.sync(path)
        fresh.replace(folder / _STATE)
        for path in folder.glob("layer-*"):
            if not path.name.startswith(f"layer-{self.snapshot}-"):
                path.unlink()


def open_state(folder: Path, job: str, sizes: Mapping[Path, int]) -> State:
    """Return the state of an earlier run of this job, or else start afresh with blank files."""
    with suppress(FileNotFoundError, TypeError, ValueError):
        state = State(**json.loads((folder / _STATE).read_bytes()))
        if state.job == job and all(path.stat().st_size == size for path, size in sizes.items()):
            return state
    (folder / _STATE).unlink(missing_ok=True)
    for stale in folder.iterdir():
        shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
    for path, size in sizes.items():
        with path.open("wb") as file:
            file.truncate(size)
    return State(job)
