"""What the outputs of a set have read of their one source, so that they share it."""

from collections.abc import Hashable
from dataclasses import replace

from refold.model.adapter import Adapter
from refold.model.job import Job
from refold.model.model import Model
from refold.pipeline.reading import Opened, open_source, read_content
from refold.quantize.releases.copying import changes_types
from refold.storage.folder import Source
from refold.storage.locate import Location
from refold.tensors.notes import Notes


class Readings:
    """Each key holds all that a step looks at, of the options in which a set's outputs differ."""

    def __init__(self) -> None:
        self._opened: dict[Hashable, tuple[Opened, Notes]] = {}
        self._contents: dict[Hashable, tuple[Model | Adapter, Notes]] = {}

    def open(self, location: Location | Source, job: Job, wants_adapter: bool) -> Opened:
        key = (wants_adapter, *job.layout_keys)
        if key not in self._opened:
            opened = open_source(location, job, wants_adapter=wants_adapter)
            self._opened[key] = opened, _copy(job.notes)
            return opened
        first, notes = self._opened[key]
        job.notes.include(notes)
        options = replace(job.options, set=first.job.options.set)  # with what a trainer implies
        return replace(first, job=replace(job, options=options, layout_keys=first.job.layout_keys))

    def read(self, opened: Opened, base_towers: bool) -> Model | Adapter:
        job = opened.job
        key = (changes_types(job.options), base_towers, *job.layout_keys)
        if key in self._contents:
            content, notes = self._contents[key]
            job.notes.include(notes)
            return content
        content = read_content(opened, base_towers=base_towers)
        if not job.notes.after_run:  # a merge reports on each output's own rounding
            self._contents[key] = content, _copy(job.notes)
        return content


def _copy(notes: Notes) -> Notes:
    copy = notes.blank()
    copy.include(notes)
    return copy
