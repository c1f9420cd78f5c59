"""Each preset's choices against llama-quantize's, on models of a few rows for each tensor."""

import re
from dataclasses import dataclass, field

import gguf
import numpy as np
import pytest

import refold
from refold.codecs.mxfp4 import MXFP4
from refold.containers.gguf.keys import ARCHITECTURE, all_typed
from refold.job import Job, Options
from refold.lazy.codec import BF16
from refold.lazy.leaves import Zeros
from refold.mapping.assembly import Entry
from refold.quantize.presets import QUANTS, REFUSED_QUANTS, choose_types, file_type
from tests.support import cli, llama_cpp

PRESETS = [quant for quant in QUANTS if quant != "mxfp4"]  # refold's own alias
MIXES = [quant for quant in PRESETS if re.fullmatch(r"q2_k|q._k_.|mxfp4_moe", quant)]


@dataclass
class Sketch:
    """llama-quantize reads counts from the metadata, and only row lengths from the tensors."""

    architecture: str
    layers: int
    heads: int = 6
    groups: int = 2
    experts: int = 0
    hidden: int = 256
    inner: int = 512
    tied: bool = False
    attention: str = "q k v"
    more: dict = field(default_factory=dict)

    def shapes(self):
        rows = (self.experts, 2) if self.experts else (2,)
        suffix = "_exps" if self.experts else ""
        layer = {f"attn_{part}.weight": (2, self.hidden) for part in self.attention.split()}
        layer |= {"attn_output.weight": (2, self.hidden), "attn_norm.weight": (self.hidden,)}
        layer |= {f"ffn_{part}{suffix}.weight": (*rows, self.hidden) for part in ("gate", "up")}
        layer[f"ffn_down{suffix}.weight"] = (*rows, self.inner)
        if self.experts:
            layer["ffn_gate_inp.weight"] = layer["ffn_down_exps.bias"] = (self.experts, self.hidden)
        ends = ["token_embd"] if self.tied else ["token_embd", "output"]
        shapes = {f"{name}.weight": (2, self.hidden) for name in ends}
        # In the order of names, as shards often are, so that layer 10 comes before layer 2.
        for number in sorted(range(self.layers), key=str):
            shapes |= {f"blk.{number}.{name}": shape for name, shape in layer.items()}
        return shapes | self.more

    def write(self, path):
        writer = gguf.GGUFWriter(path, self.architecture)
        writer.add_block_count(self.layers)
        writer.add_context_length(64)
        writer.add_embedding_length(self.heads * 16)
        writer.add_feed_forward_length(self.inner)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.groups)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_layer_norm_eps(1e-5)
        writer.add_sliding_window(0 if self.architecture == "phi3" else 8)
        if self.experts:
            writer.add_expert_count(self.experts)
            writer.add_expert_used_count(2)
            writer.add_expert_feed_forward_length(self.inner)
        random = np.random.default_rng(0)
        for name, shape in self.shapes().items():
            writer.add_tensor(name, random.normal(0, 0.02, shape).astype(np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def choose(self, quant, stored=lambda name: BF16):
        keys = {
            "block_count": self.layers,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.groups,
            "expert_count": self.experts,
        }
        metadata = all_typed({ARCHITECTURE: self.architecture})
        metadata |= all_typed(keys, f"{self.architecture}.")
        entries = [Entry(name, Zeros(shape, stored(name))) for name, shape in self.shapes().items()]
        job = Job(Options(quant=quant))
        chosen = choose_types(entries, metadata, job)
        return {name: codec.name for name, codec in chosen.items()}, job.notes.texts("warning")


def llama_quantize_choices(path, quant):
    """For the tensors that it would change."""
    log = llama_cpp.run("llama-quantize", "--dry-run", path, quant.upper()).stderr
    found = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .* MiB \((\w+)\)$", log, re.MULTILINE)
    return {name: kind.upper() for name, kind in found}


SKETCHES = {
    "untied": (Sketch("llama", 35), PRESETS),
    "rows that do not divide": (Sketch("llama", 9, hidden=576, tied=True), PRESETS),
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
    "norms with rows": (
        Sketch("llama", 1, more={"blk.0.attn_q_norm.weight": (6, 256)}),
        ["q8_0", "f16"],
    ),
}


@pytest.mark.parametrize("name", SKETCHES)
def test_choices_equal_llama_quantizes(name, tmp_path):
    sketch, quants = SKETCHES[name]
    path = sketch.write(tmp_path / "f32.gguf")
    for quant in quants:
        changed = {name: kind for name, kind in sketch.choose(quant)[0].items() if kind != "F32"}
        assert changed == llama_quantize_choices(path, quant), quant


# refold has no family for these, so it goes by their metadata and names, as llama-quantize does.
ODD_NAMES = (
    *("position_embd", "per_layer_token_embd", "blk.0.ssm_conv1d", "blk.0.time_mix_w1"),
    *("blk.1.attn_kv_b", "blk.2.ffn_down_shexp"),
)
ODD_TENSORS = {f"{name}.weight": (2, 256) for name in ODD_NAMES} | {"one_row.weight": (1, 256)}
UNKNOWN = {
    "dense": (Sketch("olmo", 17, heads=8, more=ODD_TENSORS), PRESETS),
    "70B": (Sketch("olmo", 80, tied=True), ["q2_k", "q4_k_m"]),
    "experts": (Sketch("olmoe", 9, experts=3, more=ODD_TENSORS), ["q4_k_m", "mxfp4_moe"]),
}


def contents(path):
    """Without shapes, since llama-quantize drops a leading axis of size 1."""
    return {name: (kind, data) for name, (kind, _, data) in llama_cpp.tensors(path).items()}


@pytest.mark.parametrize("name", UNKNOWN)
def test_unknown_architecture_gets_llama_quantizes_bytes(name, tmp_path):
    sketch, quants = UNKNOWN[name]
    source = sketch.write(tmp_path / "source.gguf")
    for quant in quants:
        ours, theirs = tmp_path / f"{quant}.gguf", tmp_path / f"their-{quant}.gguf"
        refold.convert(source, ours, quant=quant)
        assert contents(ours) == contents(llama_cpp.quantize(source, theirs, quant)), quant


@pytest.mark.parametrize("quant", ["IQ2_XS", "q2_k_s", "iq4_nl"])
def test_importance_matrix_types_are_refused_with_the_reason(quant, tmp_path):
    source = Sketch("olmo", 1).write(tmp_path / "source.gguf")
    result = cli.run("convert", source, tmp_path / "out.gguf", "--quant", quant)
    assert result.status == 2
    assert quant.lower() in result.stderr and "importance matrix" in result.stderr


def test_every_name_of_llama_quantize_is_made_or_refused():
    usage = llama_cpp.run("llama-quantize", "--help", check=False).stdout
    numbers = {name.lower(): int(n) for n, name in re.findall(r"(\d+) +or +(\w+) +:", usage)}
    assert {quant: file_type(quant) for quant in PRESETS} == {q: numbers[q] for q in PRESETS}
    assert numbers.keys() - {*PRESETS, "q1_0"} == REFUSED_QUANTS.keys()


def test_fallbacks_are_reported():
    _, warnings = Sketch("llama", 2, inner=288).choose("q5_k_s")
    assert warnings == [
        "Fell back from Q5_K to Q5_1, since rows of 288 values do not divide into blocks of 256: "
        "blk.0.ffn_down.weight, blk.1.ffn_down.weight"
    ]
    assert Sketch("llama", 2).choose("q5_k_s")[1] == []


def test_rows_that_no_block_fits_become_f16(tmp_path):
    sketch = Sketch("llama", 2, inner=40)
    expected = llama_quantize_choices(sketch.write(tmp_path / "f32.gguf"), "q4_k_m")
    assert sketch.choose("q4_k_m")[0] == expected
    # llama-quantize gives up on this one, and its script uses F16.
    chosen, warnings = sketch.choose("q8_0")
    assert (chosen["blk.0.ffn_down.weight"], chosen["blk.0.ffn_up.weight"]) == ("F16", "Q8_0")
    assert "from Q8_0 to F16" in warnings[0]


@pytest.mark.parametrize("quant", QUANTS)
def test_mxfp4_experts_are_kept(quant):
    sketch = Sketch("gpt-oss", 2, experts=4)
    chosen, _ = sketch.choose(quant, lambda name: MXFP4 if "exps.weight" in name else BF16)
    experts = [name for name in sketch.shapes() if "exps.weight" in name]
    assert sorted(name for name in chosen if chosen[name] == "MXFP4") == sorted(experts)


def test_mxfp4_moe_says_when_there_are_no_experts():
    assert "no experts" in Sketch("llama", 1).choose("mxfp4_moe")[1][0]
