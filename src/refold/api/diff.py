"""`refold.diff`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from refold.api.keywords import Settings, make_options
from refold.comparison.compare import Request, compare
from refold.comparison.pair import Workers
from refold.comparison.report import DiffReport
from refold.comparison.selection import Selection
from refold.errors import RefoldError
from refold.job import Options
from refold.storage.locate import Location
from refold.threads import default_threads

Globs = str | Iterable[str] | None
Groups = Mapping[str, Globs] | Globs


def diff(
    a: Location,
    b: Location,
    *,
    exact: bool = False,
    bytes: bool = False,  # noqa: A002
    only: Globs = None,
    group: Groups = None,
    from_a: Location | None = None,
    from_b: Location | None = None,
    base: Location | None = None,
    set: Settings = None,  # noqa: A002
) -> DiffReport:
    """Compare two checkpoints, reading every value. The keywords are the flags of `refold diff`.

    `group` is a mapping from names to globs, or a list of `NAME=GLOB`. A difference is a result;
    RefoldError means that the comparison could not be made.
    """
    request = Request(Workers(default_threads()), make_selection(only, group), exact, bytes)
    return compare(a, b, options_of_sides(from_a, from_b, base, set), request)


def options_of_sides(
    from_a: Location | None, from_b: Location | None, base: Location | None, settings: Settings
) -> tuple[Options, Options]:
    first = make_options(from_=from_a, base=base, set=settings)
    return first, replace(first, from_=make_options(from_=from_b).from_)


def make_selection(only: Globs, group: Groups) -> Selection:
    if isinstance(group, Mapping):
        group = [f"{name}={glob}" for name, globs in group.items() for glob in _several(globs)]
    groups = []
    for text in _several(group):
        name, _, glob = text.partition("=")
        if not name or not glob:
            raise RefoldError(f"--group {text}: write it as NAME=GLOB.")
        groups.append((name, glob))
    return Selection(_several(only), tuple(groups))


def _several(texts: Globs) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts or ())
