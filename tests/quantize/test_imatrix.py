"""`--imatrix`, with files that llama-imatrix collected, against llama-quantize."""

import shutil
import struct

import gguf
import numpy as np
import pytest

import refold
from refold.model.mapping.assembly import Entry
from refold.model.options import Options
from refold.model.roles import Key
from refold.pipeline.reading import open_source, read_content, start_job
from refold.quantize.policy import TypePolicy
from tests.layouts.gguf.sketches import Sketch, activations, write_imatrix
from tests.support import cli, libggml, llama_cpp, web

DOWN, Q = "blk.1.ffn_down_exps.weight", "blk.0.attn_q.weight"


def entries_of(path):
    found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}
    names = [name.removesuffix(".counts") for name in found if name.endswith(".counts")]
    return {
        name: (np.atleast_2d(found[f"{name}.in_sum2"]), found[f"{name}.counts"].reshape(-1, 1))
        for name in names
    }


@pytest.fixture(scope="module")
def weighted(teacher, imatrix, tmp_path_factory):
    path = tmp_path_factory.mktemp("weighted") / "model.gguf"
    refold.convert(teacher, path, quant="q4_k_m", imatrix=imatrix)
    return path


def test_some_experts_saw_no_data(imatrix):
    counts = np.concatenate([c for name, (_, c) in entries_of(imatrix).items() if "exps" in name])
    assert 0 < np.count_nonzero(counts) < len(counts)


@pytest.mark.parametrize("form", ["imatrix", "old_imatrix"])
def test_an_hf_source_gives_llama_quantizes_file(form, request, teacher, teacher_gguf, tmp_path):
    matrix, ours = request.getfixturevalue(form), tmp_path / "ours.gguf"
    assert cli.run("convert", teacher, ours, "--quant", "q4_k_m", "--imatrix", matrix).status == 0
    theirs = llama_cpp.quantize(teacher_gguf, tmp_path / "t.gguf", "q4_k_m", "--imatrix", matrix)
    llama_cpp.assert_same_tensors(ours, theirs)
    our_keys, their_keys = (
        {key: value for key, value in llama_cpp.metadata(path).items() if "imatrix" in key}
        for path in (ours, theirs)
    )
    for key, name in {"file": matrix.name, "dataset": "text.txt"}.items():  # theirs are paths
        assert their_keys[f"quantize.imatrix.{key}"][1].endswith(f"/{name}")
        their_keys[f"quantize.imatrix.{key}"] = (["STRING"], name)
    assert our_keys == their_keys and len(our_keys) == 4


def test_the_first_layers_take_the_whole_models_matrix(teacher, imatrix, weighted, tmp_path):
    refold.convert(teacher, tmp_path / "cut.gguf", quant="q4_k_m", imatrix=imatrix, layers="0")
    assert llama_cpp.tensors(tmp_path / "cut.gguf")[Q] == llama_cpp.tensors(weighted)[Q]
    with pytest.raises(refold.RefoldError, match="goes by layer numbers"):
        refold.convert(teacher, tmp_path / "last.gguf", quant="q4_0", imatrix=imatrix, layers="1")


def test_the_oldest_form_has_no_trailer(teacher, old_imatrix, tmp_path):
    data, trailer = old_imatrix.read_bytes(), 8 + len(bytes(old_imatrix.with_name("text.txt")))
    (tmp_path / "oldest.dat").write_bytes(data[:-trailer])
    one, other = (
        refold.open(teacher, to="gguf", quant="q4_0", imatrix=matrix)[DOWN].packed
        for matrix in (old_imatrix, tmp_path / "oldest.dat")
    )
    assert np.array_equal(one, other)


def test_a_url_will_do(teacher, imatrix, weighted, tmp_path):
    with web.serve(imatrix.parent) as server:
        url = f"{server.url}/{imatrix.name}"
        refold.convert(teacher, tmp_path / "out.gguf", quant="q4_k_m", imatrix=url)
    llama_cpp.assert_same_tensors(tmp_path / "out.gguf", weighted)


