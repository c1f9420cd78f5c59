"""What a conversion needs of the place that it writes to: a local path, or a bucket."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import PurePath
from typing import Any, NamedTuple, Protocol

from refold.storage.blob import Blob
from refold.storage.locate import Location
from refold.tensors.notes import Notes
from refold.tensors.tally import Tally
from refold.write.executor import Runner
from refold.write.options import Run
from refold.write.plan import Plan
from refold.write.receipts import Receipt
from refold.write.replacing import Store


class Filling(NamedTuple):
    """How the bytes of one result are to be worked out."""

    run: Run
    runner: Runner
    label: str  # of its progress bar
    stamps: dict[str, str]  # of its local sources
    notes: Notes
    check: Callable[[Tally], None]  # which may refuse the job for a tile's counts


class Staged(Protocol):
    """A result on its way, which no reader of DST sees until it is published."""

    @property
    def result(self) -> Location:
        """Where it opens once it is filled, if it was staged to be read back."""

    def fill(self, filling: Filling) -> Tally:
        """Write what no earlier run has written, and return the counts of all of it."""

    def require_intact(self) -> None:
        """Raise if the work was removed, or taken over by another job."""

    def sign(self) -> dict[str, str]:
        """Get ready to publish, and return the signature of each file by its final place."""

    def publish(self, old_paths: list[Any]) -> None: ...


class Claim(Protocol):
    """The work of one destination, while this run owns it."""

    def open_stage(self, plan: Plan, job: str, read_back: bool) -> Staged:
        """Carry on from an earlier run that had the fingerprint `job`, or else start afresh."""

    def save_receipts(self, receipts: Mapping[str, Receipt]) -> None: ...


class Destination(Protocol):
    """One DST."""

    typed: str
    name: str  # its last part, which chooses the layout

    @property
    def path(self) -> PurePath: ...

    @property
    def store(self) -> Store[Any]: ...

    @property
    def work(self) -> Location:
        """Where the work lies. Receipts go by it."""

    def recover(self) -> dict[str, Receipt]:
        """Deal with a run that was killed as it published, and return the receipts in its work."""

    def signature(self, place: str) -> str | None:
        """Return the signature of the file that is at a final place now."""

    def require_fitting(self, plan: Plan) -> None:
        """Refuse a result that cannot be put here."""

    def lack_of_space(self, size: int, of_the_job: Sequence["Destination"]) -> str | None: ...

    def claiming(self) -> AbstractContextManager[Claim]:
        """Own the work. It is removed at the end, unless the same command may yet succeed."""

    def published_result(self, plan: Plan) -> Location:
        """Return where the published result opens."""

    def reusable_files(self, plan: Plan) -> list[Blob]:
        """Return each published file of the plan, or none if later outputs should not copy them."""

    def describe_kept_work(self) -> str | None:
        """Return what a user should know of the work that a stopped job has left, if it has."""


RESUME_HINT = "The work so far is kept. Run the same command again to carry on."
