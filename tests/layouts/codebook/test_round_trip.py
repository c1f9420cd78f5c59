"""GGUF to codebook and back, and the arrays in between."""

import filecmp
import re
import runpy
import shutil

import gguf
import numpy as np
import pytest

import refold
from tests.layouts.codebook import students
from tests.support import cli, llama_cpp, oracles
from tests.tensors.codecs.ggml.blocks import NAMED_BY_GGUF_PY, dequantize

torch = oracles.module("torch")
EXAMPLE = runpy.run_path(oracles.ROOT / "examples" / "train_scales.py")
DOCUMENTED = {
    name: (formula, cells.split("|"))
    for name, formula, cells in re.findall(
        r"^\| (\w+) \| `(scales.*?)` \|(.*)\|$",
        (oracles.ROOT / "docs/formats/codebook.md").read_text(),
        re.MULTILINE,
    )
}


def same_file(a, b):
    return filecmp.cmp(a, b, shallow=False)


def unpacked_alone(source, folder, **options):
    """From a copy that is gone afterwards, into a folder that is then moved."""
    copy = shutil.copy(source, folder / "source.gguf")
    refold.convert(copy, folder / "made", to="codebook", **options)
    copy.unlink()
    return (folder / "made").rename(folder / "student")


@pytest.fixture(scope="module")
def student(every_type, tmp_path_factory):
    return unpacked_alone(every_type, tmp_path_factory.mktemp("student"))


@pytest.fixture(scope="module")
def source_tensors(every_type):
    return llama_cpp.tensors(every_type)


@pytest.fixture(scope="module")
def smollm_bf16(smollm, tmp_path_factory):
    path = tmp_path_factory.mktemp("smollm") / "bf16.gguf"
    refold.convert(smollm, path)
    yield path
    path.unlink()


def test_experts_of_every_type_return_as_the_same_file(every_type, student, tmp_path):
    report = refold.convert(student, tmp_path / "again.gguf")
    assert (report.from_layout, report.lossy, report.warnings) == ("codebook", [], [])
    assert same_file(tmp_path / "again.gguf", every_type)
    assert cli.run("diff", "--bytes", every_type, tmp_path / "again.gguf").status == 0
    assert cli.run("diff", "--bytes", every_type, student).status == 0
    files = {path.name for path in student.iterdir()}
    assert files == {"codebook.json", "metadata.json", "arrays.safetensors"}


@pytest.mark.parametrize("preset", ["q4_k_m", "q8_0"])
def test_what_llama_quantize_makes_of_smollm_returns(preset, smollm_bf16, tmp_path):
    source = llama_cpp.quantize(smollm_bf16, tmp_path / "theirs.gguf", preset)
    refold.convert(unpacked_alone(source, tmp_path), tmp_path / "again.gguf")
    assert same_file(tmp_path / "again.gguf", source)
    shutil.rmtree(tmp_path)


def test_real_files_return(real, tmp_path):
    """One has every type of metadata and no architecture."""
    for name in ("gguf-dummy/dummy.gguf", "gguf-llama-2-tiny-random/llama-2-tiny-random.gguf"):
        refold.convert(real / "binary" / name, tmp_path / "student", to="codebook", force=True)
        refold.convert(tmp_path / "student", tmp_path / "again.gguf", force=True)
        assert same_file(tmp_path / "again.gguf", real / "binary" / name)


def test_shards_keep_each_tensors_arrays_together(every_type, tmp_path):
    student = unpacked_alone(every_type, tmp_path, max_shard_size="10MB")
    entries = students.entries(student)
    files = {entry["file"] for entry in entries.values()}
    assert len(files) > 3
    for file in files:
        for key in students.safetensors_torch.load_file(student / file):
            assert entries[key if key in entries else key.rpartition(".")[0]]["file"] == file
    refold.convert(student / max(files), tmp_path / "again.gguf")
    assert same_file(tmp_path / "again.gguf", every_type)


