"""All that is printed. Names come from untrusted files, so control characters are escaped."""

import io
import json
import os
import shlex
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TextIO

from refold.basics.errors import RefoldError
from refold.storage.system import is_closed_pipe

_LINES_AT_ONCE = 1000  # the text of a large plan would be a tenth of its memory
_NARROWEST = 40  # columns; a terminal that reports fewer has not been given a size


def plain(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def escape_what_cannot_be_encoded() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def show(line: str = "") -> None:
    """Print one line of a result, on stdout."""
    _write(sys.stdout, _wrap(plain(line), sys.stdout))


def show_command(*words: str) -> None:
    """Print a command on one line, however long, so that it can be copied."""
    _write(sys.stdout, f"    {plain(shlex.join(words))}\n")


def say(message: str) -> None:
    """Print a message, on stderr."""
    first, *rest = map(plain, message.split("\n"))
    lines = (first, *(f"  {line}" for line in rest))
    _write(sys.stderr, "".join(_wrap(line, sys.stderr) for line in lines))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning}")


def print_json(document: object) -> None:
    _write(sys.stdout, json.dumps(document) + "\n")


def show_table(
    rows: Iterable[Sequence[object]], indent: str = "", *, right: Collection[int] = ()
) -> None:
    """Print rows in columns. `right` has the numbers of those that are aligned to the right."""
    cells = [tuple(map(plain, map(str, row))) for row in rows]
    form = "  ".join(
        f"%{'' if number in right else '-'}{max(map(len, column))}s"
        for number, column in enumerate(zip(*cells, strict=True))
    )
    for start in range(0, len(cells), _LINES_AT_ONCE):
        lines = (form % row for row in cells[start : start + _LINES_AT_ONCE])
        _write(sys.stdout, "".join(f"{indent}{line.rstrip()}\n" for line in lines))


def show_columns(
    rows: Sequence[Mapping[str, str]], indent: str = "", *, right: Collection[int] = ()
) -> None:
    """Print rows under their keys as headings, without the columns that are empty."""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    show_table([names, *([row[name] for name in names] for row in rows)], indent, right=right)


def _wrap(line: str, stream: TextIO | None) -> str:
    """Return the line, broken between words in a terminal. A name or a path is never broken."""
    if _NARROWEST <= (width := _columns(stream)) < len(line):
        indent = " " * (len(line) - len(line.lstrip()) + 2)
        line = textwrap.fill(
            line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
    return line + "\n"


def _columns(stream: TextIO | None) -> int:
    """Return the width of a terminal, or 0. On Windows NUL claims to be one, and has no size."""
    try:
        return os.get_terminal_size(stream.fileno()).columns if stream and stream.isatty() else 0
    except OSError:
        return 0


def _write(stream: TextIO | None, text: str) -> None:
    """Write and flush. A reader that has gone, such as `head`, does not fail the job."""
    if stream is None:
        return
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if stream is sys.stdout and not is_closed_pipe(error):
            raise RefoldError(f"The result cannot be printed ({error.strerror}).") from error


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yield a callback for (bytes done, bytes in all), if stderr is a terminal."""
    with progress_bars() as start:
        yield start(label)


@contextmanager
def progress_bars() -> Iterator[Callable[[str], Callable[[int, int], None] | None]]:
    """Yield a function that gives the one bar a step's label, and returns the step's callback.

    The time left is worked out afresh, unless a step counts on from the one before.
    """
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda label: None
        return
    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(file=sys.stderr),
        transient=True,
        speed_estimate_period=3600,  # calibration reports once for each layer
    )
    with ExitStack() as stack:

        def update(done: int, total: int) -> None:
            [task] = bars.tasks
            if task.total != total or done < task.completed:
                bars.reset(task.id, total=total, completed=done)
            bars.update(task.id, completed=done)

        def start(label: str) -> Callable[[int, int], None]:
            if not bars.tasks:  # until now, a download may show a bar of its own
                stack.enter_context(bars)
                bars.add_task(label, total=None)
            bars.update(bars.tasks[0].id, description=label, refresh=True)
            return update

        yield start
