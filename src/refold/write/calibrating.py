"""What writing needs for `--calibrate`: a local work folder, and a check of the written bytes."""

from pathlib import Path

from refold.basics.errors import VerificationError
from refold.basics.user_cache import cache_folder
from refold.storage.locate import Location, locate
from refold.tensors.codec import Scalar
from refold.tensors.computed import same_values
from refold.tensors.leaves import Stored
from refold.write.journal import digest_of
from refold.write.plan import Plan


def calibration_folder(work: Location) -> Path:
    """Return a place within an output's work, or in the user's cache if that is in a bucket."""
    if isinstance(work, Path):
        return work / "calibration"
    return cache_folder() / f"calibration-{digest_of(work)[:16]}"


def require_planned_bytes(plan: Plan, written: Location) -> None:
    """Compare every file with its segments, since the source's values do not tell the codes."""
    folder = locate(written).folder
    for file in plan.files:
        blob = folder.open(file.name)
        for segment in file.segments:
            tensor, found = segment.tensor, blob.part(segment.offset, segment.size)
            assert isinstance(tensor.codec, Scalar)
            if not same_values(tensor, Stored(found, tensor.shape, tensor.codec)):
                raise VerificationError(
                    f"--verify: {file.name} differs from what was written to it, in the "
                    f"{segment.size:,} bytes from {segment.offset:,}, and was not kept."
                )
