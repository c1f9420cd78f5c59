"""What a job has published, so that a later run makes only what is missing."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refold.basics.user_cache import cache_folder
from refold.storage.locate import Location
from refold.tensors.tally import Tally
from refold.write.journal import digest_of, save_whole, tally_from_rows, tally_rows

RECEIPTS = "receipts.json"


@dataclass(frozen=True)
class Receipt:
    """One output. It is written before the renames, and the files show how far those came."""

    job: str  # equal only for the same job on untouched sources
    files: dict[str, str]  # by final path or key: its signature
    tally: Tally
    verified: str | None
    figures: dict[str, Any]  # of calibration

    def arrived_files(self) -> list[Path]:
        """Return the files that lie at their final paths, as the job wrote them."""
        return [Path(path) for path, signed in self.files.items() if signature(path) == signed]

    def is_whole(self, signature_at: Callable[[str], str | None]) -> bool:
        return all(signature_at(place) == signed for place, signed in self.files.items())


def signature(path: str | Path) -> str | None:
    """Return what a rename keeps, and an edit or another file does not."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def parse_receipts(text: bytes) -> dict[str, Receipt]:
    """Return receipts by the work folder of their output. Damaged ones are as good as none."""
    try:
        return {
            work: Receipt(job, dict(files), tally_from_rows(tally), verified, dict(figures))
            for work, job, files, tally, verified, figures in json.loads(text)
        }
    except (TypeError, ValueError):
        return {}


def format_receipts(receipts: Mapping[str, Receipt]) -> list[list[Any]]:
    return [
        [work, each.job, each.files, tally_rows(each.tally), each.verified, each.figures]
        for work, each in receipts.items()
    ]


def load_receipts(work: Path) -> dict[str, Receipt]:
    try:
        return parse_receipts((work / RECEIPTS).read_bytes())
    except OSError:
        return {}


def save_receipts(receipts: Mapping[str, Receipt], claim: Path) -> None:
    """Save them in the work folder that holds `claim`, beside those that it has."""
    rows = format_receipts(load_receipts(claim.parent) | dict(receipts))
    save_whole(rows, claim / RECEIPTS, claim.parent / RECEIPTS)


def remember_receipt(receipt: Receipt, work: Location) -> None:
    """Keep it in the user's cache, since whatever lies beside the outputs would be uploaded.

    Without it the output is taken for someone else's, and never replaced unasked.
    """
    with suppress(OSError, RuntimeError):
        (path := _in_cache(work)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(json.dumps(format_receipts({"": receipt})).encode())


def recall_receipt(work: Location) -> Receipt | None:
    """Return the receipt that was last remembered for the output that has this work folder."""
    try:
        return parse_receipts(_in_cache(work).read_bytes()).get("")
    except (OSError, RuntimeError):  # the user may have no home
        return None


def _in_cache(work: Location) -> Path:
    return cache_folder() / "receipts" / digest_of(os.fspath(work))[:32]
