"""`--fit`: the size holds, the choice is repeatable, and it follows the errors."""

import itertools
import shutil

import numpy as np
import pytest
import yaml

import refold
from refold.quantize.knapsack import Option, choose_options
from tests.layouts.gguf.sketches import Sketch, write_imatrix
from tests.quantize.test_imatrix import DOWN, entries_of
from tests.support import cli, llama_cpp
from tests.support.files import contents

HEAD, UP = "output.weight", "blk.0.ffn_up_exps.weight"


def types_of(report):
    return {tensor["name"]: tensor["dtype"] for tensor in report.tensors}


def bits_of(report):
    return {t["name"]: 8 * t["bytes"] / np.prod(t["shape"]) for t in report.tensors}


@pytest.fixture(scope="module")
def fitted(teacher, old_imatrix, tmp_path_factory):
    """The mixture in 5 MB, with a matrix that lacks the head, and its saved map."""
    path = tmp_path_factory.mktemp("fitted") / "model.gguf"
    saved = path.with_name("map.yaml")
    options = {"imatrix": old_imatrix, "save_precision": saved, "threads": 2, "verify": True}
    return path, saved, refold.convert(teacher, path, fit="5MB", **options)


def test_a_mixture_fills_its_size_and_runs(fitted):
    path, _, report = fitted
    assert 0.99 * 5e6 < path.stat().st_size == report.bytes <= 5e6
    assert report.verified == "close"
    assert {name: t[0] for name, t in llama_cpp.tensors(path).items()} == types_of(report)
    assert types_of(report)["blk.0.ffn_gate_inp.weight"] == "F32"
    assert np.isfinite(llama_cpp.logits(path, "refold")[1]).all()


def test_the_choice_depends_on_neither_threads_nor_source_layout(
    fitted, teacher_gguf, teacher, old_imatrix, tmp_path
):
    path, _, report = fitted
    refold.convert(teacher, tmp_path / path.name, fit="5MB", imatrix=old_imatrix, threads=1)
    assert (tmp_path / path.name).read_bytes() == path.read_bytes()
    other = refold.convert(teacher_gguf, tmp_path / "o.gguf", fit="5MB", imatrix=old_imatrix)
    assert types_of(other) == types_of(report)


def test_an_interrupted_job_carries_on(fitted, teacher, old_imatrix, tmp_path, interrupt):
    path, options = tmp_path / fitted[0].name, {"fit": "5MB", "imatrix": old_imatrix}
    with interrupt(after=12):
        refold.convert(teacher, path, **options)
    assert any("Carried on" in note for note in refold.convert(teacher, path, **options).notes)
    assert path.read_bytes() == fitted[0].read_bytes()


def test_a_dry_run_shows_the_choice(fitted, teacher, old_imatrix, tmp_path):
    path, _, report = fitted
    flags = ("--fit", "5MB", "--imatrix", old_imatrix, "--dry-run")
    shown = cli.run("convert", teacher, tmp_path / path.name, *flags).stdout
    lines = {line.split()[0]: line.split() for line in shown.splitlines() if line.strip()}
    assert all(kind in lines[name] for name, kind in types_of(report).items())
    assert not list(tmp_path.iterdir())


def test_the_saved_map_gives_the_same_file(fitted, teacher, old_imatrix, tmp_path):
    path, saved, report = fitted
    assert yaml.safe_load(saved.read_text()) == report.precision_map
    refold.convert(teacher, tmp_path / path.name, precision=saved, imatrix=old_imatrix)
    assert (tmp_path / path.name).read_bytes() == path.read_bytes()


def test_a_maps_rules_win_and_are_saved(teacher, imatrix, precision, tmp_path):
    rules = precision("{role: head, type: bf16}", f"{{name: {DOWN}, type: q8_0}}")
    first, again = tmp_path / "first" / "m.gguf", tmp_path / "again" / "m.gguf"
    report = refold.convert(teacher, first, fit="5MB", imatrix=imatrix, precision=rules)
    assert (types_of(report)[HEAD], types_of(report)[DOWN]) == ("BF16", "Q8_0")
    assert first.stat().st_size <= 5e6
    report.save_precision(tmp_path / "saved.yaml")
    refold.convert(teacher, again, imatrix=imatrix, precision=tmp_path / "saved.yaml")
    assert again.read_bytes() == first.read_bytes()


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "20kB"}])
def test_all_files_together_never_exceed_the_size(options, tiny, tmp_path):
    """Rows of 96 values take only the types with blocks of 32."""
    source = tiny("llama", hidden_size=96, intermediate_size=160)
    parameters = sum(np.prod(tensor.shape) for tensor in refold.open(source).values())
    for number, bits in enumerate((5.31, 6, 7.77, 9, 40)):
        refold.convert(source, tmp_path / str(number) / "m.gguf", fit=f"{bits}bpw", **options)
        size = sum(map(len, contents(tmp_path / str(number)).values()))
        assert size <= bits * parameters / 8
        assert size > 0.95 * bits * parameters / 8 or bits == 40


