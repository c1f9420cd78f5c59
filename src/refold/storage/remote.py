"""Files on another machine, read by ranges and never copied to disk."""

import re
import secrets
from abc import abstractmethod
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from refold.basics.errors import RefoldError
from refold.storage import provenance
from refold.storage.blob import File
from refold.storage.block_cache import BLOCK, read_blocks
from refold.storage.retrying import with_retries

UNVERSIONED = "The server gives no ETag or date for {}, so a change during the job would not show."
_MOST_AT_ONCE = 16 * 2**20
_GAP_WORTH_FETCHING = 2**18
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)")


def public_name(url: str) -> str:
    """Return the URL without its password and its query, where signed URLs keep their secrets."""
    scheme, _, rest = url.partition("://")
    host, slash, path = rest.partition("?")[0].partition("#")[0].partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}".rstrip("/")


class RemoteFile(File):
    """`version` is what changes when the file does. Without one, a job never resumes."""

    def __init__(self, name: str, size: object, version: str | None) -> None:
        if not isinstance(size, int):
            raise RefoldError(f"{name}: the server does not give its size. Download it first.")
        self.name, self.size, self.version = name, size, version
        provenance.current().versions[name] = f"{size} {version or secrets.token_hex(8)}"
        self._identity = secrets.token_hex(8)

    @abstractmethod
    def _request(self, start: int, stop: int) -> bytes:
        """Return these bytes of the version that was opened, or raise."""

    def read_into(self, offset: int, out: memoryview) -> None:
        for done in range(0, len(out), _MOST_AT_ONCE):
            piece, start = out[done : done + _MOST_AT_ONCE], offset + done
            numbers = range(start // BLOCK, -(-(start + len(piece)) // BLOCK))
            skipped = start % BLOCK
            for block in read_blocks(self._identity, self.size, numbers, self._fetch):
                wanted = memoryview(block)[skipped : skipped + len(piece)]
                piece[: len(wanted)] = wanted
                piece, skipped = piece[len(wanted) :], 0

    def gather(self, offsets: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        """Fill each row of `out`. Rows that lie close together come in one request."""
        order, width = np.argsort(offsets), out.shape[1]
        starts = offsets[order]
        apart = (np.diff(starts) - width > _GAP_WORTH_FETCHING) | (
            np.diff(starts // _MOST_AT_ONCE) > 0
        )
        for rows in np.split(order, np.flatnonzero(apart) + 1):
            first = int(offsets[rows[0]])
            span = np.empty(int(offsets[rows[-1]]) - first + width, np.uint8)
            self.read_into(first, span.data)
            out[rows] = np.lib.stride_tricks.sliding_window_view(span, width)[offsets[rows] - first]

    def _fetch(self, start: int, stop: int) -> bytes:
        def attempt() -> bytes:
            data = self._request(start, stop)
            if len(data) != stop - start:
                raise ConnectionError("a short answer")
            return data

        return with_retries(self.name, attempt)

    def _require_range(self, status: int, headers: Mapping[str, str], wanted: range) -> None:
        """Refuse an HTTP answer for other bytes. Its body, still unread, may be the whole file."""
        if status == 416:
            raise self._change_error()
        if status >= 300 or (status == 200 and len(wanted) == self.size):
            return
        if status != 206:
            raise RefoldError(
                f"{self.name}: the server ignores range requests, so it cannot be read in place. "
                "Download it first."
            )
        sent = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "").strip())
        if sent and sent[3] not in ("*", str(self.size)):
            raise self._change_error()
        if not sent or (int(sent[1]), int(sent[2])) != (wanted[0], wanted[-1]):
            answer = f"sent bytes {sent[1]} to {sent[2]}" if sent else "did not say which it sent"
            raise RefoldError(
                f"{self.name}: the server was asked for bytes {wanted[0]} to {wanted[-1]} and "
                f"{answer}, so it cannot be read in place. Download it first."
            )
