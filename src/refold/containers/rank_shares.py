"""DTensors and ShardedTensors as `torch.save` stores them: each rank's share in its own file."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from refold.basics.errors import RefoldError, listed
from refold.containers.chunked import Chunk, Chunked
from refold.containers.shapes import checked_shape, trusting
from refold.containers.torch_reader import Wrapper
from refold.containers.unpickler import Instance
from refold.tensors.codec import Scalar
from refold.tensors.leaves import Zeros
from refold.tensors.tensor import Shape, Tensor

_SAMPLE = 256  # values that are compared between copies


@dataclass(frozen=True, slots=True)
class _Cut:
    """One dimension of a mesh cuts `axis`. FSDP over tensor parallelism has a `stride` above 1."""

    axis: int
    stride: int


@dataclass(frozen=True, slots=True)
class _Share:
    """What one rank holds: boxes at stated places, or else one that its place on a mesh implies."""

    shape: Shape
    codec: Scalar
    boxes: tuple[tuple[Shape, Tensor], ...]
    cuts: tuple[_Cut | None, ...] = ()  # for each dimension of the mesh
    coordinate: Shape = ()


def join_ranks(states: Iterable[tuple[str, Any]], origin: str) -> dict[str, Tensor]:
    """Return the whole tensors of the state dicts of all ranks, each given with its file's name."""
    shares: dict[str, list[_Share]] = {}
    for rank, (file, state) in enumerate(states):
        with trusting(file, "one rank's state dict"):
            each = {str(name): _share(value, f"{file}: {name}") for name, value in state.items()}
        own = {name: share for name, share in each.items() if share}
        if rank and (odd := own.keys() ^ shares.keys()):
            raise RefoldError(
                f"{file}: differs from rank 0 in {listed(sorted(odd))}. "
                "The files may come from different checkpoints."
            )
        for name, share in own.items():
            shares.setdefault(name, []).append(share)
    return {name: _join_shares(each, f"{origin}: {name}") for name, each in shares.items()}


def _share(value: Any, where: str) -> _Share | None:
    if isinstance(value, Tensor):
        assert isinstance(value.codec, Scalar)
        return _Share(value.shape, value.codec, (((0,) * len(value.shape), value),))
    if not isinstance(value, Wrapper):
        return None  # a module's extra state
    if value.kind == "ShardedTensor":
        shards = map(_fields, value.state[0])
        boxes = tuple(
            (checked_shape(_fields(shard["metadata"])["shard_offsets"], where), shard["tensor"])
            for shard in shards
        )
        return _Share(value.shape, value.codec, boxes)
    if value.kind != "DTensor":
        raise RefoldError(f"{where} is a {value.kind:.60}, which refold does not read.")
    fields = _fields(value)
    spec = _fields(fields["_spec"])
    coordinate = _fields(spec["mesh"])["_coordinate_on_dim"]
    if coordinate is None:  # this rank is not on the tensor's mesh
        return _Share(value.shape, value.codec, ())
    orders = (list(entry.arguments[1]) for entry in spec.get("shard_order") or ())
    cuts = tuple(_cut(placement, len(value.shape), where) for placement in spec["placements"])
    if any(order != sorted(order) for order in orders) or len(cuts) != len(coordinate):
        raise RefoldError(f"{where} is cut in an order that refold does not read.")
    local = ((), fields["_local_tensor"])
    return _Share(value.shape, value.codec, (local,), cuts, checked_shape(coordinate, where))


def _fields(saved: Instance | Wrapper) -> Any:
    """Return an object's attributes. Those of a class with slots come second in a pair."""
    state = saved.state
    return state if isinstance(state, dict) else (state[0] or {}) | state[1]


def _cut(placement: Instance, axes: int, where: str) -> _Cut | None:
    kind = placement.name.rpartition(".")[2]
    if kind == "Replicate":
        return None
    if kind not in ("Shard", "_StridedShard"):
        raise RefoldError(f"{where} has the placement {kind:.60}, which refold does not read.")
    fields = _fields(placement)
    [stride] = checked_shape([fields.get("split_factor", 1)], where)
    return _Cut(range(axes).index(range(axes)[fields["dim"]]), stride)


def _join_shares(shares: Sequence[_Share], where: str) -> Tensor:
    shape, codec = shares[0].shape, shares[0].codec
    on_mesh = [share for share in shares if share.cuts]
    if any((share.shape, share.codec) != (shape, codec) for share in shares) or any(
        share.cuts != on_mesh[0].cuts for share in on_mesh
    ):
        raise RefoldError(f"{where} has another shape, type or placement on each rank.")
    if 0 in shape:
        return Zeros(shape, codec)
    # Every rank is here, so the mesh's size shows in their places, whichever torch pickled it.
    mesh = [max(places) + 1 for places in zip(*(s.coordinate for s in on_mesh), strict=True)]
    chunks: dict[Shape, Tensor] = {}
    for share in shares:
        for start, local in share.boxes:
            size = local.shape if isinstance(local, Tensor) else None
            if share.cuts:
                start, size = _box(share, mesh, where)
            if size is not None and 0 in size:
                continue
            if not isinstance(local, Tensor) or (local.shape, local.codec) != (size, codec):
                raise RefoldError(f"{where}: a rank's share is not the one that its place implies.")
            first = chunks.setdefault(start, local)
            # A mesh of all ranks says which are copies. Any other might hide different experts.
            if first is not local and math.prod(mesh) < len(shares):
                _require_copy(first, local, where)
    if not chunks or any(not len(at) == len(t.shape) == len(shape) for at, t in chunks.items()):
        raise RefoldError(f"{where}: its shares are missing or damaged.")
    if len(chunks) == 1 and (whole := next(iter(chunks.values()))).shape == shape:
        return whole
    return Chunked(shape, codec, [Chunk(at, t.shape, t) for at, t in chunks.items()], where)


def _box(share: _Share, mesh: Sequence[int], where: str) -> tuple[Shape, Shape]:
    """Return the start and shape of a share. Each cut is that of `torch.chunk`."""
    spans = [range(size) for size in share.shape]
    cuts = [(dimension, cut) for dimension, cut in enumerate(share.cuts) if cut]
    # A strided cut is made inside the pieces that the later cuts of its axis leave.
    for dimension, cut in sorted(cuts, key=lambda pair: pair[1].stride):
        later = math.prod(mesh[d] for d, other in cuts if d > dimension and other.axis == cut.axis)
        if cut.stride not in (1, later):
            raise RefoldError(f"{where} is cut in an order that refold does not read.")
        span = spans[cut.axis]
        step = -(-len(span) // mesh[dimension])
        spans[cut.axis] = span[share.coordinate[dimension] * step :][:step]
    return tuple(span.start for span in spans), tuple(map(len, spans))


def _require_copy(first: Tensor, other: Tensor, where: str) -> None:
    def sample(tensor: Tensor) -> bytes:
        cols = range(min(tensor.cols, _SAMPLE))
        return tensor.read(range(1), cols, tensor.codec.value_type).tobytes()

    if first.shape != other.shape or sample(first) != sample(other):
        raise RefoldError(
            f"{where} differs between ranks, and the files do not say how its parts fit together."
        )