@pytest.mark.parametrize("kind", NAMED_BY_GGUF_PY)
def test_the_documented_formula_and_ranges_hold(kind, student, source_tensors):
    [(name, shape, data)] = [(n, s, d) for n, (k, s, d) in source_tensors.items() if k == kind]
    stored = students.load(student)
    own = {key.rpartition(".")[2]: array for key, array in stored.items() if key.startswith(name)}
    formula, cells = DOCUMENTED[kind]
    for key, cell in zip(("codes", "scales", "subscales"), cells, strict=True):
        assert (key in own) == bool(cell.strip())
        if key in own:
            assert shape[-1] // own[key].shape[-1] == int(cell.partition("per")[2] or 1)
        if bounds := re.search(r"(-?\d+) (?:to|or) (\d+)", cell):
            assert [own[key].min(), own[key].max()] == [int(n) for n in bounds.groups()]

    if "codebook" in own:
        own["entries"] = own.pop("codebook")[own.pop("codes").long()].flatten(-2)
    terms = {k: a.repeat_interleave(shape[-1] // a.shape[-1], -1).float() for k, a in own.items()}
    assert set(re.findall("[a-z]+", formula)) == set(terms)
    weight = eval(formula, terms)
    assert torch.equal(EXAMPLE["weight"](stored, name, shape), weight)
    if kind == "Q1_0":  # which gguf-py does not decode
        expected = np.asarray(refold.open(student, to="gguf")[name])
    else:
        expected = dequantize(kind, np.frombuffer(data, np.uint8).reshape(*shape[:-1], -1))
    assert (weight + 0 if kind == "MXFP4" else weight).numpy().tobytes() == expected.tobytes()


def test_one_edited_code_is_one_expert_mismatch(every_type, student, source_tensors, tmp_path):
    edited, path = shutil.copytree(student, tmp_path / "edited"), tmp_path / "edited.gguf"
    [name] = [name for name, (kind, *_) in source_tensors.items() if kind == "IQ2_XS"]
    with students.editing(edited / "arrays.safetensors") as arrays:
        arrays[f"{name}.codes"][11, 200, 3] ^= 1
    refold.convert(edited, path)
    result = cli.run("diff", "--bytes", every_type, path, "--json")
    assert result.status == 1
    assert [(m["name"], m["group"]) for m in result.json["mismatches"]] == [(name, "experts")]
    assert np.count_nonzero(np.fromfile(path, np.uint8) != np.fromfile(every_type, np.uint8)) == 1

    with students.editing(edited / "arrays.safetensors") as arrays:
        arrays[f"{name}.codes"][11, 200, 3] = 512
    result = cli.run("convert", edited, tmp_path / "bad.gguf")
    assert result.status == 2 and f"{name}.codes[11, 200, 3] is 512" in result.stderr
    assert not (tmp_path / "bad.gguf").exists()


def test_a_student_converts_to_hf_as_its_gguf_does(teacher_gguf, tmp_path):
    source = llama_cpp.quantize(teacher_gguf, tmp_path / "theirs.gguf", "q4_0")
    refold.convert(source, tmp_path / "direct")
    refold.convert(unpacked_alone(source, tmp_path), tmp_path / "by-codebook", verify=True)
    comparison = filecmp.dircmp(tmp_path / "direct", tmp_path / "by-codebook")
    assert {"model.safetensors", "config.json", "tokenizer.json"} <= set(comparison.same_files)
    assert not (comparison.diff_files or comparison.left_only or comparison.right_only)


def test_quantizing_to_codebook_equals_quantizing_to_gguf(teacher, tmp_path):
    refold.convert(teacher, tmp_path / "direct.gguf", quant="q5_0")
    refold.convert(teacher, tmp_path / "student", to="codebook", quant="q5_0", verify=True)
    refold.convert(tmp_path / "student", tmp_path / "packed.gguf")
    llama_cpp.assert_same_tensors(tmp_path / "packed.gguf", tmp_path / "direct.gguf")


def test_metadata_that_json_cannot_spell_returns(tmp_path):
    writer, kinds = gguf.GGUFWriter(tmp_path / "odd.gguf", "odd"), gguf.GGUFValueType
    writer.add_custom_alignment(64)
    writer.add_float32("nan", float("nan"))
    writer.add_float32("negative zero", -0.0)
    writer.add_array("infinite", [1.5, float("-inf")])
    writer.add_uint64("large", 2**64 - 1)
    writer.add_key_value("broken", [b"ok", b"\xff\xfe"], kinds.ARRAY, kinds.STRING)
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_string("text", 'é\n"\0')
    writer.add_tensor("counts", np.arange(5, dtype=np.int16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    student = unpacked_alone(tmp_path / "odd.gguf", tmp_path)
    with students.editing(student / "metadata.json") as keys:
        coded = {key for key, entry in keys.items() if "base64" in entry}
    assert coded == {"nan", "infinite", "broken", "nested"}
    refold.convert(student, tmp_path / "again.gguf")
    assert same_file(tmp_path / "again.gguf", tmp_path / "odd.gguf")


@pytest.mark.parametrize("preset", ["tq2_0", "q4_0"])
def test_the_example_lowers_the_error_of_the_experts_alone(
    preset, teacher, teacher_gguf, tmp_path, capsys, monkeypatch
):
    monkeypatch.setitem(EXAMPLE["main"].__globals__, "STEPS", 12)
    source = llama_cpp.quantize(teacher_gguf, tmp_path / "source.gguf", preset)
    EXAMPLE["main"](teacher, source, tmp_path)
    printed = capsys.readouterr().out
    before, after = map(float, re.findall(r"(?:before|after): ([\d.]+)", printed))
    assert after < before
    assert "experts: 6 of 6 tensors changed" in printed and "other: 0 of" in printed
