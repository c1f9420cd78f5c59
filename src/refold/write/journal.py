"""How far a job has safely come, so that the same command can carry on from there."""

from __future__ import annotations

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from refold.model.options import Options
from refold.storage.provenance import Provenance
from refold.tensors.tally import Tally
from refold.write.build import build_digest
from refold.write.crc import append_crc
from refold.write.disk import sync
from refold.write.plan import Outcome, Plan

_STATE, _CHECKSUMS = "journal.json", "checksums"
_CHECKSUM_BYTES = 8


def fingerprint(plan: Plan, options: Options, sources: Provenance) -> str:
    """Return a digest that is equal only for jobs that write the same bytes in the same tiles."""
    files = [(file.name, file.size, len(file.segments)) for file in plan.files]
    cut = (plan.tile_bytes, plan.files_at_once)
    return _digest((build_digest(), options, sorted(sources.items()), files, cut))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


@dataclass
class Done:
    """The first `tiles` tiles of a plan, and what writing them showed."""

    tiles: int = 0
    size: int = 0
    crcs: dict[str, int] = field(default_factory=dict)  # by "file segment", where they are wanted
    tally: Tally = field(default_factory=Counter)

    def add(self, outcome: Outcome) -> None:
        tile = outcome.tile
        if outcome.crc is not None:
            key = f"{tile.file} {tile.segment}"
            self.crcs[key] = append_crc(self.crcs.get(key, 0), outcome.crc, tile.size)
        self.tally.update(outcome.tally)
        self.size += tile.size
        self.tiles += 1

    def crc(self, file: int, segment: int) -> int:
        return self.crcs.get(f"{file} {segment}", 0)

    def copy(self) -> Done:
        return Done(self.tiles, self.size, dict(self.crcs), Counter(self.tally))


@dataclass(frozen=True)
class Journal:
    """It never claims a tile before that tile is synced."""

    folder: Path
    job: str  # the fingerprint

    def load(self) -> Done | None:
        """Return None if there is no undamaged journal of this job."""
        try:
            state, seal = json.loads((self.folder / _STATE).read_bytes())
        except (FileNotFoundError, TypeError, ValueError):
            return None
        if seal != self._seal(state):
            return None
        tally = Counter({(what, name): count for what, name, count in state["tally"]})
        return Done(state["tiles"], state["size"], state["crcs"], tally)

    def checksums(self) -> Sequence[int]:
        """Return one for each tile. A lost or damaged one only has its tile worked out again."""
        path = self.folder / _CHECKSUMS
        data = path.read_bytes() if path.exists() else b""
        return array("Q", data[: len(data) - len(data) % _CHECKSUM_BYTES])

    def save(self, done: Done, checksums: Sequence[int]) -> None:
        """`checksums` are those of the last tiles of `done`."""
        (self.folder / _CHECKSUMS).touch()
        with (self.folder / _CHECKSUMS).open("r+b") as file:
            file.seek(_CHECKSUM_BYTES * (done.tiles - len(checksums)))
            array("Q", checksums).tofile(file)
        state = vars(done) | {"tally": [[*key, int(count)] for key, count in done.tally.items()]}
        fresh = self.folder / f"{_STATE}.new"
        fresh.write_text(json.dumps([state, self._seal(state)]))
        sync(fresh)
        fresh.replace(self.folder / _STATE)

    def _seal(self, state: object) -> str:
        return _digest((self.job, state))
