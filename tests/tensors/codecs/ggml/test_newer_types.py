"""Q2_0 and F8_E4M3, which only the newer llama.cpp knows. It judges them in the slow tier."""

import ctypes
import struct

import ml_dtypes
import numpy as np
import pytest

import refold
from refold.basics.errors import RefoldError
from refold.tensors.codec import F8_E4M3
from refold.tensors.codecs import ggml
from tests.families.newer import library
from tests.support import oracles
from tests.tensors.codecs.ggml.blocks import tensor_of

NAME = "blk.0.ffn_up.weight"
IDS = {"Q2_0": 42, "F8_E4M3": 43}
# Codes go lowest bits first, so 0xE4 holds 0, 1, 2 and 3. The scales are 0.5 and -2.
_Q2_0 = b"\x00\x38" + b"\xe4" * 16 + b"\x00\xc0" + b"\x1b" * 16
EXAMPLES = {
    "Q2_0": (_Q2_0 * 2, [-0.5, 0, 0.5, 1] * 16 + [-4, -2, 0, 2] * 16),
    "F8_E4M3": (bytes([0x01, 0x38, 0x7E, 0xC4]) * 64, [2**-9, 1, 448, -3] * 32),
}


def write_gguf(path, name):
    """Write one matrix of two rows of 128 values."""
    header = b"GGUF" + struct.pack("<IQQQ", 3, 1, 0, len(NAME)) + NAME.encode()
    header += struct.pack("<IQQIQ", 2, 128, 2, IDS[name], 0)
    data = EXAMPLES[name][0]
    path.write_bytes(header + bytes(-len(header) % 32) + data + bytes(-len(data) % 32))
    return path


@pytest.mark.parametrize("name", IDS)
def test_a_file_is_decoded_copied_and_requantized(name, tmp_path):
    source, expected = write_gguf(tmp_path / "source.gguf", name), [EXAMPLES[name][1]] * 2
    np.testing.assert_array_equal(refold.open(source)[NAME], expected)
    refold.convert(source, tmp_path / "copy.gguf", verify=True)
    assert (tmp_path / "copy.gguf").read_bytes() == source.read_bytes()
    refold.convert(source, tmp_path / "floats.gguf", dtype="bf16", verify=True)
    floats = refold.open(tmp_path / "floats.gguf")[NAME]
    assert floats.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(np.asarray(floats, np.float32), expected)
    refold.convert(source, tmp_path / "q8_0.gguf", quant="q8_0", verify=True)
    assert refold.open(tmp_path / "q8_0.gguf")[NAME].packed.shape == (2, 4 * 34)
    assert refold.diff(tmp_path / "floats.gguf", source).passed


@pytest.mark.parametrize("name", IDS)
def test_the_codebook_layout_keeps_the_values(name, tmp_path):
    source = write_gguf(tmp_path / "source.gguf", name)
    refold.convert(source, tmp_path / "student", to="codebook")
    refold.convert(tmp_path / "student", tmp_path / "again.gguf")
    again = np.asarray(refold.open(tmp_path / "again.gguf")[NAME], np.float32)
    np.testing.assert_array_equal(again, [EXAMPLES[name][1]] * 2)
    assert ((tmp_path / "again.gguf").read_bytes() == source.read_bytes()) == (name == "Q2_0")


@pytest.mark.parametrize("name", IDS)
def test_a_precision_map_cannot_ask_for_them(name, tmp_path):
    refold.convert(write_gguf(tmp_path / "source.gguf", name), tmp_path / "a.gguf", dtype="f32")
    (tmp_path / "map.yaml").write_text(f"version: 1\nrules: [{{type: {name.lower()}}}]")
    with pytest.raises(RefoldError, match=f"keep {name} blocks but cannot make them"):
        refold.convert(tmp_path / "a.gguf", tmp_path / "b.gguf", precision=tmp_path / "map.yaml")


def test_plain_fp8_codes_do_not_become_a_type_that_older_builds_refuse():
    assert ggml.type_id(F8_E4M3) is None


@pytest.fixture(scope="module")
def newer_ggml():
    return ctypes.CDLL(str(oracles.file(library.JUDGE.with_name("libggml-base.so"))))


@pytest.mark.slow
@pytest.mark.parametrize("name", IDS)
def test_any_bytes_decode_as_in_ggml(name, newer_ggml):
    newer_ggml.ggml_type_name.restype = ctypes.c_char_p
    assert newer_ggml.ggml_type_name(IDS[name]).decode().upper() == name
    values, size = newer_ggml.ggml_blck_size(IDS[name]), newer_ggml.ggml_type_size(IDS[name])
    assert ggml.block_size(ggml.codec_of(IDS[name])) == (values, size)
    blocks = np.random.default_rng(0).integers(0, 256, (7, 3000 * size), np.uint8)
    expected = np.empty((7, 3000 * values), np.float32)
    decode = getattr(newer_ggml, f"dequantize_row_{name.lower()}")
    decode(blocks.ctypes, expected.ctypes, ctypes.c_int64(expected.size))
    actual, numbers = tensor_of(name, blocks).array(), ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), ~numbers)
    assert actual[numbers].tobytes() == expected[numbers].tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", IDS)
def test_the_error_bound_holds_for_ggmls_encoder(name, newer_ggml):
    x = np.random.default_rng(0).normal(0, 20, (16, 512)).astype(np.float32)
    codec = ggml.codec_named(name)
    values, size = ggml.block_size(codec)
    blocks = np.empty((16, 512 // values * size), np.uint8)
    encode = getattr(newer_ggml, f"quantize_row_{name.lower()}_ref")
    encode(x.ctypes, blocks.ctypes, ctypes.c_int64(x.size))
    error = np.linalg.norm(tensor_of(name, blocks).array() - x) / np.linalg.norm(x)
    assert 1.1 * error < codec.error < min(2.5 * error, 1)
