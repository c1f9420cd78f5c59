"""Whether each code of a quantized tensor is the one that rounding its source gives."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from refold.compare.finding import Finding
from refold.compare.grids import Coded, Grid, coded_tile, compensated_beyond, refits_scales
from refold.compare.pair import Pair
from refold.compare.sums import Measure
from refold.tensors.arrays import cast
from refold.tensors.codec import BF16, F16, F32, Codec
from refold.tensors.codecs.ggml.types import BLOCKS, BY_NAME, GgmlCodec, block_size
from refold.tensors.index import Array, simplify_index
from refold.tensors.tensor import Tensor

# What was shown of a tensor that passes, from the most to the least.
Evidence = Literal["equal", "rounded", "quantized", "within_error", "same_type"]

_Q8_0 = BY_NAME["Q8_0"]
_HALF_UNDERFLOW = 2.0**-25
_FEW_CHANGES = 0.05  # two runs of one quantizer, rather than two quantizers
_SAMPLE = 4096  # values that show which quantizer was used


class Slack(NamedTuple):
    """How far beyond half a step a right code may be from its value."""

    of_value: float
    of_offset: float
    amount: float
    noise: float  # the part of `amount` that the source's own quantization makes

    @staticmethod
    def of(grid: Grid, noise: float) -> "Slack":
        """Either side may have gone through BF16 or F16, so their rounding is allowed for."""
        underflow = grid.scale_underflow * max(map(abs, grid.ends)) + 2 * _HALF_UNDERFLOW
        of_value = BF16.error + 2 * F16.error + grid.scale_error
        return Slack(of_value, 3 * grid.scale_error, underflow + noise, noise)


class Tile(NamedTuple):
    """The same rows and columns of a source, as values, and of its quantized copy."""

    source: Array
    tensor: Tensor
    rows: range
    cols: range
    noise: float  # how far `source` may be from what was quantized


def judge_rounding(measure: Measure, tile: Tile, suspects: Array, wild: Array) -> None:
    """Count in `measure` the codes that rounding does not give.

    Only the rows `suspects` can have a code that is not the nearest. The rows `wild` have a value
    that is far off even so.
    """
    codec = tile.tensor.codec
    if len(suspects):
        coded = coded_tile(tile.tensor, tile.rows, tile.cols)
        if coded is None:
            return
        values = cast(tile.source, F32.dtype)
        refits = refits_scales(codec) and not _is_plain(tile, wild)
        counts = _count_misrounded(values, suspects, coded, tile.noise, refits=refits)
        if counts[0] and isinstance(codec, GgmlCodec) and codec != _Q8_0:
            # llama-quantize is often given a Q8_0 file to start from.
            values = _requantize(values, _Q8_0)
            again = _count_misrounded(values, suspects, coded, tile.noise, refits=refits)
            counts = counts if again[0] else again
        measure.misrounded, first, measure.refitted = counts
        measure.first_misrounded = divmod(first, len(tile.cols)) if measure.misrounded else None
    measure.judged = tile.source.size
    if len(wild) and not measure.misrounded and _is_plain(tile, wild):
        _judge_clipping(measure, tile, wild)


def _count_misrounded(
    values: Array, rows: Array, coded: Coded, noise: float, *, refits: bool
) -> tuple[int, int, int]:
    from refold.compare.rounding_kernels import count_misrounded

    offsets = np.zeros_like(coded.scales) if coded.offsets is None else coded.offsets
    slack, bounds = np.array(Slack.of(coded.grid, noise), np.float32), coded.grid.bounds
    return count_misrounded(
        values, rows, coded.codes, coded.scales, offsets, bounds, coded.group, slack, refits
    )


def _requantize(values: Array, codec: Codec) -> Array:
    assert isinstance(codec, GgmlCodec)
    blocks = codec.encode(np.nan_to_num(values, posinf=0, neginf=0), BLOCKS)
    return codec.decode({BLOCKS: blocks}, values.shape, F32.dtype)


def _three_ways(tile: Tile, chosen: Array) -> tuple[Array, Array, Array]:
    """Return some rows as in the source, as stored, and as the plain encoder would store them."""
    values = cast(tile.source[chosen], F32.dtype)
    stored = tile.tensor.read(simplify_index(chosen + tile.rows.start), tile.cols, F32.dtype)
    return values, stored, _requantize(values, tile.tensor.codec)


def _is_plain(tile: Tile, wild: Array) -> bool:
    """Return whether ggml's encoder made this tile with no matrix, going by a few rows."""
    codec = tile.tensor.codec
    if not isinstance(codec, GgmlCodec) or not codec.encodable:
        return False
    if not codec.uses_importance:
        return True
    calm = np.setdiff1d(np.arange(len(tile.rows)), wild)
    sample = (calm if len(calm) else wild)[: -(-_SAMPLE // len(tile.cols))]
    values, stored, ours = _three_ways(tile, sample)
    # Zeros, and values that lie on a grid already, come out the same from any quantizer.
    telling = (np.abs(ours - values) > 4 * BF16.error * np.abs(values)) & (ours != 0)
    return bool(telling.sum() > _SAMPLE // 32 and (ours == stored)[telling].mean() > 0.4)


def _judge_clipping(measure: Measure, tile: Tile, wild: Array) -> None:
    """Count the values that are much further off than the plain encoder leaves any of their block.

    Such are a lost outlier and a block of zeros, whose codes may all be the nearest.
    """
    values, stored, ours = _three_ways(tile, wild)
    width = block_size(tile.tensor.codec)[0]
    usual = np.abs(ours - values).reshape(len(wild), -1, width).max(axis=2).repeat(width, axis=1)
    off = np.abs(stored - values) > 4 * (usual + tile.noise) + 256 * _HALF_UNDERFLOW
    off &= np.abs(stored - values) > 4 * BF16.error * np.abs(values)
    if off.any():
        row, col = divmod(int(off.argmax()), len(tile.cols))
        measure.misrounded, measure.first_misrounded = int(off.sum()), (int(wild[row]), col)


def weigh_evidence(
    pairs: Sequence[Pair], measures: Mapping[str, Measure]
) -> dict[str, Evidence | Finding]:
    """Return what was shown of each pair that is within its types' error, or its fault."""
    counts: dict[Codec, list[int]] = defaultdict(lambda: [0, 0])
    for pair in pairs:
        measure, count = measures[pair.name], counts[_coarser(pair).codec]
        count[:] = count[0] + measure.misrounded, count[1] + measure.judged
    # GPTQ leaves an expert that saw few tokens nearly as rounding would, so a whole type decides.
    compensated = {c for c, (wrong, n) in counts.items() if wrong > compensated_beyond(c) * n}
    return {
        pair.name: _evidence(pair, measures[pair.name], _coarser(pair).codec in compensated)
        for pair in pairs
    }


def _coarser(pair: Pair) -> Tensor:
    return pair.a if pair.tolerance.b_is_finer else pair.b


def _evidence(pair: Pair, measure: Measure, compensated: bool) -> Evidence | Finding:
    tolerance, codec = pair.tolerance, _coarser(pair).codec
    if measure.equal:
        return "equal"
    if pair.a.codec == pair.b.codec and tolerance.source_noise is None:
        if measure.wild and measure.unequal < _FEW_CHANGES * measure.count:
            few = f"{measure.unequal:,} of {measure.count:,} differ"
            return Finding("values", f"{few}, some by more than {codec.name} rounds")
        return "same_type"
    if not tolerance.quantized:
        return "rounded"
    if (place := measure.first_misrounded) and tolerance.must_round and not compensated:
        return Finding(
            "values",
            f"not the {codec.name} of {'B' if tolerance.b_is_finer else 'A'}, though within its "
            f"error: {measure.misrounded:,} of {measure.count:,} are not rounded to the nearest, "
            f"first at row {place[0]}, column {place[1]}",
        )
    # A scaled copy keeps the order too. Fitting shrinks values, by about the square of the error.
    trend = -measure.ad - measure.dd if tolerance.b_is_finer else measure.ad
    fitted = not measure.refitted or -2 * measure.dd < trend < measure.dd / 2
    shown = measure.judged == measure.count and not measure.misrounded and fitted
    return "quantized" if shown and not tolerance.source_noise else "within_error"
