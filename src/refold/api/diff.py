"""`refold.diff`."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from refold.api.sources import AnySource, resolve_source
from refold.basics.options import parse_options, with_keywords
from refold.basics.threads import Progress, default_threads
from refold.compare.compare import Request, compare
from refold.compare.options import DIFF_OPTIONS, OF_BOTH_SIDES, DiffOptions
from refold.compare.pair import Workers
from refold.compare.report import DiffReport, report_of_files
from refold.compare.selection import Selection
from refold.containers.gguf.reader import find_several_ggufs
from refold.model.options import Options
from refold.storage.folder import Source
from refold.storage.locate import locate


@with_keywords(*DIFF_OPTIONS)
def diff(a: AnySource, b: AnySource, **keywords: Any) -> DiffReport:
    """Compare two checkpoints, reading every value. The keywords are the flags of `refold diff`.

    `group` is a mapping from names to globs, or a list of `NAME=GLOB`. `layers` is a text such as
    `0-3,10`, or the numbers. A difference is a result; RefoldError means that the comparison could
    not be made.
    """
    return run_diff(a, b, keywords)


def run_diff(
    a: AnySource, b: AnySource, keywords: Mapping[str, Any], progress: Progress | None = None
) -> DiffReport:
    own = parse_options(DiffOptions, keywords)
    shared = parse_options(Options, {key: keywords.get(key) for key in OF_BOTH_SIDES})
    workers, selection = Workers(default_threads(), progress), Selection(own.only, own.group)
    request = Request(workers, selection, own.exact, own.bytes, shared.layers)
    if own.run:
        from refold.engines.asking import Engines

        request = replace(request, engines=Engines(own.python, own.text))
    (first, of_a), (second, of_b) = (
        resolve_source(side, replace(shared, from_=name, layers=None))
        for side, name in ((a, own.from_a), (b, own.from_b))
    )
    first, second = (side if isinstance(side, Source) else locate(side) for side in (first, second))
    if own.from_b not in (None, "gguf") or not (several := find_several_ggufs(second)):
        return compare(first, second, (of_a, of_b), request)
    with ExitStack() as stack:
        if request.engines:  # A's engine then runs once
            request = replace(request, engines=stack.enter_context(request.engines.remembering()))
        reports = {n: compare(first, each, (of_a, of_b), request) for n, each in several.items()}
    return report_of_files(reports)
