"""Every encoder gives libggml-base's bytes."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from refold.basics.errors import RefoldError
from refold.kernels import compiler
from refold.kernels.lanes import from_lanes, get_lane
from refold.kernels.rows import each
from refold.kernels.trace import Processor
from refold.storage.blob import Blob
from refold.storage.local import LocalFile
from refold.tensors.codec import BF16
from refold.tensors.codecs.ggml import block_size, codec_named, to_blocks
from refold.tensors.codecs.ggml.encoders import (
    ENCODABLE,
    NEED_IMPORTANCE,
    USE_IMPORTANCE,
    count_overflows,
    encode_blocks,
    iq1,
    kernels,
    point_search,
)
from refold.tensors.codecs.ggml.mxfp4 import GGML_MXFP4
from refold.tensors.codecs.mxfp4 import MXFP4
from refold.tensors.leaves import InMemory, Stored
from refold.tensors.packed import encode
from tests.support import libggml
from tests.tensors.codecs.ggml.blocks import tensor_of
from tests.tensors.codecs.ggml.matrices import (
    CASES,
    COLS,
    bf16_weights,
    halfway,
    importances,
    made,
    tiny_to_huge,
    weights,
)

GRID_TYPES = [name for name in ENCODABLE if name.startswith(("IQ1", "IQ2", "IQ3"))]


def importances_for(name, cols):
    unweighted = [] if name in NEED_IMPORTANCE else [None]
    return [*(importances(cols) if name in USE_IMPORTANCE else ()), *unweighted]


def stored_as_bf16(values, folder):
    (folder / "values").write_bytes(values.astype(BF16.dtype).tobytes())
    return Stored(Blob.of(LocalFile(folder / "values")), values.shape, BF16)


def decoded(name, encoded):
    with np.errstate(all="ignore"):
        return quants.dequantize(encoded, GGMLQuantizationType[name])


@pytest.mark.parametrize("name", ENCODABLE)
def test_bytes_equal_ggmls(name):
    for number, importance in enumerate(importances_for(name, COLS)):
        for case in CASES:
            values = made(case)
            if importance is not None or name.startswith("IQ"):  # ggml is slow at these
                values = values[number :: 7 if name in GRID_TYPES else 3].copy()
            if name in GRID_TYPES:  # ggml aborts when an error overflows
                values = values[np.abs(values).max(axis=1) < 1e10]
            if len(values):
                expected = libggml.quantize(name, values, importance)
                wrong = (encode_blocks(name, values, importance) != expected).any(axis=1)
                assert not wrong.any(), (case.__name__, number, np.flatnonzero(wrong))


@pytest.mark.parametrize("name", ENCODABLE)
def test_any_number_of_blocks(name):
    """The kernels take a fixed number of blocks at once, from any place in a row."""
    block = block_size(codec_named(name))[0]
    values = made(weights).ravel()
    for rows, blocks in ((1, 1), (1, 15), (2, 8), (17, 1), (7, 9), (3, 19)):
        matrix = values[: rows * blocks * block].reshape(rows, -1)
        importance = importances_for(name, blocks * block)[0]
        expected = libggml.quantize(name, matrix, importance)
        assert np.array_equal(encode_blocks(name, matrix, importance), expected)


@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "IQ4_XS", "IQ3_S", "IQ2_XS", "IQ1_S"])
@pytest.mark.parametrize("processor", [Processor("generic"), Processor("haswell", "+avx2")])
def test_bytes_are_the_same_on_other_processors(name, processor, monkeypatch):
    if processor.permute_width > compiler.host().permute_width:
        pytest.skip("This processor cannot run that code.")
    values, importance = made(bf16_weights)[:100], importances_for(name, COLS)[0]
    expected = libggml.quantize(name, values, importance)
    monkeypatch.setattr(compiler, "host", lambda: processor)
    assert np.array_equal(encode_blocks(name, values, importance), expected)


@pytest.mark.parametrize("name", ["IQ3_XXS", "IQ2_S"])
def test_bytes_are_the_same_with_the_batches_of_avx512(name, monkeypatch):
    """Its one instruction is spelled out, so that any processor can run the code."""

    def permute(table, places):
        return from_lanes([get_lane(table, get_lane(places, lane) & 15) for lane in range(16)])

    monkeypatch.setattr(Processor, "permute_width", 16)
    monkeypatch.setattr(point_search, "permute", permute)
    monkeypatch.setattr(kernels, "_encode", compiler.kernel(kernels._encode.__wrapped__))  # anew
    values, importance = made(bf16_weights)[:40], importances_for(name, COLS)[0]
    expected = libggml.quantize(name, values, importance)
    assert np.array_equal(encode_blocks(name, values, importance), expected)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_1", "Q6_K"])
def test_stored_bf16_gives_the_bytes_of_its_values(name, tmp_path):
    """It goes to the kernel as it is stored. The second half has values of 2 and more."""
    values, importance = made(bf16_weights)[:37], importances(COLS)[0]
    values[18:] *= 2**12
    for rows in (values[:18], values[18:]):
        packed = encode(stored_as_bf16(rows, tmp_path), codec_named(name), "w", importance[None])
        assert np.array_equal(to_blocks(packed).array(), libggml.quantize(name, rows, importance))


@pytest.mark.parametrize("name", sorted(set(ENCODABLE) - {"MXFP4"}))
def test_overflows_are_the_blocks_that_no_longer_decode(name):
    importance = importances_for(name, COLS)[0]
    encoded = encode_blocks(name, made(tiny_to_huge), importance)
    with np.errstate(all="ignore"):
        lost = np.count_nonzero(~np.isfinite(tensor_of(name, encoded).array()))
    assert count_overflows(name, encoded) == lost > 0
    assert count_overflows(name, encode_blocks(name, made(weights), importance)) == 0


def test_mxfp4_scales_round_up_where_cs_logarithm_does():
    """Each block's peak is one of the 100 floats below a power of two, or that power."""
    powers = (np.float32(2) ** np.arange(-149, 128, dtype=np.float32)).view(np.int32)
    peaks = np.maximum(powers[:, None] - np.arange(101, dtype=np.int32), 0).view(np.float32)
    values = np.pad(peaks.reshape(-1, 1), ((0, 0), (0, 31)))
    assert np.array_equal(encode_blocks("MXFP4", values), libggml.quantize("MXFP4", values))


