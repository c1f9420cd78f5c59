"""Files and folders behind an fsspec URL, read by ranges and never copied to disk.

A URL or a library's message may hold a secret, so errors give only a cleaned URL and a status.
"""

import secrets
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray

from refold.errors import RefoldError, TransientError
from refold.storage import provenance
from refold.storage.blob import Blob, File
from refold.storage.block_cache import BLOCK, read_blocks
from refold.storage.folder import Folder, Source

_Result = TypeVar("_Result")

ATTEMPTS = 8
FIRST_WAIT = 0.1  # seconds; it doubles with each attempt
_MOST_AT_ONCE = 16 * 2**20
_GAP_WORTH_FETCHING = 2**18
_VERSION_FIELDS = ("ETag", "blob_id", "generation", "Last-Modified", "LastModified", "mtime")
_REFUSALS = {
    401: "access was refused. If it is a gated or private model, log in (`hf auth login`)",
    403: "access was refused. Check your credentials, or accept a gated model's terms",
    404: "not found. Check the name; a private one also needs your credentials",
}


class UnavailableError(RefoldError):
    """The server answered that a file is missing or forbidden."""


def public_name(url: str) -> str:
    """Without the password and the query, where signed URLs keep their secrets."""
    scheme, _, rest = url.partition("://")
    host, slash, path = rest.partition("?")[0].partition("#")[0].partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}".rstrip("/")


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, or the nearest to it."""
    if error is None:
        return None
    for holder in (error, getattr(error, "response", None)):
        for field in ("status", "status_code"):
            if isinstance(status := getattr(holder, field, None), int):
                return status
    if type(error).__name__ in ("NoCredentialsError", "PermissionError"):
        return 403
    # fsspec also says "not found" when a connection failed, with the true error as the cause.
    failed = isinstance(error.__cause__, OSError) or "aiohttp" in type(error.__cause__).__module__
    missing = isinstance(error, FileNotFoundError) and not failed
    return _status(error.__cause__) or (404 if missing else None)


def with_retries(name: str, call: Callable[[], _Result]) -> _Result:
    attempt = 0
    while True:
        try:
            return call()
        except RefoldError:
            raise
        except Exception as error:
            status, attempt = _status(error), attempt + 1
            if status and 400 <= status < 500 and status not in (408, 429):
                cause = _REFUSALS.get(status, f"the server refused with status {status}")
                raise UnavailableError(f"{name}: {cause}.") from None
            if attempt == ATTEMPTS:
                cause = f"status {status}" if status else type(error.__cause__ or error).__name__
                raise TransientError(f"{name}: no answer in {ATTEMPTS} tries ({cause}).") from None
            time.sleep(FIRST_WAIT * 2 ** (attempt - 1))


class RemoteFile(File):
    def __init__(self, filesystem: Any, path: str, name: str, info: dict[str, Any]) -> None:
        if not isinstance(info.get("size"), int):
            raise RefoldError(f"{name}: the server does not give its size. Download it first.")
        self.filesystem, self.path, self.name, self.size = filesystem, path, name, info["size"]
        # With no way to tell that the file is unchanged, a job never resumes.
        stamp = next((info[field] for field in _VERSION_FIELDS if info.get(field)), None)
        provenance.record(name, f"{self.size} {stamp or secrets.token_hex(8)}")
        self._identity = secrets.token_hex(8)

    def read_into(self, offset: int, out: memoryview) -> None:
        for done in range(0, len(out), _MOST_AT_ONCE):
            piece, start = out[done : done + _MOST_AT_ONCE], offset + done
            numbers = range(start // BLOCK, -(-(start + len(piece)) // BLOCK))
            data = b"".join(read_blocks(self._identity, self.size, numbers, self._fetch))
            piece[:] = memoryview(data)[start % BLOCK :][: len(piece)]

    def gather(self, offsets: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        """Rows that lie close together come in one request."""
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

    def _request(self, start: int, stop: int) -> bytes:
        # A filesystem without native ranges opens the file, and would then read far ahead.
        options = {} if self.filesystem.async_impl else {"cache_type": "none"}
        return bytes(self.filesystem.cat_file(self.path, start=start, end=stop, **options))


class RemoteFolder(Folder):
    """On a filesystem that can list."""

    def __init__(self, filesystem: Any, root: str, name: str) -> None:
        super().__init__(name)
        self.filesystem, self.root = filesystem, root.rstrip("/")
        self._infos: dict[str, dict[str, Any]] = {}

    def _list(self, path: str) -> list[str]:
        if path and not self.has(f"{path}/"):
            return []
        where = f"{self.root}/{path}".rstrip("/")
        names = []
        for info in with_retries(self.name, lambda: self.filesystem.ls(where, detail=True)):
            if not info["name"].rstrip("/").endswith(where.lstrip("/")):  # S3 lists the folder too
                name = info["name"].rstrip("/").rpartition("/")[2]
                self._infos[f"{path}/{name}".lstrip("/")] = info
                names.append(name + "/" * (info["type"] == "directory"))
        return names

    def _open(self, path: str) -> Blob:
        name = f"{self.name}/{path}"
        return Blob.of(RemoteFile(self.filesystem, f"{self.root}/{path}", name, self._infos[path]))


def locate_url(url: str) -> Source:
    import fsspec

    name = public_name(url)
    try:
        if urlsplit(url).scheme in ("http", "https"):
            from refold.storage.http import locate_http

            return locate_http(url)
        filesystem, path = with_retries(name, lambda: _filesystem(fsspec, url, name))
    except ValueError:
        raise RefoldError(f"{name}: not a valid URL.") from None
    if with_retries(name, lambda: filesystem.info(path))["type"] == "directory":
        return Source(RemoteFolder(filesystem, path, name))
    parent, _, file = path.rpartition("/")
    return Source(RemoteFolder(filesystem, parent, name.rpartition("/")[0]), file)


def _filesystem(fsspec: Any, url: str, name: str) -> Any:
    try:
        # A fresh instance, since a shared one remembers listings that may have changed.
        return fsspec.core.url_to_fs(url, skip_instance_cache=True)
    except (ImportError, ValueError):
        remedy = (
            "Install refold[s3]." if url.startswith("s3") else "Install fsspec's driver for it."
        )
        raise RefoldError(f"{name}: this kind of URL cannot be opened here. {remedy}") from None
