"""ggml's types, by the table of their fields."""

from collections.abc import Mapping

import numpy as np

from refold.tensors.codec import F32, U8, BlockCodec, Plane
from refold.tensors.codecs.feedback.grid import Fields, Grid, keep_choice
from refold.tensors.codecs.feedback.scalar_grid import LEVELS, ScalarGrid
from refold.tensors.codecs.ggml import from_blocks
from refold.tensors.codecs.ggml.decoding import decode_blocks
from refold.tensors.codecs.ggml.formats import format_of
from refold.tensors.codecs.ggml.meanings import Halves, Integers, Meaning, Signs, Trits
from refold.tensors.codecs.ggml.types import BLOCKS
from refold.tensors.index import Array
from refold.tensors.tensor import Planes, Shape, Tensor

_UNIT = 8  # values whose signs have one parity


def ggml_grid(codec: BlockCodec, cols: int) -> Grid:
    codebook = format_of(codec.name).codebook
    vectors = codebook is not None and codebook.entries.shape[1] > 1
    return (_VectorGrid if vectors else _ScalarGrid)(codec, cols)


class _GgmlGrid(Grid):
    """Where a block has sub-scales, ggml's encoder chooses the scale that they are multiples of."""

    def __init__(self, codec: BlockCodec, cols: int) -> None:
        self.form = form = format_of(codec.name)
        groups = form.fields.get("subscales", form.fields["scales"]).count
        super().__init__(codec, cols, form.values, form.values // groups)

    @property
    def planes(self) -> Mapping[str, Plane]:
        return {BLOCKS: Plane(U8, (1, self.block), self.form.size)}

    def blank_fields(self, rows: int) -> Fields:
        blocks = self.cols // self.block
        counts = {name: field.count * blocks for name, field in self.form.fields.items()}
        return {name: np.zeros((count, rows), np.float32) for name, count in counts.items()}

    def start_block(self, fields: Fields, number: int, aim: Array, weights: Array) -> None:
        if "subscales" not in fields:
            return
        weights = weights / weights.mean()
        blocks = self.codec.encode_weighted(np.ascontiguousarray(aim.T), BLOCKS, weights)
        for name, field in self.form.fields.items():
            if name not in ("codes", "signs"):
                fields[name][number * field.count :][: field.count] = field.read(blocks).T

    def pack(self, fields: Fields) -> dict[str, Array]:
        rows = fields["scales"].shape[1]
        blocks = np.zeros((rows * self.cols // self.block, self.form.size), np.uint8)
        for name, field in self.form.fields.items():
            field.mover.put(field.meaning.raw(fields[name].T.reshape(-1, field.count)), blocks)
        return {BLOCKS: blocks.reshape(rows, -1)}

    def tensor(self, shape: Shape, planes: Planes) -> Tensor:
        return from_blocks(planes[BLOCKS], shape, self.codec)

    def decode(self, planes: Mapping[str, Array]) -> Array:
        blocks = planes[BLOCKS].reshape(-1, self.form.size)
        return decode_blocks(self.codec.name, blocks, F32.dtype).reshape(-1, self.cols)


def _whole_numbers(meaning: Meaning) -> range:
    if isinstance(meaning, Integers):
        return range(meaning.low, meaning.high + 1, meaning.step)
    if isinstance(meaning, Signs | Trits):
        return range(-1, 2, 2 if isinstance(meaning, Signs) else 1)
    return range(-127, 128)  # ggml's products of bytes go wrong on -128


class _ScalarGrid(_GgmlGrid, ScalarGrid):
    def __init__(self, codec: BlockCodec, cols: int) -> None:
        super().__init__(codec, cols)
        fields, codebook = self.form.fields, self.form.codebook
        levels = np.array(_whole_numbers(fields["codes"].meaning))
        self._codes = None
        if codebook:
            levels, self._codes = np.unique(codebook.entries[:, 0], return_index=True)
        self.levels = tuple(map(float, levels))
        self.has_offsets = "offsets" in fields
        self.signed_scales = isinstance(fields["scales"].meaning, Halves)

    def blank_fields(self, rows: int) -> Fields:
        fields = super().blank_fields(rows)
        return fields | {LEVELS: fields["codes"]}

    def storable(
        self, fields: Fields, number: int, scales: Array, offsets: Array
    ) -> tuple[Fields, Array, Array]:
        stored: Fields = {}

        def nearest(name: str, values: Array) -> Array:
            if (multiples := f"sub{name}") not in fields:
                meaning = self.form.fields[name].meaning
                stored[name] = meaning.values(meaning.raw(values))
                return stored[name]
            step = fields[name][number * self.group // self.block]
            allowed = _whole_numbers(self.form.fields[multiples].meaning)
            counts = np.rint(values * np.where(step != 0, 1 / step, 0))
            stored[multiples] = counts.clip(allowed[0], allowed[-1])
            stored[multiples][0] = fields[multiples][number]  # the encoder's choice
            return np.asarray(stored[multiples] * step)

        scales = nearest("scales", scales)
        return stored, scales, nearest("offsets", offsets) if self.has_offsets else offsets

    def pack(self, fields: Fields) -> dict[str, Array]:
        if self._codes is not None:
            fields = fields | {"codes": self._codes[np.searchsorted(self.levels, fields[LEVELS])]}
        return super().pack(fields)


class _VectorGrid(_GgmlGrid):
    """A code picks four or eight sizes from a codebook. Errors are fed back between units."""

    unit = _UNIT

    def __init__(self, codec: BlockCodec, cols: int) -> None:
        super().__init__(codec, cols)
        assert self.form.codebook
        self._entries = self.form.codebook.entries

    def round_group(self, fields: Fields, columns: Array, aim: Array, factor: Array) -> Array:
        number, rows = int(columns[0]) // self.group, aim.shape[1]
        allowed = _whole_numbers(self.form.fields["subscales"].meaning)
        moves = np.array([[0], [-allowed.step], [allowed.step]], np.float32)
        multiples = (fields["subscales"][number] + moves).clip(allowed[0], allowed[-1])
        scales = (multiples * fields["scales"][number * self.group // self.block]).ravel()
        aims = np.tile(aim, len(moves))  # the candidates lie side by side, as further rows
        values, cost, units = np.empty_like(aims), np.zeros(len(scales), np.float32), []
        for start in reversed(range(0, self.group, _UNIT)):
            own, later = slice(start, start + _UNIT), slice(start + _UNIT, None)
            gains = factor[later, own] @ np.linalg.inv(factor[own, own])
            target = aims[own] + gains.T @ (aims[later] - values[later])
            shift = np.tile(self._shift(fields, int(columns[start])), len(moves))
            steps = target * np.where(scales != 0, 1 / scales, 0) - shift
            found, levels = self._nearest(steps, np.square(factor[own, own]).sum(axis=1))
            values[own] = (levels + shift) * scales
            cost += np.square(factor[own, own].T @ (target - values[own])).sum(axis=0)
            units.append((int(columns[start]) // _UNIT, found))
        choice = cost.reshape(-1, rows).argmin(axis=0)
        keep_choice(fields, number, {"subscales": multiples}, choice)
        chosen = choice * rows + np.arange(rows)
        for unit, found in units:
            for name, numbers in found.items():
                fields[name][unit * len(numbers) :][: len(numbers)] = numbers[:, chosen]
        return values[:, chosen]

    def _shift(self, fields: Fields, column: int) -> Array:
        """Return what IQ1 adds to the levels of a column, as the encoder chose it."""
        if "deltas" not in fields:
            return np.zeros(fields["scales"].shape[1], np.float32)
        return np.asarray(fields["deltas"][column * len(fields["deltas"]) // self.cols] / 8)

    def _nearest(self, steps: Array, weights: Array) -> tuple[Fields, Array]:
        """Return the codes and signs of one unit, and the levels that they stand for."""
        found, entries = {}, self._entries
        signs = np.ones_like(steps)
        if field := self.form.fields.get("signs"):
            signs[steps < 0] = -1
            if isinstance(field.meaning, Signs) and field.meaning.even:
                cheapest = (weights[:, None] * np.abs(steps)).argmin(axis=0)
                signs[cheapest, np.arange(len(cheapest))] *= signs.prod(axis=0)
            found["signs"] = signs
        width, codes = entries.shape[1], []
        for sizes, shares in zip(
            (steps * signs).reshape(-1, width, steps.shape[1]),
            (weights / weights.max()).reshape(-1, width),
            strict=True,
        ):
            # The square of the distance to each entry, less a constant, as one matrix product.
            terms = np.vstack([-2 * (entries * shares).T, np.square(entries) @ shares])
            points = np.vstack([sizes, np.ones_like(sizes[0])]).T
            batches = np.array_split(points, -(-len(points) * len(entries) // 2**16))
            codes.append(np.concatenate([(batch @ terms).argmin(axis=1) for batch in batches]))
        found["codes"] = np.array(codes)
        return found, np.vstack([entries[each].T for each in codes]) * signs
