"""All that is printed. Names come from untrusted files, so control characters are escaped."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager


def plain(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def show(line: str = "") -> None:
    """One line of a result, on stdout."""
    print(plain(line))


def say(message: str) -> None:
    """A message, on stderr."""
    print("\n  ".join(map(plain, message.split("\n"))), file=sys.stderr)


def print_json(document: object) -> None:
    print(json.dumps(document))


def show_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    cells = [[plain(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (indent + "  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in cells)
    sys.stdout.write("".join(lines))


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """A callback for (bytes done, bytes in all), if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)

        def update(done: int, total: int) -> None:
            if done < bar.tasks[0].completed:  # a second pass, such as --verify
                bar.reset(task)
            bar.update(task, completed=done, total=total)

        yield update