def test_a_size_too_small_is_refused_with_the_least_that_will_do(tiny, tmp_path):
    source, out = tiny("llama", hidden_size=96, intermediate_size=160), tmp_path / "m.gguf"
    with pytest.raises(refold.RefoldError, match="--imatrix allows smaller") as refusal:
        refold.convert(source, out, fit="1bpw")
    least = int(str(refusal.value).split("takes is ")[1].split()[0].replace(",", ""))
    with pytest.raises(refold.RefoldError, match="does not go into"):
        refold.convert(source, out, fit=least - 1)
    refold.convert(source, out, fit=f"{least}B")
    assert out.stat().st_size == least


def test_with_room_for_it_nothing_is_lost(teacher, tmp_path):
    refold.convert(teacher, tmp_path / "m.gguf", fit="1GB")
    assert refold.diff(teacher, tmp_path / "m.gguf").verdict == "identical"


def test_a_quantized_source_is_never_widened(teacher, tmp_path):
    source = refold.convert(teacher, tmp_path / "q4.gguf", quant="q4_k_s")
    same = refold.convert(tmp_path / "q4.gguf", tmp_path / "same.gguf", fit="1GB")
    llama_cpp.assert_same_tensors(tmp_path / "same.gguf", tmp_path / "q4.gguf")
    assert {rule["type"] for rule in same.precision_map["rules"]} == {"keep"}
    smaller = refold.convert(tmp_path / "q4.gguf", tmp_path / "s.gguf", fit=source.bytes * 9 // 10)
    assert all(bits <= bits_of(source)[name] for name, bits in bits_of(smaller).items())


def test_bits_go_where_the_weighted_error_is(fitted, teacher, old_imatrix, imatrix, tmp_path):
    """If one input in 16 carries all the signal, few bits hold the tensor well."""
    entries = entries_of(imatrix)
    sums, counts = entries[UP]
    sparse = np.where(np.arange(sums.shape[1]) % 16, 1e-6, 1).astype(np.float32)
    reports = []
    for weights in (np.ones_like(sums), sparse * np.ones_like(sums)):
        changed = entries | {UP: (weights, np.ones_like(counts))}
        matrix = write_imatrix(tmp_path / "matrix.gguf", changed)
        out = tmp_path / "m.gguf"
        reports.append(refold.convert(teacher, out, fit="5MB", imatrix=matrix, dry_run=True))
    assert bits_of(reports[1])[UP] < bits_of(reports[0])[UP]


def test_an_mtp_layer_gets_fewest_bits(tmp_path):
    """It changes no logit, and the layer before it is the model's last."""
    sketch = Sketch("xverse", 5, more={"blk.4.nextn.eh_proj.weight": (2, 512)})
    source = sketch.write(tmp_path / "source.gguf")
    size = refold.convert(source, tmp_path / "m.gguf", quant="q4_k_m", dry_run=True).bytes
    bits = bits_of(refold.convert(source, tmp_path / "m.gguf", fit=size, dry_run=True))
    middle, last, drafting = (
        sum(bits[f"blk.{layer}.ffn_{part}.weight"] for part in ("gate", "up", "down"))
        for layer in (2, 3, 4)
    )
    assert drafting < middle < last


def test_the_knapsack_is_close_to_the_best_of_all_choices():
    random = np.random.default_rng(0)
    for _ in range(20):
        sizes, weights = random.integers(1, 30, 6), random.lognormal(0, 1, 6)
        items = [
            [Option(int(size * bits), weight * 4.0**-bits) for bits in (2, 3, 4, 6)]
            for size, weight in zip(sizes, weights, strict=True)
        ]
        budget = int(sizes.sum() * random.uniform(2, 6))
        totals = np.array([np.sum(choice, axis=0) for choice in itertools.product(*items)])
        chosen = zip(items, choose_options(items, budget), strict=True)
        size, cost = np.sum([options[index] for options, index in chosen], axis=0)
        assert size <= budget and cost <= 1.25 * totals[totals[:, 0] <= budget, 1].min()


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("m.gguf", ("--fit", "4"), "4GB or 3.5GiB, or else as 4.5bpw"),
        ("m.gguf", ("--fit", "5MB", "--quant", "q4_0"), "Give one of them"),
        ("folder", ("--fit", "5MB"), "--fit does not apply to the hf layout"),
        ("m.gguf", ("--save-precision", "map.yaml"), "there is no --fit"),
    ],
)
def test_wrong_flags_are_refused(name, flags, message, teacher, tmp_path):
    result = cli.run("convert", teacher, tmp_path / name, *flags)
    assert result.status == 2 and message in " ".join(result.stderr.split())


def test_a_saved_map_replaces_only_another(fitted, teacher, tmp_path):
    saved, mine = shutil.copy(fitted[1], tmp_path / "saved.yaml"), tmp_path / "mine.yaml"
    mine.write_text("version: 1")
    options = {"fit": "8MB", "dry_run": True}
    with pytest.raises(refold.RefoldError, match="already exists"):
        refold.convert(teacher, tmp_path / "m.gguf", save_precision=saved, **options)
    with pytest.raises(refold.RefoldError, match="--force leaves it alone"):
        refold.convert(teacher, tmp_path / "m.gguf", save_precision=mine, force=True, **options)
    refold.convert(teacher, tmp_path / "m.gguf", save_precision=saved, force=True, **options)
    assert saved.read_text() != fitted[1].read_text() and mine.read_text() == "version: 1"