@pytest.mark.parametrize("kind", ["IQ4_XS", "IQ3_XXS"])
def test_a_rule_of_a_precision_map_is_weighted(kind, teacher_gguf, imatrix, precision):
    rules = precision(f"{{name: {DOWN}, type: {kind}}}")
    ours = refold.open(teacher_gguf, to="gguf", precision=rules, imatrix=imatrix)[DOWN].packed
    values, (sums, counts) = np.asarray(refold.open(teacher_gguf)[DOWN]), entries_of(imatrix)[DOWN]
    expected = [
        libggml.quantize(kind, expert, total / count if count else np.ones_like(total))
        for expert, total, count in zip(values, sums, counts, strict=True)
    ]
    assert np.array_equal(ours, expected)


@pytest.mark.parametrize("quant", ["q4_k_m", "iq3_xxs"])
def test_a_codebook_holds_the_same_blocks(quant, teacher, imatrix, tmp_path):
    direct, back = tmp_path / "direct" / "m.gguf", tmp_path / "back" / "m.gguf"
    refold.convert(teacher, direct, quant=quant, imatrix=imatrix)
    refold.convert(teacher, tmp_path / "student", to="codebook", quant=quant, imatrix=imatrix)
    refold.convert(tmp_path / "student", back)
    assert back.read_bytes() == direct.read_bytes()


def test_other_targets_find_an_entry_by_its_roles(teacher, imatrix):
    job = start_job(Options(imatrix=imatrix))
    model = read_content(open_source(teacher, job))
    policy, collected = TypePolicy(model, job, "any"), entries_of(imatrix)

    def importance(*keys):
        found = policy.importance(Entry("its.own.name", model.tensors[keys[0]], keys))
        return found and found.array()

    sums, counts = collected[DOWN]
    means = np.where(counts > 0, sums / np.maximum(counts, 1), 1)
    experts = [Key("expert_down", 1, expert) for expert in range(12)]
    assert np.array_equal(importance(*experts), means)
    assert np.array_equal(importance(experts[7]), means[7:8])
    assert np.array_equal(importance(Key("q", 0), Key("k", 0)), np.divide(*collected[Q]))
    assert importance(Key("embed")) is None


def changed(change):
    def make(entries):
        change(entries)
        return entries

    return make


def with_value(value):
    return changed(lambda entries: entries[DOWN][0].__setitem__((slice(None), 5), value))


def without(text):
    return lambda entries: {name: entry for name, entry in entries.items() if text not in name}


