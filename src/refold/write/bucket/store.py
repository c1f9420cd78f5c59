"""The objects of a bucket, as the rules of `--force` see them."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from refold.storage.blob import Blob
from refold.storage.locate import Location, locate
from refold.storage.s3 import Listed
from refold.write.bucket.ledger import Ledger
from refold.write.plan import Plan
from refold.write.replacing import LITTER, Store


def mark_of(name: str) -> str:
    """Return what an object's label says of its name in a folder. Uploading again erases it."""
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


class BucketStore(Store[PurePosixPath]):
    """A path is a key. The objects of a result that only partly arrived count as absent."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.bucket = ledger, ledger.bucket
        self.hidden: set[str] = set()

    def location(self, path: PurePosixPath) -> str:
        return self.bucket.url(str(path))

    def is_file(self, path: PurePosixPath) -> bool:
        return str(path) not in self.hidden and self.bucket.label(str(path)) is not None

    def is_folder(self, path: PurePosixPath) -> bool:
        return any(self._objects(f"{path}/"))

    def siblings(self, path: PurePosixPath) -> list[str]:
        prefix = str(path).removesuffix(path.suffix)
        return [key.rpartition("/")[2] for key, _ in self._objects(prefix, deep=False)]

    def leaves(self, folder: PurePosixPath) -> Iterator[str]:
        names = (key.removeprefix(f"{folder}/") for key, _ in self._objects(f"{folder}/"))
        return (name for name in names if not set(LITTER) & set(name.split("/")))

    def is_marked(self, folder: PurePosixPath, name: str) -> bool:
        return (self.bucket.label(f"{folder}/{name}") or "").endswith(f" {mark_of(name)}")

    def open(self, path: PurePosixPath) -> Blob:
        return locate(self.location(path)).named_file("DST")

    def sources_in(
        self, paths: Sequence[PurePosixPath], sources: Sequence[Location]
    ) -> dict[PurePosixPath, Location]:
        in_bucket = re.compile(rf"s3a?://{re.escape(self.bucket.name)}/+([^?]+)")
        found = filter(None, (in_bucket.match(os.fspath(each)) for each in reversed(sources)))
        holders = {
            place: source[0]
            for source in found
            for place in (PurePosixPath(source[1]), *PurePosixPath(source[1]).parents)
        }
        return {path: holders[path] for path in paths if path in holders}

    def require_removable(self, paths: list[PurePosixPath], plan: Plan) -> None:
        """Refuse nothing, since only trying shows what a bucket's policy allows."""

    def left_to_remove(self) -> list[PurePosixPath]:
        approved = self.ledger.state.approved
        now = self.objects_at(map(PurePosixPath, approved))
        return [PurePosixPath(key) for key in now if now[key].etag == approved.get(key)]

    def objects_at(self, paths: Iterable[PurePosixPath]) -> dict[str, Listed]:
        """Return the objects that have these keys, or lie in folders that have."""
        return {
            key: listed
            for path in paths
            for key, listed in self._objects(str(path))
            if key == str(path) or key.startswith(f"{path}/")
        }

    def _objects(self, prefix: str, deep: bool = True) -> Iterator[tuple[str, Listed]]:
        """Yield the objects, without the empty ones by which a console shows a folder."""
        for key, listed in self.bucket.list(prefix, deep=deep):
            if key not in self.hidden and (listed.size or not key.endswith("/")):
                yield key, listed
