"""Weights that stay with refold until an operation needs their values.

transformers renames, joins and transposes stored tensors as it loads them. A `Lazy` tensor goes
through that as a description, so it can still say where each of its elements is stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
# Gives the rows of a stored tensor, by its number. A tensor's rows are all its axes but the last.
Read = Callable[[int, Any], torch.Tensor]
Places = np.ndarray[Any, Any]  # two rows: the number of a stored tensor, and an offset in it


@dataclass(frozen=True, eq=False)
class Stored:
    number: int
    shape: tuple[int, ...]
    read_source: Read

    def span(self, start: int, stop: int, read: Read | None) -> torch.Tensor:
        cols = self.shape[-1] if self.shape else 1
        rows = (read or self.read_source)(self.number, np.arange(start // cols, -(-stop // cols)))
        return rows.reshape(-1)[start % cols :][: stop - start]

    def locate(self, offsets: Any) -> Places:
        return np.stack([np.full_like(offsets, self.number), offsets])


@dataclass(frozen=True, eq=False)
class Joined:
    """A contiguous copy of one or more lazy tensors, side by side along `axis`."""

    parts: Sequence[Lazy]
    axis: int

    @property
    def starts(self) -> list[int]:
        return [0, *accumulate(part.shape[self.axis] for part in self.parts)]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.parts[0].shape)
        return (*shape[: self.axis], self.starts[-1], *shape[self.axis + 1 :])

    def span(self, start: int, stop: int, read: Read | None) -> torch.Tensor:
        """Read the needed slices of the first axis, such as one expert of a stack."""
        inner = math.prod(self.shape[1:])
        first, last = start // inner, -(-stop // inner)
        pieces = []
        for part, own in zip(self.parts, self.starts, strict=False):
            own = 0 if self.axis else own
            low, high = max(first - own, 0), min(last - own, part.shape[0])
            if low < high:
                pieces.append(part.band(low, high).fetch(read))
        joined = torch.cat(pieces, self.axis) if pieces[1:] else pieces[0]
        return joined.reshape(-1)[start - first * inner :][: stop - start]

    def locate(self, offsets: Any) -> Places:
        index = np.array(np.unravel_index(offsets, self.shape))
        starts, places = np.array(self.starts), np.empty((2, len(offsets)), np.int64)
        owners = np.searchsorted(starts, index[self.axis], side="right") - 1
        index[self.axis] -= starts[owners]
        for owner in np.unique(owners):
            places[:, owners == owner] = self.parts[owner].locate(*index[:, owners == owner])
        return places


class Lazy(torch.Tensor):
    """A view of `origin`, with the strides of `twin`, which is a tensor on the meta device."""

    origin: Stored | Joined
    twin: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, origin: Stored | Joined, twin: torch.Tensor, device: Any) -> Any:
        self = torch.Tensor._make_wrapper_subclass(
            cls, twin.shape, twin.stride(), twin.storage_offset(), dtype=twin.dtype, device=device
        )
        self.origin, self.twin = origin, twin
        return self

    @staticmethod
    def of(origin: Stored | Joined, dtype: torch.dtype, device: Any = "cpu") -> Lazy:
        return Lazy(origin, torch.empty(origin.shape, dtype=dtype, device="meta"), device)

    def band(self, start: int, stop: int) -> Lazy:
        """Return a slice of the first axis."""
        return Lazy(self.origin, self.twin[start:stop], self.device)

    def fetch(self, read: Read | None = None) -> torch.Tensor:
        """Return the values, by default those of the source."""
        if not self.numel():
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        start = self.storage_offset()
        last = sum((n - 1) * step for n, step in zip(self.shape, self.stride(), strict=True))
        span = self.origin.span(start, start + last + 1, read).to(self.device, self.dtype)
        return span.as_strided(self.shape, self.stride())

    def fetch_rows(self, rows: Any, read: Read | None = None) -> torch.Tensor:
        """Return some rows of a matrix, given as a rising array."""
        origin = self.origin
        if isinstance(origin, Stored) and origin.shape == self.shape and self.is_contiguous():
            return (read or origin.read_source)(origin.number, rows).to(self.device, self.dtype)
        return self.band(int(rows[0]), int(rows[-1]) + 1).fetch(read)[rows - rows[0]]

    def locate(self, *index: Any) -> Places:
        """Return where these elements are stored. `index` has an array for each axis."""
        offsets = sum(each * step for each, step in zip(index, self.stride(), strict=True))
        return self.origin.locate(self.storage_offset() + offsets)

    def __repr__(self, **options: Any) -> str:
        return f"Lazy({list(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        return operate(operation, args, kwargs or {}, None)


def operate(operation: Any, args: Any, kwargs: dict[str, Any], read: Read | None) -> Any:
    """Return a lazy result if the operation only moves values, and otherwise the real one."""
    first = args[0]
    if isinstance(first, Lazy):
        if operation.is_view or operation is aten._unsafe_view.default:
            twins = operation(first.twin, *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, lambda t: Lazy(first.origin, t, first.device), twins)
        if operation in (aten.clone.default, aten._to_copy.default) and first.ndim:
            dtype, device = kwargs.get("dtype") or first.dtype, kwargs.get("device") or first.device
            if dtype.is_floating_point == first.is_floating_point():
                return Lazy.of(Joined([first], 0), dtype, device)
        if operation is aten.embedding.default:
            rows, where = args[1].unique(return_inverse=True)
            return first.fetch_rows(rows.cpu().numpy(), read)[where]
        if torch.Tag.inplace in operation.tags:
            raise NotImplementedError(f"the model changes one of its weights, by {operation}")
    if operation in (aten.cat.default, aten.stack.default) and all(
        isinstance(part, Lazy) and part.ndim for part in first
    ):
        axis, stacks = args[1] if args[1:] else 0, operation is aten.stack.default
        if stacks:
            first = [Lazy(part.origin, part.twin.unsqueeze(axis), part.device) for part in first]
        return Lazy.of(Joined(first, axis % first[0].ndim), first[0].dtype, first[0].device)
    args, kwargs = tree_map_only(Lazy, lambda lazy: lazy.fetch(read), (args, kwargs))
    return operation(*args, **kwargs)
