"""Copying the tensors that an earlier output of a set stores alike, in place of encoding them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.containers.output import OutputFile, Segment
from refold.model.traits import layer_in_name
from refold.pipeline.translation import Translation
from refold.storage.blob import Blob
from refold.tensors.codec import Codec, DType, Scalar
from refold.tensors.index import Array, Index
from refold.tensors.leaves import Stored
from refold.tensors.tensor import Tensor
from refold.tensors.views import Reshaped
from refold.write.journal import digest_of
from refold.write.plan import Plan

_Plane = tuple[int, str, Codec, str]  # a rank, a tensor's name, its type, one of that type's planes


class _Reused(Tensor):
    """A tensor that is read from a published file, or worked out if that has since been moved."""

    __slots__ = ("copy", "original")

    def __init__(self, original: Tensor, blob: Blob) -> None:
        assert isinstance(original.codec, Scalar)
        super().__init__(original.shape, original.codec)
        self.original, self.copy = original, Stored(blob, original.shape, original.codec)

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        try:
            return self.copy.read(rows, cols, dtype)
        except RefoldError:
            return self.original.read(rows, cols, dtype)


class EncodedTensors:
    """Where the outputs that are written so far hold their quantized tensors.

    Outputs of one run differ only in types, so a name and a type always stand for the same bytes.
    """

    def __init__(self) -> None:
        self._places: dict[_Plane, Blob] = {}

    def add(self, translation: Translation, plan: Plan, written: Iterable[Blob]) -> None:
        """Add a finished output, of which `written` has each file of the plan."""
        planes = dict(_planes(translation))
        for file, blob in zip(plan.files, written, strict=True):
            for segment in file.segments:
                if plane := planes.get(_identity(segment.tensor)):
                    # The latest output is the likeliest to be there still.
                    self._places[plane] = blob.part(segment.offset, segment.size)

    def digest(self) -> str:
        """Return what differs whenever other tensors are copied, and so cut into other tiles."""
        return digest_of(*((*plane[:2], plane[2].name, plane[3]) for plane in self._places))

    def copy_into(self, plan: Plan, translation: Translation) -> Plan:
        """Return the plan, with what is already encoded read from where it was written."""
        if not self._places:
            return plan
        planes = dict(_planes(translation))

        def as_copy(segment: Segment) -> Segment:
            tensor, plane = segment.tensor, planes.get(_identity(segment.tensor))
            if plane not in self._places:
                return segment
            assert self._places[plane].size == segment.size
            return replace(segment, tensor=_Reused(tensor, self._places[plane]))

        def with_copies(file: OutputFile) -> OutputFile:
            return replace(file, segments=[as_copy(segment) for segment in file.segments])

        return replace(plan, files=[with_copies(file) for file in plan.files])


def _planes(translation: Translation) -> Iterator[tuple[int, _Plane]]:
    draft, estimates = translation.draft, translation.estimates_importance
    for rank, tensors in enumerate([draft.typed] if draft.typed else draft.ranks):
        for name, tensor in tensors.items():
            if estimates and layer_in_name(name) is None:  # its head is weighted in its own way
                continue
            for plane_name, plane in ((tensor.codec.quantized and tensor.planes()) or {}).items():
                yield _identity(plane), (rank, name, tensor.codec, plane_name)


def _identity(tensor: Tensor) -> int:
    return id(tensor.base if isinstance(tensor, Reshaped) else tensor)