def test_mxfp4_tensor_is_stored_with_ggmls_rounding():
    values = made(halfway).reshape(11, 16, COLS)
    expected = libggml.quantize("MXFP4", values.reshape(-1, COLS))
    packed = encode(InMemory(values), GGML_MXFP4, "experts")
    assert packed.codec == MXFP4
    assert to_blocks(packed).array().tobytes() == expected.tobytes()
    assert np.array_equal(packed.array().reshape(-1, COLS), decoded("MXFP4", expected))
    assert not np.array_equal(packed.array(), encode(InMemory(values), MXFP4, "experts").array())


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (np.nan, "NaN"),
        (np.inf, "infinity"),
        (-np.inf, "infinity"),
        (1e9, "large"),
        (-1e30, "large"),
    ],
)
def test_value_that_cannot_be_stored_is_refused_by_name(bad, cause, tmp_path):
    values = made(weights)[:4]
    values[3, 77] = bad
    for tensor in (InMemory(values), stored_as_bf16(values, tmp_path)):
        with pytest.raises(RefoldError, match=f"ffn_up.*{cause}"):
            to_blocks(encode(tensor, codec_named("q4_k"), "ffn_up")).array()


@pytest.mark.parametrize("name", ["IQ1_S", "IQ1_M"])
def test_the_order_of_equal_values_does_not_change_the_error(name, monkeypatch):
    """ggml's `qsort` may give them in any order, so turn ours around."""
    values, (importance, _) = made(bf16_weights), importances(COLS)
    expected = libggml.quantize(name, values, importance)
    ranks = iq1._ranks

    def turned(x):
        last = x.count - 1
        backwards = ranks(each(x.count, lambda i: x[last - i]))
        return each(x.count, lambda i: backwards[last - i])

    monkeypatch.setattr(iq1, "_ranks", turned)
    monkeypatch.setattr(kernels, "_encode", compiler.kernel(kernels._encode.__wrapped__))  # anew
    encoded = encode_blocks(name, values, importance)
    assert np.array_equal(encoded, expected) == (name == "IQ1_S")
    ours, theirs = (
        (importance * (decoded(name, blocks) - values) ** 2).sum() for blocks in (encoded, expected)
    )
    assert ours == pytest.approx(theirs, rel=1e-4)