WRONG = {
    "NaN": (with_value(np.nan), f"holds a NaN.* for {DOWN}"),
    "infinity": (with_value(np.inf), f"an infinity.* for {DOWN}"),
    "negative": (with_value(-1), f"a negative number for {DOWN}"),
    "wider": (
        lambda e: e | {Q: (np.tile(e[Q][0], 2), e[Q][1])},
        f"has 512 values for {Q}, which has 256 inputs.*another model",
    ),
    "fewer experts": (
        lambda e: e | {DOWN: (e[DOWN][0][:8], e[DOWN][1][:8])},
        "has 4096 values .* 12 times 512 inputs",
    ),
    "deeper": (lambda e: e | {"blk.2.attn_q.weight": e[Q]}, "has blk.2.attn_q.weight, which this"),
    "shallower": (without("blk.1."), "ends at layer 0, and this model at layer 1"),
    "dense": (lambda e: e | {"blk.0.ffn_up.weight": e[Q]}, "has blk.0.ffn_up.weight, which this"),
    "too few counts": (lambda e: e | {DOWN: (e[DOWN][0], e[DOWN][1][:3])}, "a count for each row"),
    "incomplete": (without(DOWN), f"needs the importance of {DOWN}"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_matrix_is_refused_before_any_work(name, teacher, imatrix, tmp_path):
    change, message = WRONG[name]
    wrong = write_imatrix(tmp_path / "wrong.gguf", change(entries_of(imatrix)))
    with pytest.raises(refold.RefoldError, match=message):
        refold.convert(teacher, tmp_path / "out.gguf", quant="iq2_xs", imatrix=wrong, dry_run=True)


def test_other_files_are_refused(teacher, teacher_gguf, old_imatrix, tmp_path):
    (tmp_path / "cut.dat").write_bytes(old_imatrix.read_bytes()[:5000])
    (tmp_path / "empty.dat").touch()
    (tmp_path / "huge.dat").write_bytes(struct.pack("<ii1sii", 1, 1, b"x", 1, 2**31 - 1))
    for file, message in (
        (teacher_gguf, "is a GGUF but not an importance matrix"),
        (old_imatrix.with_name("text.txt"), "not an importance matrix"),
        (teacher, "is a folder"),
        *((tmp_path / f"{name}.dat", "truncated") for name in ("cut", "empty", "huge")),
    ):
        with pytest.raises(refold.RefoldError, match=message):
            refold.convert(teacher, tmp_path / "out.gguf", quant="q4_0", imatrix=file)


@pytest.mark.parametrize("options", [{}, {"dtype": "f16"}, {"to": "mlc", "quant": "q4f16_1"}])
def test_a_job_that_would_ignore_it_is_refused(options, teacher, imatrix, tmp_path):
    with pytest.raises(refold.RefoldError, match=r"--imatrix (has no effect|does not apply)"):
        refold.convert(teacher, tmp_path / "out", imatrix=imatrix, **options)


def test_a_missing_entry_is_reported(teacher, imatrix, tmp_path):
    partial = write_imatrix(tmp_path / "partial.gguf", without(DOWN)(entries_of(imatrix)))
    report = refold.convert(
        teacher, tmp_path / "o.gguf", quant="q4_0", imatrix=partial, dry_run=True
    )
    assert [DOWN in warning for warning in report.warnings if "imatrix" in warning] == [True]


def test_a_rule_whose_type_needs_a_matrix_is_refused_without_one(teacher, precision, tmp_path):
    rules = precision("{role: q, type: iq2_xxs}")
    with pytest.raises(refold.RefoldError, match="IQ2_XXS cannot be made without an importance"):
        refold.convert(teacher, tmp_path / "out.gguf", precision=rules, dry_run=True)


def test_mtp_layers_need_no_entry(tmp_path):
    sketch = Sketch("xverse", 3, more={"blk.2.nextn.eh_proj.weight": (2, 512)})
    matrix = write_imatrix(tmp_path / "m.gguf", without("blk.2.")(activations(sketch.shapes())))
    source = sketch.write(tmp_path / "source.gguf")
    refold.convert(source, tmp_path / "ours.gguf", quant="q4_k_s", imatrix=matrix)
    theirs = llama_cpp.quantize(source, tmp_path / "theirs.gguf", "q4_k_s", "--imatrix", matrix)
    llama_cpp.assert_same_tensors(tmp_path / "ours.gguf", theirs)
    options = {"quant": "iq2_xs", "imatrix": matrix, "dry_run": True}
    report = refold.convert(source, tmp_path / "small.gguf", **options)
    assert {t["dtype"] for t in report.tensors if "blk.2." in t["name"]} <= {"Q4_K", "Q2_K", "F32"}
    assert not report.warnings


def test_a_matrix_with_entries_for_an_mtp_layer_fits_a_model_without_it(tmp_path):
    whole = Sketch("xverse", 3, more={"blk.2.nextn.eh_proj.weight": (2, 512)})
    entries = activations(whole.shapes())
    source = Sketch("xverse", 2).write(tmp_path / "source.gguf")
    for name, kept in (("with", entries), ("without", without("blk.2.")(entries))):
        matrix = write_imatrix(tmp_path / f"{name}.imatrix.gguf", kept)
        refold.convert(source, tmp_path / f"{name}.gguf", quant="q4_k_s", imatrix=matrix)
    llama_cpp.assert_same_tensors(tmp_path / "with.gguf", tmp_path / "without.gguf")


@pytest.mark.parametrize("changes", [False, True])
def test_a_job_resumes_only_with_the_same_matrix(changes, teacher, imatrix, tmp_path, interrupt):
    matrix, out = shutil.copy(imatrix, tmp_path / "matrix.gguf"), tmp_path / "out.gguf"
    with interrupt(after=12):
        refold.convert(teacher, out, quant="q4_0", imatrix=matrix)
    if changes:
        entries = entries_of(imatrix)
        write_imatrix(matrix, entries | {Q: (entries[Q][0][:, ::-1].copy(), entries[Q][1])})
    report = refold.convert(teacher, out, quant="q4_0", imatrix=matrix)
    assert any("Carried on" in note for note in report.notes) != changes
    refold.convert(teacher, tmp_path / "unbroken.gguf", quant="q4_0", imatrix=matrix)
    assert out.read_bytes() == (tmp_path / "unbroken.gguf").read_bytes()
