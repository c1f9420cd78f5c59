"""The container against gguf-py's writer, llama-gguf-split and real files."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import refold
from refold.containers.gguf.reader import read_file
from refold.containers.gguf.values import Kind, Value
from refold.storage.blob import Blob
from tests.layouts.gguf.home_made import finish, gguf
from tests.support import cli, llama_cpp

SCALARS = {
    "uint8": 200,
    "int8": -100,
    "uint16": 60000,
    "int16": -30000,
    "uint32": 2**32 - 1,
    "int32": -(2**31),
    "uint64": 2**64 - 1,
    "int64": -(2**63),
    "float32": 0.15625,
    "float64": 0.1,
    "bool": True,
    "string": "né 世界",
}
WORDS = [f"word {n}" * (n % 7) for n in range(6000)]  # several times the first read of a header
MATRIX = np.random.default_rng(0).normal(size=(5, 64)).astype(np.float32)


def write_sample(path, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "novel", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, value in SCALARS.items():
        kind = gguf.GGUFValueType[name.upper()]
        writer.add_key_value(f"one.{name}", value, kind)
        writer.add_key_value(f"many.{name}", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_array("words", WORDS)
    writer.add_tensor("z.weight", MATRIX)
    writer.add_tensor("a.counts", np.arange(3, dtype=np.int16))
    writer.add_tensor("m.weight", np.arange(42, dtype=np.float16).reshape(2, 3, 7))
    q8 = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("q.weight", gguf.quants.quantize(MATRIX, q8), raw_dtype=q8)
    writer.add_tensor("z.bias", MATRIX[0, :5].copy())
    finish(writer)
    return path


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return write_sample(tmp_path_factory.mktemp("sample") / "sample.gguf")


def test_every_type_of_value_is_read_and_made(sample):
    metadata = read_file(Blob.holding(sample.read_bytes())).metadata
    for name, value in SCALARS.items():
        kind = Kind(gguf.GGUFValueType[name.upper()])
        assert metadata[f"one.{name}"].plain == value
        assert metadata[f"many.{name}"].plain == [value] * 3
        assert metadata[f"one.{name}"] == Value.of(kind, value)
        assert metadata[f"many.{name}"] == Value.array(kind, [value] * 3)
    assert metadata["nested"].plain == [[1, 2], [3]]
    assert metadata["words"].plain == WORDS


@pytest.mark.parametrize(("version", "alignment"), [(3, None), (2, 8), (3, 256)])
def test_a_copy_is_the_same_file(tmp_path, version, alignment):
    source = write_sample(tmp_path / "a.gguf", alignment)
    source.write_bytes(b"GGUF" + struct.pack("<I", version) + source.read_bytes()[8:])
    refold.convert(source, tmp_path / "b.gguf")
    assert (tmp_path / "b.gguf").read_bytes() == source.read_bytes()
    weights = refold.open(source)
    np.testing.assert_array_equal(weights["z.weight"], MATRIX)
    np.testing.assert_array_equal(weights["m.weight"], np.arange(42).reshape(2, 3, 7))


def test_an_unknown_architecture_is_cast_but_not_translated(sample, tmp_path):
    refold.convert(sample, tmp_path / "b.gguf", dtype="f16", set={"one.uint8": 7, "words": None})
    types = {name: t[0] for name, t in llama_cpp.tensors(tmp_path / "b.gguf").items()}
    assert (types["q.weight"], types["z.bias"], types["a.counts"]) == ("F16", "F32", "I16")
    metadata = llama_cpp.metadata(tmp_path / "b.gguf")
    assert metadata["one.uint8"] == (["UINT8"], 7)
    assert "words" not in metadata
    with pytest.raises(refold.RefoldError, match="novel"):
        refold.convert(sample, tmp_path / "hf")
    with pytest.raises(refold.RefoldError, match=r"one\.uint8 cannot be 300"):
        refold.convert(sample, tmp_path / "c.gguf", set={"one.uint8": 300})


def test_gguf_pys_parts_are_one_file_from_any_of_them(sample, tmp_path):
    write_sample(tmp_path / "set.gguf", split_max_tensors=2)
    for source in (tmp_path / "set-00002-of-00003.gguf", tmp_path):
        refold.convert(source, sample.with_name("joined.gguf"), force=True)
        assert sample.with_name("joined.gguf").read_bytes() == sample.read_bytes()
    (tmp_path / "set-00003-of-00003.gguf").unlink()
    with pytest.raises(refold.RefoldError, match=r"set-00003-of-00003\.gguf is missing"):
        refold.open(tmp_path)


def test_our_parts_are_merged_by_llama_cpp(tiny, tmp_path):
    refold.convert(tiny("llama"), tmp_path / "whole.gguf")
    report = refold.convert(tiny("llama"), tmp_path / "m.gguf", max_shard_size="150KB")
    names = [f"m-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    assert [file["name"] for file in report.files] == names
    llama_cpp.run("llama-gguf-split", "--merge", tmp_path / names[0], tmp_path / "merged.gguf")
    llama_cpp.assert_same_tensors(tmp_path / "merged.gguf", tmp_path / "whole.gguf")
    assert refold.diff(tmp_path / "merged.gguf", tmp_path / names[2]).verdict == "identical"


def test_real_files_open_and_copy(real, tmp_path):
    dummy = real / "binary/gguf-dummy"
    expected = {t.name: t.data for t in gguf.GGUFReader(dummy / "dummy.gguf").tensors}
    for name in ("dummy.gguf", "dummy-00001-of-00002.gguf", "dummy-00002-of-00002.gguf"):
        weights = refold.open(dummy / name)
        assert list(weights) == list(expected)
        for key, values in expected.items():
            np.testing.assert_array_equal(weights[key], values)
    llama = real / "binary/gguf-llama-2-tiny-random"
    assert cli.run("inspect", llama, "--json").json["family"] == "llama"
    for source in (dummy / "dummy.gguf", llama / "llama-2-tiny-random.gguf"):
        refold.convert(source, tmp_path / source.name)
        assert (tmp_path / source.name).read_bytes() == source.read_bytes()
    with pytest.raises(refold.RefoldError, match="several GGUFs"):
        refold.open(dummy)


def _header(*body, tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + b"".join(body) + bytes(256)


def _text(data):
    return struct.pack("<Q", len(data)) + data


def _entry(name, size, kind=0, offset=0):
    return _text(name) + struct.pack("<IQIQ", 1, size, kind, offset)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"ggjt" + bytes(40), "not a GGUF"),
        (_header(version=1), "version 1"),
        (_header(version=3 << 24), "big-endian"),
        (_header(tensors=2**60), "claims"),
        (_header(struct.pack("<Q", 2**63), keys=1), "cut short"),
        (_header(_text(b"k"), struct.pack("<IIQ", 9, 8, 2**62), keys=1), "cut short"),
        (_header(_text(b"k"), struct.pack("<IIQQ", 9, 8, 2, 2**64 - 1), keys=1), "cut short"),
        (_header(_text(b"k"), struct.pack("<I", 13), keys=1), "unknown type 13"),
        (_header(_text(b"k"), b"\t\0\0\0", struct.pack("<IQ", 9, 1) * 99, keys=1), "nested"),
        (_header(_text(b"\xff"), keys=1), "not text"),
        (_header(_text(b"general.alignment"), struct.pack("<II", 4, 0), keys=1), "power of two"),
        (_header(_entry(b"t", 4), _entry(b"t", 4, 0, 32), tensors=2), "twice"),
        (_header(_entry(b"t", 16), _entry(b"u", 4, 0, 32), tensors=2), "overlap"),
        (_header(_entry(b"t", 4000), tensors=1), "truncated"),
        (_header(_entry(b"t", 33, 8), tensors=1), "whole Q8_0 blocks"),
        (_header(_text(b"t"), struct.pack("<IIQ", 0, 43, 0), tensors=1), "not whole"),
        (_header(_entry(b"t", 32, 999), tensors=1), "type 999"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(tmp_path, data, cause):
    (tmp_path / "bad.gguf").write_bytes(data)
    with pytest.raises(refold.RefoldError, match=rf"bad\.gguf.*{cause}"):
        refold.open(tmp_path / "bad.gguf")


@given(st.data())
def test_a_cut_anywhere_before_the_last_padding_is_an_error(sample, data):
    whole = sample.read_bytes()
    with pytest.raises(refold.RefoldError):
        read_file(Blob.holding(whole[: data.draw(st.integers(0, len(whole) - 32))]))
