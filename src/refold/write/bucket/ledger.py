"""The record of a job's uploads. It lies in the bucket, so that any machine can carry on."""

from __future__ import annotations

import json
import secrets
import shlex
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from refold.basics.errors import RefoldError
from refold.basics.threads import ordered_map
from refold.storage.s3 import Bucket, MissingError
from refold.write.journal import digest_of
from refold.write.receipts import RECEIPTS, Receipt, format_receipts, parse_receipts

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

GIVE_UP = "give-up.sh"
_STATE, _OWNER = "journal.json", "owner"
_REQUESTS_AT_ONCE = 8


@dataclass
class State:
    job: str = ""  # the fingerprint
    token: str = field(default_factory=lambda: secrets.token_hex(8))  # labels its objects
    # The id of each upload by its key. None stands from just before the upload is started.
    uploads: dict[str, str | None] = field(default_factory=dict)
    parts_done: int = 0  # in the order in which all files' parts are sent
    tally: list[list[Any]] = field(default_factory=list)  # of those parts
    stamps: dict[str, str] = field(default_factory=dict)  # of the local sources
    reads: list[int] = field(default_factory=list)  # the CRC of each saved piece of their log
    arriving: list[str] = field(default_factory=list)  # the result's keys, once publishing began
    approved: dict[str, str] = field(default_factory=dict)  # the ETags of what that may delete


def in_parallel(request: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    return list(ordered_map(request, items, _REQUESTS_AT_ONCE))


class Ledger:
    """A bucket has no locks, so a later job takes the work over, and the earlier one then stops."""

    def __init__(self, bucket: Bucket, work: str) -> None:
        self.bucket, self.work, self.state = bucket, work, State()
        self.owner: bytes | None = None  # while this run has work there

    def load(self) -> None:
        """Read what an earlier run left. A damaged record is as good as none."""
        self.state = State()
        with suppress(TypeError, ValueError):
            fields, seal = json.loads(self._read(_STATE))
            if seal == digest_of(fields):
                self.state = State(**fields)

    def take_over(self) -> None:
        self._write(_OWNER, owner := secrets.token_hex(8).encode())
        self.owner = owner
        self.load()

    def is_ours(self) -> bool:
        return self._read(_OWNER) == self.owner

    def require_ours(self) -> None:
        if not self.is_ours():
            raise RefoldError(
                f"{self.bucket.url(self.work)}: was removed, or another job has taken it over."
            )

    def save(self, reads: bytes = b"") -> None:
        """Record the state, and these further reads of local sources."""
        self.require_ours()
        if reads:
            self._write(f"reads-{len(self.state.reads)}", reads)
            self.state.reads.append(zlib.crc32(reads))
        fields = vars(self.state)
        self._write(_STATE, json.dumps([fields, digest_of(fields)]).encode())

    def logged_reads(self) -> bytes | None:
        """Return the records of all the reads so far, or None if they are damaged."""
        pieces = in_parallel(lambda n: self._read(f"reads-{n}"), range(len(self.state.reads)))
        return b"".join(pieces) if [*map(zlib.crc32, pieces)] == self.state.reads else None

    def start_uploads(self, labels: Mapping[str, str]) -> None:
        """See that each of these keys has an upload, which gives its object this label."""
        uploads = self.state.uploads
        if not (keys := [key for key in labels if not uploads.get(key)]):
            return
        self._abort([key for key in keys if key in uploads])
        uploads |= dict.fromkeys(keys)
        self.save()
        started = in_parallel(lambda key: self.bucket.start_upload(key, labels[key]), keys)
        uploads |= dict(zip(keys, started, strict=True))
        self._write(GIVE_UP, self._commands_to_give_up().encode())
        self.save()

    def has_object(self, key: str) -> bool:
        """Return whether the object at this key is one that this record's uploads made."""
        return (self.bucket.label(key) or "").partition(" ")[0] == self.state.token

    def partial_arrivals(self) -> list[str]:
        """Return the objects of a result that only some of its files have reached."""
        keys = self.state.arriving
        there = in_parallel(self.has_object, keys)
        return [] if all(there) else [key for key, yes in zip(keys, there, strict=True) if yes]

    def start_afresh(self, job: str) -> None:
        self._discard(keep=(_STATE, _OWNER, RECEIPTS))
        self.state = State(job, approved=self.state.approved)

    def remove(self) -> None:
        """Remove the work, unless it is another job's now. The receipts go last."""
        if self.is_ours():
            self._discard(keep=(RECEIPTS,))
            self.bucket.delete([f"{self.work}/{RECEIPTS}"])
        self.owner = None

    def load_receipts(self) -> dict[str, Receipt]:
        return parse_receipts(self._read(RECEIPTS))

    def save_receipts(self, receipts: Mapping[str, Receipt]) -> None:
        self.require_ours()
        rows = format_receipts(self.load_receipts() | dict(receipts))
        self._write(RECEIPTS, json.dumps(rows).encode())

    def _discard(self, keep: Iterable[str]) -> None:
        self._abort(list(self.state.uploads))
        self.bucket.delete(self.partial_arrivals())
        kept = {f"{self.work}/{name}" for name in keep}
        self.bucket.delete([key for key, _ in self.bucket.list(f"{self.work}/") if key not in kept])

    def _abort(self, keys: list[str]) -> None:
        def abort(key: str) -> None:
            known = self.state.uploads[key]
            for upload in [known] if known else self.bucket.uploads(key):
                with suppress(MissingError):
                    self.bucket.abort_upload(key, upload)

        in_parallel(abort, keys)

    def _commands_to_give_up(self) -> str:
        abort = ("aws", "s3api", "abort-multipart-upload", f"--bucket={self.bucket.name}")
        commands = [
            *(
                (*abort, f"--key={key}", f"--upload-id={x}")
                for key, x in self.state.uploads.items()
            ),
            ("aws", "s3", "rm", "--recursive", self.bucket.url(f"{self.work}/")),
        ]
        heading = "# These remove what an unfinished `refold convert` has uploaded."
        return "\n".join([heading, *map(shlex.join, commands), ""])

    def _read(self, name: str) -> bytes:
        return self.bucket.read(f"{self.work}/{name}") or b""

    def _write(self, name: str, data: bytes) -> None:
        self.bucket.write(f"{self.work}/{name}", data)
