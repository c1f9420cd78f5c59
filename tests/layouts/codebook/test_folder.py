"""The folder as a format: version 1 keeps opening, and damage is named."""

import json

import numpy as np
import pytest

import refold
from tests.layouts.codebook import students
from tests.support import llama_cpp, oracles
from tests.tensors.codecs.ggml.blocks import dequantize

torch = oracles.module("torch")


@pytest.fixture
def folder(tmp_path):
    """Version 1, spelled out here so that a change to the writer cannot move it."""
    (folder := tmp_path / "student").mkdir()
    file = {"file": "arrays.safetensors"}
    manifest = {
        "format": "refold-codebook",
        "version": 1,
        "gguf": {"version": 3, "padded": True},
        "tensors": {
            "b": {"type": "Q4_1", "shape": [2, 32], **file},
            "a": {"type": "TQ1_0", "group_size": 512, "shape": [3, 512], **file},
            "n": {"type": "F32", "shape": [4], **file},
        },
    }
    metadata = {
        "general.architecture": {"type": "string", "value": "toy"},
        "toy.sizes": {"type": "i32", "value": [3, -1]},
        "toy.rate": {"type": "f32", "base64": "AADAPw=="},
    }
    arrays = {
        "b.codes": (torch.arange(64) % 13).reshape(2, 32).to(torch.int8),
        "b.scales": torch.tensor([[0.5], [0.25]]),
        "b.offsets": torch.tensor([[-1.0], [3.0]]),
        "a.codes": (torch.arange(1536) ** 2 % 7 % 3 - 1).reshape(3, 512).to(torch.int8),
        "a.scales": torch.tensor([[1.0], [2.0], [0.125]]),
        "n": torch.arange(4.0),
    }
    (folder / "codebook.json").write_text(json.dumps(manifest))
    (folder / "metadata.json").write_text(json.dumps(metadata))
    students.safetensors_torch.save_file(arrays, folder / "arrays.safetensors")
    return folder


def test_version_1_opens(folder, tmp_path):
    assert refold.convert(folder, tmp_path / "out.gguf").lossy == []
    arrays, written = students.load(folder), llama_cpp.tensors(tmp_path / "out.gguf")
    assert [(name, kind) for name, (kind, *_) in written.items()] == [
        ("b", "Q4_1"),
        ("a", "TQ1_0"),
        ("n", "F32"),
    ]
    for name in "ab":
        kind, shape, data = written[name]
        expected = arrays[f"{name}.codes"] * arrays[f"{name}.scales"]
        np.testing.assert_array_equal(
            dequantize(kind, np.frombuffer(data, np.uint8).reshape(shape[0], -1)),
            expected + arrays.get(f"{name}.offsets", 0),
        )
    assert list(llama_cpp.metadata(tmp_path / "out.gguf").items())[:3] == [
        ("general.architecture", (["STRING"], "toy")),
        ("toy.sizes", (["ARRAY", "INT32"], [3, -1])),
        ("toy.rate", (["FLOAT32"], 1.5)),
    ]


def test_a_copy_is_written_as_version_1_was(folder, tmp_path):
    refold.convert(folder, tmp_path / "copy", to="codebook")
    ours, theirs = (
        json.loads((f / "codebook.json").read_text()) for f in (tmp_path / "copy", folder)
    )
    assert ours == theirs
    assert refold.diff(folder, tmp_path / "copy", bytes=True).verdict == "identical"


def test_rounding_an_edited_scale_is_reported(folder, tmp_path):
    with students.editing(folder / "arrays.safetensors") as arrays:
        arrays["b.scales"][1] = 0.1
    [note] = refold.convert(folder, tmp_path / "out.gguf").lossy
    assert note.startswith("Rounded") and note.endswith(": b")


