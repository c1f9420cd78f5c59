"""`--precision` with another GGUF or llama-quantize's patterns, and the publishers' presets."""

import json

import pytest

import refold
from refold.quantize.presets_table import WITH_WIDE_ENDS
from tests.layouts.gguf.sketches import Sketch, activations, write_imatrix
from tests.quantize.test_presets import DENSE, MIXTURE, contents
from tests.support import llama_cpp

NARROW = Sketch(DENSE.architecture, 9, hidden=576, tied=True)


def assert_same_file(ours, theirs):
    assert contents(ours) == contents(theirs)
    types = [llama_cpp.metadata(path)["general.file_type"] for path in (ours, theirs)]
    assert types[0] == types[1]


@pytest.fixture
def source(tmp_path):
    return DENSE.write(tmp_path / "source.gguf")


@pytest.fixture
def lines(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "lines.txt").write_text(text, encoding)
        return tmp_path / "lines.txt"

    return write


@pytest.mark.parametrize("sketch", [DENSE, MIXTURE, NARROW], ids=["dense", "mixture", "tied"])
def test_the_publishers_presets_are_llama_quantizes_with_wide_ends(sketch, tmp_path):
    source = sketch.write(tmp_path / "source.gguf")
    flags = ("--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0")
    for name, base in WITH_WIDE_ENDS.items():
        refold.convert(source, ours := tmp_path / f"{name}.gguf", quant=name.upper())
        assert_same_file(ours, llama_cpp.quantize(source, tmp_path / f"{base}.x", base, *flags))


@pytest.mark.parametrize("sketch", [DENSE, MIXTURE, NARROW], ids=["dense", "mixture", "tied"])
@pytest.mark.parametrize(
    ("preset", "text"),
    [
        # The preset's count of `attn_v` and `ffn_down` leaves out those that a pattern took.
        ("q4_k_m", "blk\\.[0-2]\\.attn_v=q8_0\nblk\\.(1|4)\\.ffn_down=Q5_K\n"),
        ("q3_k_m", "ATTN_Q=q6_k attn=iq4_xs\r\n\r\n^output=f16\ttoken_embd=q4_k"),
        ("q8_0", "norm=q4_0\nffn_gate=q2_k\nweight$=bf16\nnothing=q4_0"),
    ],
)
def test_patterns_give_llama_quantizes_bytes(sketch, preset, text, lines, tmp_path):
    source, file = sketch.write(tmp_path / "source.gguf"), lines(text)
    refold.convert(source, ours := tmp_path / "ours.gguf", quant=preset, precision=file)
    theirs = llama_cpp.quantize(source, tmp_path / "x.gguf", preset, "--tensor-type-file", file)
    assert_same_file(ours, theirs)


def test_patterns_as_editors_save_them(source, lines, tmp_path):
    for encoding in ("utf-8-sig", "utf-16"):
        file = lines("# mine\r\nattn_v=q8_0\r\nidle=q4_0\r\n", encoding)
        report = refold.convert(source, tmp_path / "m.gguf", precision=file, dry_run=True)
        assert sum(row["dtype"] == "Q8_0" for row in report.tensors) == DENSE.layers
        assert report.warnings == [f"{file} has lines that decide no tensor's type: idle=q4_0"]


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("attn_v=q8_0\nattn_k = q8_0", {}, "attn_k is not a pattern=type"),
        ("--tensor-type attn_v=q8_0", {}, "--tensor-type is not a pattern=type"),
        ("attn_v=q4_k_m", {}, "q4_k_m is not a ggml type"),
        ("attn_(v=q8_0", {}, "not a regular expression"),
        ("blk.[[:digit:]]=q8_0", {}, "POSIX class"),
        ("attn_v=iq2_s", {"quant": "q4_k_m"}, "lines.txt needs an importance matrix"),
        ("attn_v=q8_0", {"quant": "f16"}, "give --dtype f16"),
        ("attn_v=q8_0", {"to": "mlx"}, "does not apply to the mlx layout"),
    ],
)
def test_patterns_that_cannot_be_followed(text, options, cause, source, lines, tmp_path):
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(source, tmp_path / "m.gguf", precision=lines(text), **options)


def test_a_copied_recipe_gives_the_other_file(teacher, teacher_gguf, imatrix, lines, tmp_path):
    mix = lines("blk.0.ffn_down=iq4_nl attn_q=iq3_s blk.1.attn_v=bf16")
    flags = ("--tensor-type-file", mix, "--imatrix", imatrix)
    theirs = llama_cpp.quantize(teacher_gguf, tmp_path / "theirs.gguf", "q3_k_l", *flags)
    refold.convert(teacher, ours := tmp_path / "ours.gguf", precision=theirs, imatrix=imatrix)
    assert_same_file(ours, theirs)
    refold.convert(theirs, tmp_path / "parts.gguf", max_shard_size="3MB")
    first = min(tmp_path.glob("parts-*"))
    plan = refold.convert(teacher, tmp_path / "m.gguf", precision=first, dry_run=True)
    types = {name: kind for name, (kind, _) in contents(theirs).items()}
    assert {row["name"]: row["dtype"] for row in plan.tensors} == types
    assert "give --imatrix too" in plan.warnings[0]


def test_a_recipe_of_another_model_needs_a_preset_for_the_rest(source, tmp_path):
    shallow = Sketch(DENSE.architecture, 2).write(tmp_path / "shallow.gguf")
    refold.convert(shallow, recipe := tmp_path / "recipe.gguf", quant="q5_1")
    with pytest.raises(refold.RefoldError, match=r"has no blk\.2\..* add --quant"):
        refold.convert(source, tmp_path / "m.gguf", precision=recipe)
    report = refold.convert(source, tmp_path / "m.gguf", precision=recipe, quant="q8_0")
    types = {row["name"]: row["dtype"] for row in report.tensors}
    assert (types["blk.1.attn_q.weight"], types["blk.2.attn_q.weight"]) == ("Q5_1", "Q8_0")


def test_a_recipe_with_types_that_need_a_matrix_is_refused_without_one(source, tmp_path):
    matrix = write_imatrix(tmp_path / "imatrix.gguf", activations(DENSE.shapes()))
    refold.convert(source, recipe := tmp_path / "recipe.gguf", quant="iq3_xxs", imatrix=matrix)
    with pytest.raises(refold.RefoldError, match=r"recipe\.gguf needs an importance matrix"):
        refold.convert(source, tmp_path / "m.gguf", precision=recipe)


def test_a_map_may_list_every_tensor_of_a_gguf(teacher, tmp_path):
    report = refold.convert(teacher, tmp_path / "theirs.gguf", quant="q4_0")
    rules = [{"name": row["name"], "type": row["dtype"]} for row in report.tensors]
    (file := tmp_path / "map.yaml").write_text(json.dumps({"version": 1, "rules": rules}))
    assert not refold.convert(teacher, tmp_path / "ours.gguf", precision=file).warnings
    assert contents(tmp_path / "ours.gguf") == contents(tmp_path / "theirs.gguf")
    file.write_text("version: 1\nrules: [{role: attn_norm, type: bf16}]")
    with pytest.raises(refold.RefoldError, match=r"norm\.weight, which llama\.cpp needs in F32"):
        refold.convert(teacher, tmp_path / "m.gguf", precision=file)
