"""Which files a checkpoint is made of, found by having the layouts open it."""

from contextlib import suppress
from pathlib import PurePath
from typing import NamedTuple

from refold.basics.errors import RefoldError
from refold.model.job import Job
from refold.pipeline.reading import detect, open_source, read_content
from refold.storage.locate import Location, locate
from refold.storage.provenance import Provenance, recording
from refold.tokenizers.side_files import is_tokenizer_file, side_files

# Names such as `vocab.*` are a tokenizer's only with one of these endings.
_TOKENIZER_SUFFIXES = (".json", ".txt", ".jinja", ".model", ".tiktoken")


class CheckpointFiles(NamedTuple):
    """A URL is taken as a path here, which serves to compare it with another."""

    files: set[PurePath]  # weights, config and tokenizer; none if it does not open
    tried: set[PurePath]  # what the layouts opened in finding out


def checkpoint_files(path: Location) -> CheckpointFiles:
    """Return a checkpoint's own files, without those that a layout only carries along."""
    job, opened, content = Job(reads_values=False), None, None
    with suppress(RefoldError), recording() as tried:
        detected = detect(path, job)
        if detected.gathered:  # its files hold an optimizer's state too, which no output replaces
            return CheckpointFiles(set(), _paths(tried))
        with recording() as parsed:  # afresh, without the files that other layouts looked at
            try:
                opened = open_source(detected._replace(source=locate(path)), job)
            finally:
                tried.versions |= parsed.versions
    if opened is None:
        return CheckpointFiles(set(), _paths(tried))
    with suppress(RefoldError), recording() as used:
        content = read_content(opened)
    with suppress(RefoldError), recording() as beside:
        side_files(locate(path))
    if content is None:
        files = _paths(parsed) - _paths(beside)
    else:
        carried = {PurePath(name).name for name in content.files}
        files = _paths(parsed) | (_paths(used) - _paths(beside))
        files = {file for file in files if file.name not in carried}
    tokenizer = {
        file
        for file in _paths(parsed) | _paths(used) | _paths(beside)
        if file.suffix in _TOKENIZER_SUFFIXES
        and (is_tokenizer_file(file.name) or is_tokenizer_file(f"{file.parent.name}/{file.name}"))
    }
    companions = {PurePath(path, name) for name in opened.layout.companion_files}
    return CheckpointFiles(files | tokenizer | companions, _paths(tried))


def _paths(opened: Provenance) -> set[PurePath]:
    return set(map(PurePath, opened.versions))
