"""The writer of each type that `--quant` has for a release."""

from collections.abc import Sequence

from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.quantize.releases.copying import Release
from refold.quantize.releases.like_release import LikeReleaseWriter
from refold.quantize.releases.quant_names import FP8, LIKE_BASE, MXFP8
from refold.quantize.releases.to_compressed import CompressedWriter
from refold.quantize.releases.to_fp8 import Fp8Writer
from refold.quantize.releases.writing import Writer


def writer_for(entries: Sequence[Entry], model: Model, job: Job, own: Release | None) -> Writer:
    """Return the writer for `--quant`. `own` is the source's release, if it is one."""
    if job.options.quant == LIKE_BASE:
        return LikeReleaseWriter(entries, model, job, own)
    return (Fp8Writer if job.options.quant in (FP8, MXFP8) else CompressedWriter)(
        entries, model, job
    )
