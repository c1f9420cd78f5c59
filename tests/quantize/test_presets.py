"""Each preset's choices against llama-quantize's, on models of a few rows for each tensor."""

import os
import re

import pytest

import refold
from refold.containers.gguf.keys import ARCHITECTURE, all_typed
from refold.containers.imatrix import load_imatrix
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.options import Options
from refold.quantize.presets import QUANTS, choose_types, file_type
from refold.quantize.presets_table import WITH_WIDE_ENDS
from refold.tensors.codec import BF16
from refold.tensors.codecs.mxfp4 import MXFP4
from refold.tensors.leaves import Zeros
from tests.layouts.gguf.sketches import Sketch, activations, write_imatrix
from tests.support import cli, llama_cpp

PRESETS = [quant for quant in QUANTS if quant not in ("mxfp4", *WITH_WIDE_ENDS)]  # llama-quantize's
MIXES = [quant for quant in PRESETS if re.fullmatch(r"q2_k|q._k_.|iq._.*|mxfp4_moe", quant)]
NEED_A_MATRIX = [quant for quant in PRESETS if re.fullmatch(r"iq[12]_.*|iq3_x+s|q2_k_s", quant)]
HAVE_FALLBACKS = [quant for quant in PRESETS if quant != "q1_0"]
# llama-quantize builds tables for up to half a minute before it makes one of these.
SLOW = (
    []
    if os.environ.get("REFOLD_SLOW_TESTS")
    else ["iq1_s", "iq1_m", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs"]
)
CHANGE_WITH_A_MATRIX = ["q4_0", "q5_0", "iq4_nl", "iq4_xs"]


def choose(sketch, quant, stored=lambda name: BF16, imatrix=None):
    keys = {
        "block_count": sketch.layers,
        "attention.head_count": sketch.heads,
        "attention.head_count_kv": sketch.groups,
        "expert_count": sketch.experts,
    }
    metadata = all_typed({ARCHITECTURE: sketch.architecture})
    metadata |= all_typed(keys, f"{sketch.architecture}.")
    entries = [Entry(name, Zeros(shape, stored(name))) for name, shape in sketch.shapes().items()]
    job = Job(Options(quant=quant), imatrix=imatrix)
    chosen = choose_types(entries, metadata, job)
    return {name: codec.name for name, codec in chosen.items()}, job.notes.texts("warning")


def llama_quantize_choices(path, quant, *flags):
    """For the tensors that it would change."""
    log = llama_cpp.run("llama-quantize", "--dry-run", *flags, path, quant.upper()).stderr
    found = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .* MiB \((\w+)\)$", log, re.MULTILINE)
    return {name: kind.upper() for name, kind in found}


SHARED_EXPERTS = {
    f"blk.{layer}.ffn_{part}_shexp.weight": (2, 256)
    for layer in range(17)
    for part in ("gate", "up", "down")
}
SOME_ATTENTION = {
    f"blk.{layer}.{name}.weight": (2, 256)
    for layer in range(17)
    for name in (("attn_kv_b", "attn_q_b", "attn_k_b") if layer % 2 else ("ssm_in", "ssm_out"))
}
SKETCHES = {
    "untied": (Sketch("llama", 35), PRESETS),
    "rows that do not divide": (Sketch("llama", 9, hidden=576, tied=True), HAVE_FALLBACKS),
    "8 experts": (Sketch("llama", 17, experts=8), PRESETS),
    "tied, wide groups": (Sketch("qwen3", 16, heads=8, tied=True), [*MIXES, "tq1_0"]),
    "one layer": (Sketch("llama", 1), ["q3_k_m", "q4_k_m"]),
    "70B": (Sketch("llama", 80, heads=16), MIXES),
    "65B": (Sketch("llama", 80, groups=6), ["q2_k", "q4_k_m"]),
    "72B": (Sketch("qwen2", 80, groups=6), ["q2_k", "q4_k_m"]),
    "as deep as a 70B": (Sketch("qwen3", 80), ["q4_k_m"]),
    "12 experts": (Sketch("qwen3moe", 19, experts=12), MIXES),
    "experts that do not divide": (
        Sketch("gpt-oss", 8, experts=4, hidden=288, inner=96),
        ["q4_k_m", "mxfp4_moe"],
    ),
    "fused attention": (Sketch("phi3", 12, attention="qkv"), MIXES),
    "Falcon": (Sketch("falcon", 33, attention="qkv"), [*MIXES, "q4_0"]),
    "shared experts": (
        Sketch("qwen2moe", 17, experts=3, more=SHARED_EXPERTS),
        ["q4_k_m", "iq3_xs", "iq2_xs"],
    ),
    "attention in some layers": (
        Sketch("llama", 17, attention="", more=SOME_ATTENTION),
        ["q4_k_m", "q4_k_s", "q3_k_m", "iq3_xs"],
    ),
    "norms with rows": (
        Sketch("llama", 1, more={"blk.0.attn_q_norm.weight": (6, 256)}),
        ["q8_0", "f16"],
    ),
}


@pytest.mark.parametrize("name", SKETCHES)
def test_choices_equal_llama_quantizes(name, tmp_path):
    sketch, quants = SKETCHES[name]
    path = sketch.write(tmp_path / "f32.gguf")
    file = write_imatrix(tmp_path / "imatrix.gguf", activations(sketch.shapes()))
    cases = [(quant, None, ()) for quant in quants if quant not in NEED_A_MATRIX]
    with_matrix = (load_imatrix(file), ("--imatrix", file))
    cases += [(q, *with_matrix) for q in quants if q in NEED_A_MATRIX + CHANGE_WITH_A_MATRIX]
    for quant, imatrix, flags in cases:
        chosen, _ = choose(sketch, quant, imatrix=imatrix)
        changed = {name: kind for name, kind in chosen.items() if kind != "F32"}
        assert changed == llama_quantize_choices(path, quant, *flags), (quant, flags)


# refold has no family for these, so it goes by their metadata and names, as llama-quantize does.
ODD_NAMES = (
    *("position_embd", "per_layer_token_embd", "blk.0.ssm_conv1d", "blk.0.time_mix_w1"),
    *("blk.1.attn_kv_b", "blk.2.ffn_down_shexp"),
)
ODD_TENSORS = {f"{name}.weight": (2, 256) for name in ODD_NAMES} | {"one_row.weight": (1, 256)}
DENSE = Sketch("xverse", 9, heads=8, more=ODD_TENSORS)
MIXTURE = Sketch("grok", 8, experts=11, more=ODD_TENSORS | {"blk.1.attn_k_b.weight": (3, 2, 256)})
WITHOUT_A_MATRIX = {
    "dense": (DENSE, [quant for quant in PRESETS if quant not in NEED_A_MATRIX]),
    "70B": (Sketch("xverse", 80, tied=True), ["q2_k", "q4_k_m"]),
    "experts": (MIXTURE, ["q4_k_m", "mxfp4_moe"]),
}


def contents(path):
    """Without shapes, since llama-quantize drops a leading axis of size 1."""
    return {name: (kind, data) for name, (kind, _, data) in llama_cpp.tensors(path).items()}


@pytest.mark.parametrize("name", WITHOUT_A_MATRIX)
def test_without_a_matrix_a_preset_gives_llama_quantizes_bytes(name, tmp_path):
    sketch, quants = WITHOUT_A_MATRIX[name]
    source = sketch.write(tmp_path / "source.gguf")
    for quant in quants:
        ours, theirs = tmp_path / f"{quant}.gguf", tmp_path / f"their-{quant}.gguf"
        refold.convert(source, ours, quant=quant)
        assert contents(ours) == contents(llama_cpp.quantize(source, theirs, quant)), quant


@pytest.mark.parametrize("quant", [q for q in PRESETS if q not in (*SLOW, "q3_k", "q4_k", "q5_k")])
@pytest.mark.parametrize("sketch", [DENSE, MIXTURE], ids=["dense", "mixture"])
def test_with_a_matrix_a_preset_gives_llama_quantizes_file(sketch, quant, tmp_path):
    source, ours = sketch.write(tmp_path / "source.gguf"), tmp_path / "ours.gguf"
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", activations(sketch.shapes()))
    refold.convert(source, ours, quant=quant, imatrix=imatrix)
    theirs = llama_cpp.quantize(source, tmp_path / "theirs.gguf", quant, "--imatrix", imatrix)
    assert contents(ours) == contents(theirs)


@pytest.mark.parametrize("quant", NEED_A_MATRIX)
def test_what_llama_quantize_refuses_without_a_matrix_is_refused(quant, tmp_path):
    source = Sketch("xverse", 2).write(tmp_path / "source.gguf")
    theirs = llama_cpp.run("llama-quantize", source, tmp_path / "theirs.gguf", quant, check=False)
    assert "requires an importance matrix" in theirs.stderr
    result = cli.run("convert", source, tmp_path / "out.gguf", "--quant", quant.upper())
    assert result.status == 2
    assert f"--quant {quant} needs an importance matrix" in result.stderr


def test_every_name_of_llama_quantize_is_a_preset():
    usage = llama_cpp.run("llama-quantize", "--help", check=False).stdout
    numbers = {name.lower(): int(n) for n, name in re.findall(r"(\d+) +or +(\w+) +:", usage)}
    assert {quant: file_type(quant) for quant in PRESETS} == numbers


def test_fallbacks_are_reported():
    _, warnings = choose(Sketch("llama", 2, inner=288), "q5_k_s")
    assert warnings == [
        "Fell back to larger types, since rows of 288 values do not divide into blocks of 256: "
        "blk.0.ffn_down.weight (Q5_1 for Q5_K), blk.1.ffn_down.weight (Q5_1 for Q5_K)"
    ]
    assert choose(Sketch("llama", 2), "q5_k_s")[1] == []


def test_rows_that_no_block_fits_become_f16(tmp_path):
    sketch = Sketch("llama", 2, inner=40)
    expected = llama_quantize_choices(sketch.write(tmp_path / "f32.gguf"), "q4_k_m")
    assert choose(sketch, "q4_k_m")[0] == expected
    # llama-quantize gives up on this one, and its script uses F16.
    chosen, warnings = choose(sketch, "q8_0")
    assert (chosen["blk.0.ffn_down.weight"], chosen["blk.0.ffn_up.weight"]) == ("F16", "Q8_0")
    assert "(F16 for Q8_0)" in warnings[0]


def test_q1_0_falls_back_where_llama_quantize_stops():
    chosen, _ = choose(Sketch("llama", 1, inner=576), "q1_0")
    assert (chosen["blk.0.ffn_down.weight"], chosen["blk.0.ffn_up.weight"]) == ("Q4_0", "Q1_0")


@pytest.mark.parametrize("quant", QUANTS)
def test_mxfp4_experts_are_kept(quant, tmp_path):
    sketch = Sketch("gpt-oss", 2, experts=4)
    imatrix = load_imatrix(write_imatrix(tmp_path / "imatrix.gguf", activations(sketch.shapes())))
    chosen, _ = choose(
        sketch, quant, lambda name: MXFP4 if "exps.weight" in name else BF16, imatrix
    )
    experts = [name for name in sketch.shapes() if "exps.weight" in name]
    assert sorted(name for name in chosen if chosen[name] == "MXFP4") == sorted(experts)


def test_mxfp4_moe_says_when_there_are_no_experts():
    assert "no experts" in choose(Sketch("llama", 1), "mxfp4_moe")[1][0]
