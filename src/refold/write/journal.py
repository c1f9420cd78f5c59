"""How far a job has safely come, so that the same command can carry on from there."""

from __future__ import annotations

import hashlib
import json
import zlib
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from refold.model.options import Options
from refold.storage.provenance import Provenance
from refold.storage.system import rename, sync
from refold.tensors.tally import Tally
from refold.write.build import build_digest
from refold.write.crc import append_crc
from refold.write.plan import Outcome, Plan

_STATE, _CHECKSUMS, _READS = "journal.json", "checksums", "reads"
_CHECKSUM_BYTES = 8


def fingerprint(plan: Plan, options: Options, sources: Provenance) -> str:
    """Return a digest that is equal only for jobs that write the same bytes in the same tiles."""
    files = [(file.name, file.size, len(file.segments)) for file in plan.files]
    cut = (plan.tile_bytes, plan.files_at_once)
    return digest_of(build_digest(), options, sorted(sources.versions.items()), files, cut)


def digest_of(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def tally_rows(tally: Tally) -> list[list[Any]]:
    return [[*key, int(count)] for key, count in tally.items()]


def tally_from_rows(rows: list[list[Any]]) -> Tally:
    return Counter({(what, name): count for what, name, count in rows})


def save_whole(document: object, scratch: Path, path: Path) -> None:
    """Write JSON by way of `scratch`, so that a crash leaves the old file or the new one."""
    scratch.write_bytes(json.dumps(document).encode())
    sync(scratch)
    rename(scratch, path)


@dataclass
class Done:
    """The first `tiles` tiles of a plan, and what writing them showed."""

    tiles: int = 0
    size: int = 0
    crcs: dict[str, int] = field(default_factory=dict)  # by "file segment", where they are wanted
    tally: Tally = field(default_factory=Counter)
    stamps: dict[str, str] = field(default_factory=dict)  # of the sources that they were made from
    reads_size: int = 0  # of the log of the reads that they rest on
    reads_crc: int = 0

    def add(self, outcome: Outcome) -> None:
        tile = outcome.tile
        if outcome.crc is not None:
            key = f"{tile.file} {tile.segment}"
            self.crcs[key] = append_crc(self.crcs.get(key, 0), outcome.crc, tile.size)
        self.tally.update(outcome.tally)
        self.size += tile.size
        self.tiles += 1

    def add_reads(self, records: bytes) -> None:
        self.reads_size += len(records)
        self.reads_crc = zlib.crc32(records, self.reads_crc)

    def crc(self, file: int, segment: int) -> int:
        return self.crcs.get(f"{file} {segment}", 0)

    def copy(self) -> Done:
        return replace(self, crcs=dict(self.crcs), tally=Counter(self.tally))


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
        if seal != digest_of(self.job, state):
            return None
        return Done(**state | {"tally": tally_from_rows(state["tally"])})

    def checksums(self) -> Sequence[int]:
        """Return one for each tile. A lost or damaged one only has its tile worked out again."""
        data = self._read(_CHECKSUMS)
        return array("Q", data[: len(data) - len(data) % _CHECKSUM_BYTES])

    def reads(self, done: Done) -> bytes | None:
        """Return the records of the reads that `done` rests on, or None if they are damaged."""
        records = self._read(_READS)[: done.reads_size]
        return records if zlib.crc32(records) == done.reads_crc else None

    def save(self, done: Done, checksums: Sequence[int], reads: bytes) -> None:
        """Record `done`, whose last checksums and reads these are."""
        self._write_up_to(_CHECKSUMS, _CHECKSUM_BYTES * done.tiles, array("Q", checksums).tobytes())
        self._write_up_to(_READS, done.reads_size, reads)
        state = vars(done) | {"tally": tally_rows(done.tally)}
        sealed = [state, digest_of(self.job, state)]
        save_whole(sealed, self.folder / f"{_STATE}.new", self.folder / _STATE)

    def _read(self, name: str) -> bytes:
        path = self.folder / name
        return path.read_bytes() if path.exists() else b""

    def _write_up_to(self, name: str, end: int, data: bytes) -> None:
        (self.folder / name).touch()
        with (self.folder / name).open("r+b") as file:
            file.seek(end - len(data))
            file.write(data)
