"""A DST on this machine, whose files grow in a work folder and are renamed into place."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from refold.storage.blob import Blob
from refold.storage.local import LocalFile
from refold.storage.locate import Location, local_path
from refold.tensors.tally import Tally
from refold.write.destination import (
    lack_of_space,
    require_fitting_link,
    resolve,
    typed_name,
    work_folder,
)
from refold.write.executor import execute
from refold.write.plan import Plan
from refold.write.protocols import RESUME_HINT, Destination, Filling
from refold.write.publishing import final_files, publish, sign_files
from refold.write.receipts import Receipt, load_receipts, save_receipts, signature
from refold.write.replacing import LocalStore
from refold.write.resuming import carry_on
from refold.write.staging import Stage, claiming, open_stage, recover_from_kill


@dataclass(frozen=True)
class _Staged:
    stage: Stage
    destination: Path

    @property
    def result(self) -> Path:
        return self.stage.result

    def fill(self, filling: Filling) -> Tally:
        run = filling.run
        carry_on(self.stage, filling.stamps, filling.notes, run)
        progress = run.start_step(filling.label)
        execute(self.stage, filling.runner, run.thread_count, progress, filling.check)
        return self.stage.done.tally

    def require_intact(self) -> None:
        self.stage.require_intact()

    def sign(self) -> dict[str, str]:
        return sign_files(self.stage.plan, self.stage.folder, self.destination)

    def publish(self, old_paths: list[Path]) -> None:
        publish(self.stage.plan, self.stage.folder, self.destination, old_paths)


@dataclass(frozen=True)
class _Claim:
    folder: Path
    destination: Path

    def open_stage(self, plan: Plan, job: str, read_back: bool) -> _Staged:
        return _Staged(open_stage(plan, self.folder, job), self.destination)

    def save_receipts(self, receipts: Mapping[str, Receipt]) -> None:
        save_receipts(receipts, self.folder)


class LocalDestination:
    def __init__(self, location: Location) -> None:
        self.typed, self.path, self.store = os.fspath(location), resolve(location), LocalStore()
        self.name, self.work = typed_name(location, self.path), work_folder(self.path)

    def recover(self) -> dict[str, Receipt]:
        recover_from_kill(self.work)
        return load_receipts(self.work)

    def signature(self, place: str) -> str | None:
        return signature(place)

    def require_fitting(self, plan: Plan) -> None:
        require_fitting_link(self.typed, self.path, plan)

    def lack_of_space(self, size: int, of_the_job: Sequence[Destination]) -> str | None:
        return lack_of_space(size, *(Path(each.work) for each in of_the_job))

    @contextmanager
    def claiming(self) -> Iterator[_Claim]:
        with claiming(self.work) as folder:
            yield _Claim(folder, self.path)

    def published_result(self, plan: Plan) -> Path:
        whole = plan.in_folder or len(plan.files) == 1
        return local_path(self.typed) if whole else final_files(plan, self.path)[0]

    def reusable_files(self, plan: Plan) -> list[Blob]:
        return [Blob.of(LocalFile(path)) for path in final_files(plan, self.path)]

    def describe_kept_work(self) -> str | None:
        return RESUME_HINT if os.path.exists(self.work) else None
