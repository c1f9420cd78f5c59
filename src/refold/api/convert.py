"""`refold.convert`."""

from typing import Any

from refold.api.sources import AnySource, resolve_source
from refold.basics.options import options_of, parse_options, with_keywords
from refold.model.options import Options
from refold.storage.locate import Location
from refold.write.convert import run_conversion
from refold.write.options import Run
from refold.write.report import ConvertReport


@with_keywords(*options_of(Options), *options_of(Run))
def convert(src: AnySource, dst: Location, **keywords: Any) -> ConvertReport:
    """Write the checkpoint `src` to `dst`. The keywords are the flags of `refold convert`.

    `src` may be a mapping from stored names to arrays, whose config `base` gives.
    `set` is a mapping, or a list of `KEY=VALUE`. `quant` and `fit` may be lists, with `{quant}` in
    `dst`. Raises RefoldError if the job cannot be done or `verify` finds a difference; `dst` is
    then as it was, but for the outputs of a set that were finished.
    """
    source, options = resolve_source(src, parse_options(Options, keywords))
    return run_conversion(source, dst, options, parse_options(Run, keywords))
