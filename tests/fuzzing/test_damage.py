"""Damaged input gets a short diagnosis, and input as people save it works."""

import json
import pickle
import tracemalloc
import zipfile

import pytest

import refold
from refold.containers.documents import read_yaml
from refold.storage.blob import Blob
from tests.support import cli
from tests.support.models import assert_same_bits, config_of, save, tensors, torch

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"
ERROR_PAGE = b"\n<!DOCTYPE html><html><body>403 Forbidden</body></html>"


def safetensors(header, data=bytes(16)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, stop, shape=(2,)):
    return {"dtype": "F32", "shape": shape, "data_offsets": [start, stop]}


def diagnosis(path):
    tracemalloc.start()
    result = cli.run("convert", path, path.parent / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result.status, result.stdout, peak < 64 * 2**20) == (2, "", True)
    assert len(result.stderr.splitlines()) <= 3
    return result.stderr


@pytest.mark.parametrize("name", ["model.safetensors", "model.bin", "model.gguf", "model.nemo"])
@pytest.mark.parametrize(
    ("data", "cause"), [(LFS_POINTER, "git lfs pull"), (ERROR_PAGE, "HTML page"), (b"", "empty")]
)
def test_what_a_failed_download_leaves(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    assert cause in diagnosis(tmp_path / name)


@pytest.mark.parametrize("options", [{}, {"container": "torch"}, {"to": "gguf"}, {"to": "mlc"}])
def test_a_truncated_file(tiny, tmp_path, options):
    refold.convert(tiny("llama"), tmp_path / "source", **options)
    largest = max(tmp_path.rglob("*"), key=lambda file: file.is_file() and file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-100])
    message = diagnosis(tmp_path / "source")
    assert ("truncated" in message, largest.name in message) == (True, True), message


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (safetensors({"a": entry(0, 8), "b": entry(4, 12)}), "a and b overlap"),
        (safetensors({"a": entry(64, 72)}), "truncated"),
        (safetensors({"a": entry(-8, 0)}), "do not fit"),
        (safetensors({"a": entry(0, 12)}), "do not fit"),
        (safetensors({"a": entry(0, 8, [2**40, 2**40])}), "shape is damaged"),
        (b"\xff" * 8 + b"{}", "the limit is"),
        (safetensors(b'{"a":' + b"[" * 10**5 + b"]" * 10**5 + b"}"), "nested deeper"),
        (safetensors({}), "no tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_header(tmp_path, data, cause):
    (tmp_path / "model.safetensors").write_bytes(data)
    assert cause in diagnosis(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    "path", ["../outside.safetensors", "/etc/hostname", "a\\..\\..\\b", "C:/b"]
)
def test_an_index_cannot_lead_outside_its_folder(tmp_path, path):
    (tmp_path / "outside.safetensors").write_bytes(safetensors({"a": entry(0, 8)}))
    (tmp_path / "source").mkdir()
    index = json.dumps({"weight_map": {"a": path}})
    (tmp_path / "source/model.safetensors.index.json").write_text(index)
    assert "leads outside" in diagnosis(tmp_path / "source")


def doubling(levels):
    value = []
    for _ in range(levels):
        value = [value, value]
    return pickle.dumps(value, 2)


@pytest.mark.parametrize(
    ("pickled", "cause"),
    [
        (lambda: bytes(101 * 2**20), "over the limit"),
        (lambda: b"\x80\x02N" + b"\x85" * 10**5 + b".", "nested deeper"),
        (lambda: b"\x80\x04\x8e" + (2**60).to_bytes(8, "little"), "damaged"),
        (lambda: doubling(50), "over the limit"),
    ],
    ids=["bomb", "deep", "huge string", "doubling"],
)
def test_a_hostile_pickle(tmp_path, pickled, cause):
    with zipfile.ZipFile(
        tmp_path / "model.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as archive:
        archive.writestr("archive/data.pkl", pickled())
    assert cause in diagnosis(tmp_path / "model.pt")


def test_names_stay_plain_text_in_the_terminal(tiny, tmp_path):
    name = "\x1b[2J[red]x\r\u202e"
    save(tmp_path / "bare", {name: torch.full((2,), 1e9)})  # which a cast reports
    save(
        tmp_path / "llama", tensors(tiny("llama")) | {name: torch.ones(2)}, config_of(tiny("llama"))
    )
    for arguments in (
        ("inspect", tmp_path / "bare", "--tensors"),
        ("inspect", tmp_path / "llama", "--check"),
        ("convert", tmp_path / "bare", tmp_path / "out", "--dtype", "f16", "--accept", "overflow"),
        ("convert", tmp_path / "llama", tmp_path / "refused"),
        ("diff", tmp_path / "bare", tmp_path / "out", "--bytes"),
    ):
        result = cli.run(*arguments)
        assert r"\x1b[2J[red]x\r\u202e" in result.stdout + result.stderr, arguments
        assert not set("\x1b\r\u202e") & set(result.stdout + result.stderr)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them(tiny, tmp_path, encoding):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "mön modèle [v2] 模型"
    refold.convert(tiny("llama"), blobs, max_shard_size="100KB")
    snapshot.mkdir()
    for number, file in enumerate(list(blobs.iterdir())):
        if file.suffix == ".json":
            text = json.dumps(json.loads(file.read_text()), indent="\t", separators=(" , ", " : "))
            file.write_text(f"\n{text}\n\n", encoding=encoding, newline="\r\n")
        (snapshot / file.name).symlink_to(file.rename(blobs / str(number)))
    refold.convert(snapshot, tmp_path / "new folder/é")
    assert_same_bits(tensors(tmp_path / "new folder/é"), tensors(tiny("llama")))


@pytest.mark.parametrize("metadata", [{}, {"__metadata__": {}}, {"__metadata__": None}])
def test_safetensors_metadata_is_optional(tmp_path, metadata):
    data = torch.tensor([1.5, -2]).numpy().tobytes()
    (tmp_path / "model.safetensors").write_bytes(safetensors({"a": entry(0, 8)} | metadata, data))
    assert refold.open(tmp_path)["a"][:].tolist() == [1.5, -2]


def test_yaml_numbers_as_people_type_them():
    document = read_yaml(Blob.holding(b"{a: 1e-5, b: 5E5, c: -2.5e3, d: '1e5', e: 1e, f: 10}"))
    assert document == {"a": 1e-5, "b": 5e5, "c": -2500.0, "d": "1e5", "e": "1e", "f": 10}


def test_of_two_copies_of_the_weights_one_is_used_and_named(tiny, tmp_path):
    source = save(tmp_path / "source", tensors(tiny("llama")), config_of(tiny("llama")))
    torch.save(tensors(tiny("llama", seed=1)), source / "pytorch_model.bin")
    report = refold.convert(source, tmp_path / "out")
    assert "Read the weights of model.safetensors, and not pytorch_model.bin." in report.warnings
    assert_same_bits(tensors(tmp_path / "out"), tensors(source))
    assert not (tmp_path / "out/pytorch_model.bin").exists()
