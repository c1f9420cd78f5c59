"""The type table and the decoders, against gguf-py and libggml."""

import subprocess
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest

from refold.basics.errors import RefoldError
from refold.tensors import ops, views
from refold.tensors.codecs import ggml
from refold.tensors.codecs.mxfp4 import MXFP4
from refold.tensors.leaves import InMemory
from refold.tensors.packed import Packed
from tests.support import libggml, oracles
from tests.tensors.codecs.ggml.blocks import NAMED_BY_GGUF_PY, dequantize, random_blocks, tensor_of

Type = gguf.GGMLQuantizationType
IN_GGUF_PY = [t.name for t in gguf.quants._type_traits if t != Type.BF16]
F32, BF16, F16 = map(np.dtype, (np.float32, ml_dtypes.bfloat16, np.float16))


def assert_same_bits(actual, expected):
    """Which of two NaNs survives a sum is up to the compiler."""
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), ~numbers)
    assert actual[numbers].tobytes() == expected[numbers].tobytes()


@pytest.mark.parametrize("kind", Type, ids=lambda kind: kind.name)
def test_ids_and_sizes_are_those_of_gguf(kind):
    codec = ggml.codec_of(kind.value)
    assert (codec.name, ggml.type_id(codec)) == (kind.name, kind.value)
    assert ggml.codec_named(kind.name.lower()) is codec
    # gguf-py still has the size that Q8_1 had with float32 scales.
    assert ggml.block_size(codec) == (
        (32, 36) if kind == Type.Q8_1 else gguf.GGML_QUANT_SIZES[kind]
    )


def test_unknown_types_are_refused():
    with pytest.raises(RefoldError, match="ggml type 31"):
        ggml.codec_of(31)
    with pytest.raises(RefoldError, match=r"q4_k_m is not a ggml type.*Q4_K"):
        ggml.codec_named("q4_k_m")
    with pytest.raises(RefoldError, match=r"copy Q8_K.*cannot decode"):
        tensor_of("Q8_K", np.zeros((1, 292), np.uint8)).array()


@pytest.mark.parametrize("name", IN_GGUF_PY)
def test_any_bytes_decode_as_in_gguf_py(name):
    blocks = random_blocks(name, (7, 3 * 2048))
    blocks[0] = 0
    blocks[1] &= 0x80  # zeros of both signs
    expected, tensor = dequantize(name, blocks), tensor_of(name, blocks)
    for dtype in (F32, BF16, F16):
        actual = tensor.array(dtype)
        if name == "MXFP4" and dtype == F32:
            assert np.signbit(actual[actual == 0]).any()
        with np.errstate(all="ignore"):
            rounded = expected.astype(dtype)
            if name == "MXFP4":
                actual, rounded = actual + dtype.type(0), rounded + dtype.type(0)
            assert_same_bits(actual, rounded)


def test_a_tensor_of_several_batches_and_any_part_of_it():
    blocks = random_blocks("Q6_K", (3, 301, 768))
    expected, tensor = dequantize("Q6_K", blocks).reshape(-1, 768), tensor_of("Q6_K", blocks)
    assert_same_bits(tensor.array().reshape(-1, 768), expected)
    rows, cols = np.array([900, 2, 2, 417]), range(250, 700, 3)
    assert_same_bits(tensor.read(rows, cols, F32), expected[rows][:, 250:700:3])


def test_q1_0_holds_the_signs_that_ggml_was_given():
    """gguf-py has no decoder for it."""
    values = np.random.default_rng(0).choice([-1, 1], (5, 384)) * np.arange(1, 6)[:, None]
    np.testing.assert_array_equal(
        tensor_of("Q1_0", libggml.quantize("Q1_0", values)).array(), values
    )


def test_mxfp4_is_repacked_without_decoding():
    blocks = random_blocks("MXFP4", (2, 5, 96))
    tensor = tensor_of("MXFP4", blocks)
    assert tensor.codec is MXFP4
    stored = ggml.to_blocks(Packed(tensor.shape, MXFP4, tensor.planes()))
    np.testing.assert_array_equal(stored.array(), blocks)
    part = stored.read(range(3, 8), range(20, 40), np.dtype(np.uint8))
    np.testing.assert_array_equal(part, blocks.reshape(10, -1)[3:8, 20:40])


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_mxfp4_is_transposed_as_codes(dtype, monkeypatch):
    """In several strips, and from the middle of a block."""
    monkeypatch.setattr(views, "_STRIP_BYTES", 2**10)
    blocks = random_blocks("MXFP4", (301, 160))
    turned = ops.transpose(ops.take(tensor_of("MXFP4", blocks), 0, range(2, 301)))
    with np.errstate(all="ignore"):
        expected = dequantize("MXFP4", blocks)[2:].T.astype(dtype)
    for rows in (range(160), range(45, 131), range(1, 160, 2)):
        np.testing.assert_array_equal(turned.read(rows, range(299), dtype), expected[rows])


def test_a_scalar_tensor_is_written_as_it_is():
    tensor = InMemory(np.ones((2, 3), np.float16))
    assert ggml.to_blocks(tensor) is tensor


def test_importing_the_types_loads_no_heavy_package():
    code = "import sys, refold.layouts.codebook.layout;"
    code += "print({'gguf', 'llvmlite'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.fixture(scope="module")
def hard_rows(smollm):
    """The first layers' attention has the heaviest tails."""
    weights = oracles.module("safetensors.torch").load_file(smollm / "model.safetensors")
    names = [f"model.layers.{layer}.self_attn.{p}_proj.weight" for layer in (0, 29) for p in "qvo"]
    return [weights[name][::16, :512].float().numpy() for name in names]


# ggml takes 20 seconds to build the search tables of IQ1 and IQ2.
@pytest.mark.parametrize("name", [n for n in NAMED_BY_GGUF_PY if not n.startswith(("IQ1", "IQ2"))])
def test_the_error_bound_has_a_margin_and_no_more(name, hard_rows):
    gaussian = np.random.default_rng(0).normal(0, 0.02, (16, 512)).astype(np.float32)
    errors = [
        np.linalg.norm(tensor_of(name, libggml.quantize(name, x)).array() - x) / np.linalg.norm(x)
        for x in (gaussian, *hard_rows)
    ]
    assert 1.1 * max(errors) < ggml.codec_named(name).error < min(1.8 * errors[0], 1)
