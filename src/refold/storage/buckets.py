"""S3, and every other kind of URL for which fsspec has a filesystem that can list."""

from contextlib import closing
from typing import Any

import fsspec
from fsspec.asyn import sync

from refold.basics.errors import RefoldError
from refold.storage.blob import Blob
from refold.storage.connections import shared_client
from refold.storage.folder import Folder, Source
from refold.storage.remote import UNVERSIONED, RemoteFile, public_name
from refold.storage.retrying import FIRST_CONTACT_ATTEMPTS, with_retries

_VERSION_FIELDS = (
    *("ETag", "etag", "VersionId", "generation", "blob_id", "xet_hash"),
    *("LastModified", "last_modified", "mtime", "modify", "created"),
)


class _BucketFile(RemoteFile):
    def __init__(self, filesystem: Any, path: str, name: str) -> None:
        self.filesystem, self.path = filesystem, path
        super().__init__(name, *with_retries(name, self._size_and_version))

    def _size_and_version(self) -> tuple[object, str | None]:
        self.filesystem.invalidate_cache(self.path)
        info = self.filesystem.info(self.path)
        stamps = [str(info[field]) for field in _VERSION_FIELDS if info.get(field)]
        return info.get("size"), " ".join(stamps) or None

    def _request(self, start: int, stop: int) -> bytes:
        # A filesystem without native ranges opens the file, and would then read far ahead.
        options = {} if self.filesystem.async_impl else {"cache_type": "none"}
        try:
            return bytes(self.filesystem.cat_file(self.path, start=start, end=stop, **options))
        finally:
            # fsspec has no conditional read, so the version is asked for after each one.
            if self._size_and_version() != (self.size, self.version):
                raise self._change_error()


class _S3File(_BucketFile):
    """S3 gives the ETag with each range, which spares a second request."""

    def _size_and_version(self) -> tuple[object, str | None]:
        self.filesystem.invalidate_cache(self.path)
        info = self.filesystem.info(self.path)
        return info.get("size"), info.get("ETag")

    def _request(self, start: int, stop: int) -> bytes:
        bucket, key, _ = self.filesystem.split_path(self.path)

        async def get() -> bytes:
            wanted = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}"}
            answer = await self.filesystem._call_s3("get_object", **wanted)
            with closing(answer["Body"]) as body:
                if answer.get("ETag") != self.version:
                    raise self._change_error()
                return bytes(await body.read())

        try:
            return bytes(sync(self.filesystem.loop, get))
        except OSError:  # as for a range beyond the end of a shorter object
            if self._size_and_version() != (self.size, self.version):
                raise self._change_error() from None
            raise


class _BucketFolder(Folder):
    def __init__(self, filesystem: Any, root: str, name: str) -> None:
        super().__init__(name)
        self.filesystem, self.root = filesystem, root.rstrip("/")

    def _list(self, path: str) -> list[str]:
        if path and not self.has(f"{path}/"):
            return []
        where = f"{self.root}/{path}".rstrip("/")
        return [
            info["name"].rstrip("/").rpartition("/")[2] + "/" * (info["type"] == "directory")
            for info in with_retries(self.name, lambda: self.filesystem.ls(where, detail=True))
            if info["name"].strip("/") != where.strip("/")  # S3 may list the folder itself
        ]

    def _open(self, path: str) -> Blob:
        kind = _S3File if self.name.startswith("s3://") and "?" not in path else _BucketFile
        file = kind(self.filesystem, f"{self.root}/{path}", f"{self.name}/{path}")
        if file.version is None:
            self.findings.warn(UNVERSIONED.format(self.name))
        return Blob.of(file)

    def _above(self) -> Folder | None:
        root = self.root.rpartition("/")[0]
        return _BucketFolder(self.filesystem, root, self.name.rpartition("/")[0]) if root else None


def locate_in_bucket(url: str) -> Source:
    name = public_name(url)
    filesystem, path = open_filesystem(url)
    info = with_retries(name, lambda: filesystem.info(path), FIRST_CONTACT_ATTEMPTS)
    if info["type"] == "directory":
        return Source(_BucketFolder(filesystem, path, name))
    parent, _, file = path.rpartition("/")
    return Source(_BucketFolder(filesystem, parent, name.rpartition("/")[0]), file)


def bucket_folder(url: str) -> Folder:
    """Return the folder at a URL, without asking whether it exists."""
    return _BucketFolder(*open_filesystem(url), public_name(url))


def open_filesystem(url: str) -> tuple[Any, str]:
    """Return fsspec's filesystem for a URL, and the path in it."""
    name = public_name(url)
    filesystem, path = with_retries(name, lambda: _filesystem(url, name), FIRST_CONTACT_ATTEMPTS)
    return filesystem, path


def _filesystem(url: str, name: str) -> Any:
    try:
        # Not one of fsspec's own instances, which remember listings that may have changed.
        if not url.startswith("s3://") or "?" in url:
            return fsspec.core.url_to_fs(url, skip_instance_cache=True)
        options = {"skip_instance_cache": True, "use_listings_cache": False}
        client = shared_client("s3", lambda: fsspec.filesystem("s3", **options))
        return client, url.removeprefix("s3://").rstrip("/")
    except (ImportError, ValueError):
        remedy = (
            "Install refold[s3]." if url.startswith("s3") else "Install fsspec's driver for it."
        )
        raise RefoldError(f"{name}: this kind of URL cannot be opened here. {remedy}") from None
