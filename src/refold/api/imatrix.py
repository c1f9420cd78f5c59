"""`refold.imatrix`."""

from collections.abc import Mapping
from typing import Any

from refold.basics.errors import RefoldError
from refold.basics.options import options_of, parse_options, with_keywords
from refold.model.options import OF_THE_SOURCE, OF_THE_WORKER, Options
from refold.storage.locate import Location
from refold.write.options import Run
from refold.write.report import ImatrixReport

IMATRIX_OPTIONS = [
    *options_of(Options, (*OF_THE_SOURCE, "lora", "layers", *OF_THE_WORKER)),
    *options_of(Run, ("force", "threads")),
]


@with_keywords(*IMATRIX_OPTIONS)
def imatrix(src: Location, dst: Location, *, text: Location, **keywords: Any) -> ImatrixReport:
    """Run `src` on a text, and write its importance matrix to `dst`.

    The keywords are the flags of `refold imatrix`. It needs transformers and torch.
    """
    return run_imatrix(src, dst, text, keywords, parse_options(Run, keywords))


def run_imatrix(
    src: Location, dst: Location, text: Location, keywords: Mapping[str, Any], run: Run
) -> ImatrixReport:
    from refold.write.imatrix import write_imatrix

    if not str(text).strip():
        raise RefoldError("--text has an empty value. Name a text file.")
    return write_imatrix(src, dst, parse_options(Options, {**keywords, "calibrate": text}), run)
