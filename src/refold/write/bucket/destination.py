"""An `s3://` URL as a conversion's destination."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath

from refold.basics.errors import RefoldError, TransientError
from refold.basics.sizes import format_size
from refold.storage.blob import Blob
from refold.storage.remote import public_name
from refold.storage.s3 import Bucket, MissingError
from refold.write.bucket.ledger import GIVE_UP, Ledger
from refold.write.bucket.store import BucketStore
from refold.write.bucket.upload import Upload
from refold.write.destination import WORK_SUFFIX
from refold.write.plan import Plan
from refold.write.protocols import RESUME_HINT, Destination
from refold.write.publishing import final_files
from refold.write.receipts import Receipt
from refold.write.staging import RESUMABLE

_URL = re.compile(r"s3://([\w.-]+)/([^?#]+?)/?")
_LARGEST_OBJECT = 5 * 2**40


class BucketDestination:
    """It is its own claim, since the ledger knows whether this run still owns the work."""

    def __init__(self, url: str) -> None:
        match = _URL.fullmatch(url)
        if not match or {"", ".", ".."} & set(match[2].split("/")):
            raise RefoldError(
                f"{public_name(url)}: write DST as s3://BUCKET/NAME, with no password or query, "
                "and no empty part."
            )
        self.typed, self.path, self.bucket = url, PurePosixPath(match[2]), Bucket(match[1])
        self.name = self.path.name
        self.ledger = Ledger(self.bucket, str(self.path.with_name(f".{self.name}{WORK_SUFFIX}")))
        self.store, self.work = BucketStore(self.ledger), self.bucket.url(self.ledger.work)
        try:
            next(self.bucket.list(f"{self.ledger.work}/"), None)
        except MissingError:
            raise RefoldError(f"{url}: there is no bucket {self.bucket.name}.") from None

    def recover(self) -> dict[str, Receipt]:
        """Hide a result that half arrived. The same job completes it, and another deletes it."""
        self.ledger.load()
        self.store.hidden = set(self.ledger.partial_arrivals())
        return self.ledger.load_receipts()

    def signature(self, place: str) -> str | None:
        return self.bucket.label(place)

    def require_fitting(self, plan: Plan) -> None:
        if (size := max(file.size for file in plan.files)) > _LARGEST_OBJECT:
            raise RefoldError(
                f"{self.typed}: S3 holds no file of {format_size(size)}. Give --max-shard-size."
            )

    def lack_of_space(self, size: int, of_the_job: Sequence[Destination]) -> None:
        return None

    @contextmanager
    def claiming(self) -> Iterator["BucketDestination"]:
        self.ledger.take_over()
        try:
            yield self
        except RESUMABLE:
            raise
        except BaseException:
            with suppress(TransientError):  # the first failure is the one to tell of
                self.ledger.remove()
            raise
        self.ledger.remove()

    def open_stage(self, plan: Plan, job: str, read_back: bool) -> Upload:
        return Upload(self.store, self.path, plan, job, read_back)

    def save_receipts(self, receipts: Mapping[str, Receipt]) -> None:
        self.ledger.save_receipts(receipts)

    def published_result(self, plan: Plan) -> str:
        return self.store.location(self.path if plan.in_folder else final_files(plan, self.path)[0])

    def reusable_files(self, plan: Plan) -> list[Blob]:
        return []

    def describe_kept_work(self) -> str | None:
        if not self.ledger.owner or not self.ledger.state.uploads:
            return None
        return (
            f"{RESUME_HINT}\nThe bucket keeps the parts, and may charge for them. To give up and "
            f"remove them, run the commands in {self.work}/{GIVE_UP}"
        )
