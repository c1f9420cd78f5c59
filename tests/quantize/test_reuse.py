"""`--quant a,b,c`, against one run for each."""

import importlib.util
import subprocess
import sys
from collections import Counter

import pytest

import refold
from refold.tensors import packed
from tests.support import cli, oracles
from tests.support.files import contents

QUANTS = ["iq3_s", "iq3_m", "q4_k_m", "iq4_xs"]
NAMES = [f"m-{quant.upper()}.gguf" for quant in QUANTS]


@pytest.fixture(scope="module")
def one_by_one(teacher, imatrix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_by_one")
    for quant in QUANTS:
        refold.convert(teacher, folder / "m-{quant}.gguf", quant=quant, imatrix=imatrix)
    assert sorted(path.name for path in folder.iterdir()) == sorted(NAMES)
    return contents(folder)


def test_each_tensor_is_encoded_once_for_each_type(
    teacher, imatrix, one_by_one, tmp_path, monkeypatch
):
    rows, encode = Counter(), packed._encode_plane

    def counted(tensor, codec, plane, name, importance, wanted, *rest):
        rows[name, codec.name] += len(wanted) / tensor.rows
        return encode(tensor, codec, plane, name, importance, wanted, *rest)

    monkeypatch.setattr(packed, "_encode_plane", counted)
    template = tmp_path / "m-{quant}.gguf"
    report = refold.convert(teacher, template, quant=QUANTS, imatrix=imatrix, threads=1)
    assert contents(tmp_path) == one_by_one
    stored = [(t["name"], t["dtype"]) for output in report.outputs for t in output.tensors]
    quantized = [(name, kind) for name, kind in stored if kind != "F32"]
    assert len(set(quantized)) < 0.8 * len(quantized)
    assert rows == pytest.approx(dict.fromkeys(quantized, 1))


def test_the_command_reports_each_output(teacher, tmp_path):
    arguments = ("convert", teacher, tmp_path / "{quant}" / "m.gguf", "--quant", "Q8_0, q5_0,q8_0,")
    shown = cli.run(*arguments, "--dry-run").stdout
    assert "Q5_0/m.gguf" in shown and "Would write 2 outputs" in shown
    assert not list(tmp_path.iterdir())
    report = cli.run(*arguments, "--verify", "--json").json
    paths = [tmp_path / name / "m.gguf" for name in ("Q8_0", "Q5_0")]
    expected = [(str(path), path.stat().st_size, "close") for path in paths]
    assert [(o["destination"], o["bytes"], o["verified"]) for o in report["outputs"]] == expected
    assert report["bytes"] == sum(size for _, size, _ in expected)


@pytest.mark.parametrize(
    ("options", "quants", "names"),
    [
        ({"to": "mlc"}, "q4f16_1,q0f16", ["q4f16_1", "q0f16"]),
        ({"to": "codebook"}, "q4_k_s,q4_k_m", ["Q4_K_S", "Q4_K_M"]),
        ({"to": "gguf", "max_shard_size": "2MB"}, "q4_k_s,q4_k_m", ["Q4_K_S", "Q4_K_M"]),
    ],
)
def test_folders_and_split_files(options, quants, names, teacher, tiny, tmp_path):
    source = tiny("llama") if options["to"] == "mlc" else teacher
    refold.convert(source, tmp_path / "set" / "{quant}", quant=quants, **options)
    for name in names:
        refold.convert(source, tmp_path / "single" / name, quant=name, **options)
        assert contents(tmp_path / "set" / name) == contents(tmp_path / "single" / name)


def test_the_finished_outputs_of_a_stopped_set_are_there(
    teacher, imatrix, one_by_one, tmp_path, interrupt
):
    options = {"quant": QUANTS, "imatrix": imatrix}
    with interrupt(after=70):
        refold.convert(teacher, tmp_path / "m-{quant}.gguf", **options)
    assert sorted(path.name for path in tmp_path.glob("m-*")) == sorted(NAMES[:2])
    report = refold.convert(teacher, tmp_path / "m-{quant}.gguf", **options)
    assert [output.kept for output in report.outputs] == [True, True, False, False]
    resumed = [any("Carried on" in note for note in output.notes) for output in report.outputs]
    assert resumed == [True, True, True, False]
    assert contents(tmp_path) == one_by_one


def test_ray_gives_the_same_files(teacher, imatrix, one_by_one, tmp_path):
    if not importlib.util.find_spec("ray"):
        oracles.unavailable("ray")
    flags = ("--quant", ",".join(QUANTS[:2]), "--imatrix", imatrix, "--ray", "local")
    command = (sys.executable, "-m", "refold", "convert", teacher, tmp_path / "m-{quant}.gguf")
    subprocess.run([*command, *flags], check=True, timeout=600)
    assert contents(tmp_path) == {name: one_by_one[name] for name in NAMES[:2]}


@pytest.mark.parametrize(
    ("name", "quant", "message"),
    [
        ("m.gguf", "q4_0,q8_0", "DST needs {quant}"),
        ("m-{quant}.gguf", "q4_0,q9", "--quant q9: not a type"),
        ("m-{quant}.gguf", "q4_0,iq2_xs", "iq2_xs needs an importance matrix"),
        ("m-{quant}.gguf", "q4_0,q6_k", "m-Q6_K.gguf: already exists"),
    ],
)
def test_one_bad_output_stops_all_before_any_work(name, quant, message, teacher, tmp_path):
    (tmp_path / "m-Q6_K.gguf").touch()
    with pytest.raises(refold.RefoldError, match=message):
        refold.convert(teacher, tmp_path / name, quant=quant)
    assert [path.name for path in tmp_path.iterdir()] == ["m-Q6_K.gguf"]


def test_an_existing_path_with_braces_keeps_its_meaning(teacher, tmp_path):
    path = tmp_path / "{quant}.gguf"
    path.touch()
    refold.convert(teacher, path, quant="q8_0", force=True)
    assert list(tmp_path.iterdir()) == [path]
