"""`refold.diff`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from refold.api.keywords import Ranges, layer_numbers, make_options
from refold.api.settings import Settings
from refold.basics.errors import RefoldError
from refold.basics.threads import default_threads
from refold.compare.compare import Request, compare
from refold.compare.pair import Workers
from refold.compare.report import DiffReport
from refold.compare.selection import Selection
from refold.model.job import Options
from refold.storage.locate import Location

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
    layers: Ranges = None,
    run: bool = False,
    python: Location | None = None,
    text: Location | None = None,
) -> DiffReport:
    """Compare two checkpoints, reading every value. The keywords are the flags of `refold diff`.

    `group` is a mapping from names to globs, or a list of `NAME=GLOB`. `layers` is a text such as
    `0-3,10`, or the numbers. A difference is a result; RefoldError means that the comparison could
    not be made.
    """
    request = Request(Workers(default_threads()), make_selection(only, group), exact, bytes)
    request = with_layers_and_engines(request, layers, run=run, python=python, text=text)
    return compare(a, b, options_of_sides(from_a, from_b, base, set), request)


def with_layers_and_engines(
    request: Request, layers: Ranges, *, run: bool, python: Location | None, text: Location | None
) -> Request:
    request = replace(request, layers=layer_numbers(layers))
    if not run:
        if python is not None or text is not None:
            raise RefoldError(f"--{'text' if python is None else 'python'} applies only to --run.")
        return request
    if request.stored_bytes:
        raise RefoldError("--bytes compares what is stored, and --run what it does. Give one.")
    from refold.engines.asking import Engines

    return replace(request, engines=Engines(python, text))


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
