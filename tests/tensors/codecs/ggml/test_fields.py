"""Blocks as plain arrays, and back."""

import re

import ml_dtypes
import numpy as np
import pytest

from refold.basics.errors import RefoldError
from refold.tensors.codecs import ggml
from refold.tensors.codecs.ggml.arrays import RESPELLED, ROUNDED, pack, unpack
from refold.tensors.codecs.ggml.formats import DESCRIBED, format_of
from refold.tensors.leaves import InMemory
from refold.tensors.tally import counting
from tests.tensors.codecs.ggml.blocks import NAMED_BY_GGUF_PY, dequantize, tensor_of, valid_blocks

SHAPE = (3, 5, 512)


def arrays_of(name, blocks):
    return {key: array.array() for key, array in unpack("w", tensor_of(name, blocks)).items()}


def packed(name, arrays):
    lazy = {key: InMemory(array) for key, array in arrays.items()}
    return ggml.to_blocks(pack("w", lazy, SHAPE, ggml.codec_named(name)))


@pytest.mark.parametrize("name", DESCRIBED)
def test_each_bit_of_a_block_belongs_to_one_field(name):
    form = format_of(name)
    places = np.concatenate([field.mover.places.ravel() for field in form.fields.values()])
    assert sorted(places) == list(range(8 * form.size))


@pytest.mark.parametrize("name", NAMED_BY_GGUF_PY)
def test_packing_gives_back_the_bytes_from_any_type_of_array(name):
    blocks = valid_blocks(name, SHAPE)
    with counting() as tally:
        arrays = arrays_of(name, blocks)
        for dtype in (None, np.int64, np.float64):
            retyped = {
                k: a.astype(dtype or a.dtype) if a.dtype.kind == "i" else a
                for k, a in arrays.items()
            }
            np.testing.assert_array_equal(packed(name, retyped).array(), blocks)
    assert not tally
    part = packed(name, arrays).read(np.array([9, 1]), range(30, 70), np.dtype(np.uint8))
    np.testing.assert_array_equal(part, blocks.reshape(15, -1)[[9, 1], 30:70])


@pytest.mark.parametrize("name", NAMED_BY_GGUF_PY)
def test_an_edit_to_any_field_changes_only_its_block(name):
    blocks, form = valid_blocks(name, SHAPE), format_of(name)
    arrays, other = arrays_of(name, blocks), arrays_of(name, valid_blocks(name, SHAPE, seed=1))
    for key, field in form.fields.items():
        edited = arrays[key].copy()
        edited[1, 2, field.count : 2 * field.count] = other[key][0, 0, : field.count]
        result = packed(name, arrays | {key: edited}).array()
        changed = np.argwhere(result != blocks) // [1, 1, form.size]
        assert np.unique(changed, axis=0).tolist() == [[1, 2, 1]], key
        np.testing.assert_array_equal(arrays_of(name, result)[key], edited)


@pytest.mark.parametrize(
    ("name", "key", "value", "allowed"),
    [
        ("Q4_0", "codes", 8, "-8 to 7"),
        ("Q4_0", "codes", -9, "-8 to 7"),
        ("Q4_K", "codes", 259, "0 to 15"),  # 3, if it were cut to a byte
        ("Q4_K", "codes", 2.5, "whole numbers"),
        ("Q4_K", "codes", np.nan, "whole numbers"),
        ("Q4_K", "suboffsets", 64, "0 to 63"),
        ("Q8_0", "codes", 128, "-128 to 127"),
        ("TQ1_0", "codes", 2, "-1 to 1"),
        ("TQ2_0", "codes", 2, "-1 to 1"),
        ("IQ2_XXS", "codes", 256, "0 to 255"),
        ("IQ2_XXS", "codes", -1, "0 to 255"),
        ("IQ1_S", "codes", 2048, "0 to 2047"),
        ("IQ1_M", "deltas", 0, "-1 and +1"),
        ("IQ3_S", "signs", 0, "-1 and +1"),
        ("IQ3_S", "subscales", 4, "odd numbers from 1 to 31"),
        ("Q6_K", "scales", np.inf, "finite"),
        ("Q4_K", "offsets", np.nan, "finite"),
        ("Q8_0", "scales", 70000.0, "up to 65504"),
        ("MXFP4", "scales", 0.3, "powers of two"),
        ("MXFP4", "scales", np.inf, "powers of two"),
        ("NVFP4", "scales", -1.0, "from 0 to 448"),
    ],
)
def test_what_a_type_cannot_store_is_an_error_with_its_position(name, key, value, allowed):
    arrays = arrays_of(name, valid_blocks(name, SHAPE))
    array = arrays[key] = arrays[key].astype(type(value))
    array[2, 1, -1] = value
    start = re.escape(f"w.{key}[2, 1, {array.shape[-1] - 1}] is {value:g}, which {name} cannot")
    tensor, size = packed(name, arrays), format_of(name).size
    for cols in (range(tensor.cols), range(tensor.cols - size, tensor.cols)):
        with pytest.raises(RefoldError, match=f"{start}.*{re.escape(allowed)}"):
            tensor.read(range(7, 15), cols, np.dtype(np.uint8))


@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ2_XS", "IQ3_XXS"])
def test_signs_flip_only_in_pairs_where_the_eighth_is_implied(name):
    blocks = valid_blocks(name, SHAPE)
    arrays = arrays_of(name, blocks)
    arrays["signs"][0, 4, 17] *= -1
    with pytest.raises(RefoldError, match=r"w.signs\[0, 4, 23\].*even number of -1"):
        packed(name, arrays).array()
    arrays["signs"][0, 4, 23] *= -1
    expected = dequantize(name, blocks)
    expected[0, 4, [17, 23]] *= -1
    np.testing.assert_array_equal(dequantize(name, packed(name, arrays).array()), expected)


def test_an_edited_codebook_is_refused():
    arrays = arrays_of("IQ2_S", valid_blocks("IQ2_S", SHAPE))
    arrays["codebook"][700, 3] += 1
    with pytest.raises(RefoldError, match=r"w.codebook\[700, 3\] was changed"):
        packed("IQ2_S", arrays).array()


def test_scales_are_rounded_to_f16_and_counted():
    arrays = arrays_of("Q8_0", valid_blocks("Q8_0", SHAPE))
    arrays["scales"][1, 1, :3] = 0.1
    arrays["codes"] = arrays["codes"].astype(ml_dtypes.bfloat16)
    with counting() as tally:
        blocks = packed("Q8_0", arrays).array()
    assert tally == {(ROUNDED, "w"): 3}
    assert blocks[1, 1, :2].tobytes() == np.float16(0.1).tobytes()


def test_blocks_that_could_not_return_are_caught_when_unpacked():
    blocks = valid_blocks("TQ2_0", SHAPE)
    blocks[0, 1, 5] |= 3
    with pytest.raises(RefoldError, match=r"w.codes\[0, 1, 5\] is 2"):
        arrays_of("TQ2_0", blocks)
    blocks = valid_blocks("TQ1_0", SHAPE)
    blocks[0, 0, 0] = 1  # the same five digits as 0
    with counting() as tally:
        arrays_of("TQ1_0", blocks)
    assert tally == {(RESPELLED, "w"): 1}
