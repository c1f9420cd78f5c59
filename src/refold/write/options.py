"""The options that decide how a conversion runs, and change no byte of its result."""

from collections.abc import Callable
from dataclasses import dataclass

from refold.basics.options import option, switch
from refold.basics.threads import Progress, default_threads
from refold.model.options import TYPES, WRITING
from refold.storage.locate import Location

RUNNING = "Running"


@dataclass(frozen=True)
class Run:
    save_precision: Location | None = option(
        TYPES, "FILE", "Save --fit's choice as a precision map."
    )
    card: Location | None = option(
        WRITING, "FILE", "Write a model card, with a table of the outputs."
    )
    verify: bool = switch(RUNNING, "Read the output back and compare it with the source.")
    dry_run: bool = switch(RUNNING, "Print the plan from headers, and write nothing.")
    force: bool = switch(RUNNING, "Replace an existing DST.")
    threads: int | None = option(RUNNING, "N", "By default one for each core, up to 8.")
    ray: str | None = option(RUNNING, "ADDRESS", "Run on a Ray cluster; `local` starts one.")
    warn: Callable[[list[str]], None] = lambda warnings: None  # gets the plan's, before any work
    start_step: Callable[[str], Progress | None] = lambda label: None  # such as `verifying`

    @property
    def thread_count(self) -> int:
        return self.threads or default_threads()