def test_a_gguf_left_in_the_folder_does_not_hide_the_arrays(folder, tmp_path):
    refold.convert(folder, tmp_path / "old.gguf")
    inside = (tmp_path / "old.gguf").rename(folder / "old.gguf")
    assert "b.codes" in refold.open(folder) and "b" in refold.open(inside)


def test_another_codebook_json_is_not_ours(tiny, tmp_path):
    refold.convert(tiny("llama"), tmp_path / "hf")
    (tmp_path / "hf" / "codebook.json").write_text("[1, 2]")
    assert refold.convert(tmp_path / "hf", tmp_path / "out", dry_run=True).from_layout == "hf"


GONE = object()


@pytest.mark.parametrize(
    ("file", "path", "value", "message"),
    [
        ("codebook.json", "version", 2, "version 2, which is newer.*Upgrade refold"),
        ("codebook.json", "version", "1", "needs a `version`"),
        ("codebook.json", "format", "other", "not a codebook manifest"),
        ("codebook.json", "gguf/version", 4, "damaged"),
        ("codebook.json", "tensors", [], "damaged"),
        ("codebook.json", "tensors/b", 7, "b is damaged"),
        ("codebook.json", "tensors/b/type", "Q9_9", "Q9_9.*newer"),
        ("codebook.json", "tensors/b/type", "Q4_0", "holds b.offsets"),
        ("codebook.json", "tensors/b/shape", [2, 33], "not whole blocks"),
        ("codebook.json", "tensors/b/shape", [], "not whole blocks"),
        ("codebook.json", "tensors/b/shape", [2, -32], "shape is damaged"),
        ("codebook.json", "tensors/b/file", "../arrays.safetensors", "outside the checkpoint"),
        ("codebook.json", "tensors/b/file", "more.safetensors", "more.safetensors is missing"),
        ("codebook.json", "tensors/b/group_size", 32, "TQ1_0 or TQ2_0 only"),
        ("codebook.json", "tensors/a/group_size", 0, "a count of values"),
        ("codebook.json", "tensors/\ud800", {}, "damaged"),
        ("metadata.json", "toy.sizes/value", [1.5], "toy.sizes needs a GGUF type"),
        ("metadata.json", "toy.sizes/value", [2**40], "toy.sizes needs"),
        ("metadata.json", "toy.sizes/type", "array", "toy.sizes needs"),
        ("metadata.json", "toy.rate/base64", "AADA", "toy.rate needs"),
        ("metadata.json", "toy.rate/base64", "AADAPwAA", "toy.rate needs"),
        ("metadata.json", "toy.rate/value", 1e300, "toy.rate needs"),
        ("metadata.json", "toy.rate/value", [1e300], "toy.rate needs"),
        ("arrays.safetensors", "b.offsets", GONE, "lacks b.offsets"),
        ("arrays.safetensors", "b.momentum", torch.ones(2), "holds b.momentum"),
        ("arrays.safetensors", "b.scales", torch.ones(2), r"shape \[2\].*needs \[2, 1\]"),
        ("arrays.safetensors", "b.codes", torch.ones(2, 32).bool(), "b.codes is BOOL"),
        ("arrays.safetensors", "n", torch.ones(4).half(), "n is F16.*says F32"),
        ("arrays.safetensors", "a.codes", torch.full((3, 512), 2), r"a.codes\[0, 0\] is 2"),
        (
            "arrays.safetensors",
            "a.scales",
            1 / torch.ones(3, 1).triu(-1),
            r"a.scales\[2, 0\] is inf",
        ),
    ],
    ids=lambda value: ascii(value)[:24] if isinstance(value, str) else "",
)
def test_damage_is_named(file, path, value, message, folder, tmp_path):
    *parents, key = path.split("/")
    with students.editing(folder / file) as place:
        for parent in parents:
            place = place[parent]
        if value is GONE:
            del place[key]
        else:
            place[key] = value
    with pytest.raises(refold.RefoldError, match=message):
        refold.convert(folder, tmp_path / "out.gguf")
