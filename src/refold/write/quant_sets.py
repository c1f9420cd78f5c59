"""`--quant a,b,c`: several outputs of one source, which share the tensors that they store alike."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.containers.output import OutputFile, Segment
from refold.layouts.common.layout import Draft
from refold.model.options import Options
from refold.pipeline.registry import target_layouts
from refold.storage.blob import Blob
from refold.storage.locate import Location, local_path
from refold.tensors.codec import Codec, Scalar
from refold.tensors.leaves import Stored
from refold.tensors.tensor import Tensor
from refold.tensors.views import Reshaped
from refold.write.journal import digest_of
from refold.write.plan import Plan

PLACEHOLDER = "{quant}"

_Plane = tuple[int, str, Codec, str]  # a rank, a tensor's name, its type, one of that type's planes


def wanted_outputs(destination: Location, options: Options) -> list[tuple[Location, Options]]:
    """Return the destination and the options of each output."""
    template = os.fspath(destination)
    quants = list(dict.fromkeys(name.strip() for name in (options.quant or "").split(",")))
    if len(quants) > 1 and "" in quants:
        quants.remove("")
    if len(quants) > 1 and PLACEHOLDER not in template:
        raise RefoldError(
            f"--quant {options.quant} writes one output for each type, so DST needs {PLACEHOLDER} "
            f"where its name goes, as in model-{PLACEHOLDER}.gguf."
        )
    if options.quant is None:
        return [(destination, options)]
    if len(quants) == 1 and (PLACEHOLDER not in template or os.path.lexists(local_path(template))):
        return [(destination, replace(options, quant=quants[0] or options.quant))]
    target, *_ = target_layouts(options.to, os.path.basename(template)).values()
    return [
        (
            template.replace(PLACEHOLDER, target.quant_in_names(quant)),
            replace(options, quant=quant),
        )
        for quant in quants
    ]


class EncodedTensors:
    """Where the outputs that are written so far hold their quantized tensors.

    Outputs of one run differ only in types, so a name and a type always stand for the same bytes.
    """

    def __init__(self) -> None:
        self._places: dict[_Plane, Blob] = {}

    def add(self, draft: Draft, plan: Plan, written: Iterable[Blob]) -> None:
        """Add a finished output, of which `written` has each file of the plan."""
        planes = dict(_planes(draft))
        for file, blob in zip(plan.files, written, strict=True):
            for segment in file.segments:
                if plane := planes.get(_identity(segment.tensor)):
                    self._places.setdefault(plane, blob.part(segment.offset, segment.size))

    def digest(self) -> str:
        """Return what differs whenever other tensors are copied, and so cut into other tiles."""
        return digest_of(*((*plane[:2], plane[2].name, plane[3]) for plane in self._places))

    def copy_into(self, plan: Plan, draft: Draft) -> Plan:
        """Return the plan, with what is already encoded read from where it was written."""
        if not self._places:
            return plan
        planes = dict(_planes(draft))

        def as_copy(segment: Segment) -> Segment:
            tensor, plane = segment.tensor, planes.get(_identity(segment.tensor))
            if plane not in self._places:
                return segment
            blob = self._places[plane]
            assert isinstance(tensor.codec, Scalar) and blob.size == segment.size
            return replace(segment, tensor=Stored(blob, tensor.shape, tensor.codec))

        def with_copies(file: OutputFile) -> OutputFile:
            return replace(file, segments=[as_copy(segment) for segment in file.segments])

        return replace(plan, files=[with_copies(file) for file in plan.files])


def _planes(draft: Draft) -> Iterator[tuple[int, _Plane]]:
    for rank, tensors in enumerate([draft.typed] if draft.typed else draft.ranks):
        for name, tensor in tensors.items():
            for plane_name, plane in ((tensor.codec.quantized and tensor.planes()) or {}).items():
                yield _identity(plane), (rank, name, tensor.codec, plane_name)


def _identity(tensor: Tensor) -> int:
    return id(tensor.base if isinstance(tensor, Reshaped) else tensor)
