"""Several tensors that are worked out, row by row, from one that is costly to read."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from refold.tensors.codec import DType
from refold.tensors.index import Array, Index
from refold.tensors.tensor import Tensor

_kept: ContextVar[dict[object, Array]] = ContextVar("kept")


@contextmanager
def sharing() -> Iterator[None]:
    """Keep what `Shared` tensors give in this thread, until the block ends."""
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


class Shared(Tensor):
    """A tensor that, within `sharing`, reads the same ranges only once."""

    __slots__ = ("base",)

    def __init__(self, base: Tensor) -> None:
        super().__init__(base.shape, base.codec)
        self.base = base

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        kept = _kept.get(None)
        if kept is None or not (isinstance(rows, range) and isinstance(cols, range)):
            return self.base.read(rows, cols, dtype)
        key = (self, rows, cols, dtype)
        if key not in kept:
            kept[key] = self.base.read(rows, cols, dtype)
        return kept[key].copy()


class Sharer(Tensor):
    """A tensor whose rows come from the same rows of `source`. A plan writes such rows together."""

    __slots__ = ("base", "source")

    def __init__(self, base: Tensor, source: Shared) -> None:
        assert base.rows == source.rows
        super().__init__(base.shape, base.codec)
        self.base, self.source = base, source

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        return self.base.read(rows, cols, dtype)
