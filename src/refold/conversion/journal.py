"""How far a job has safely come, so that the same command can carry on from there."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from refold.conversion.crc import append_crc
from refold.conversion.disk import sync
from refold.conversion.plan import Outcome, Plan
from refold.job import Options
from refold.lazy.tally import Tally
from refold.storage.provenance import Provenance


def fingerprint(plan: Plan, options: Options, sources: Provenance) -> str:
    """Equal only for jobs that write the same bytes in the same tiles."""
    files = [(file.name, file.size, len(file.segments)) for file in plan.files]
    cut = (plan.tile_bytes, plan.side_by_side)
    job = (version("refold"), options, sorted(sources.items()), files, cut)
    return hashlib.sha256(ascii(job).encode()).hexdigest()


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

    path: Path
    job: str  # the fingerprint

    def load(self) -> Done | None:
        """None if there is no journal of this job."""
        try:
            saved = json.loads(self.path.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        if saved.get("job") != self.job:
            return None
        tally = Counter({(what, name): count for what, name, count in saved["tally"]})
        return Done(saved["tiles"], saved["size"], saved["crcs"], tally)

    def save(self, done: Done) -> None:
        tally = [(*key, count) for key, count in done.tally.items()]
        fresh = self.path.with_suffix(".new")
        fresh.write_text(json.dumps(vars(done) | {"job": self.job, "tally": tally}))
        sync(fresh)
        fresh.replace(self.path)
