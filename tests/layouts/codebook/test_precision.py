"""Precision maps, and the ternary students that they make."""

import re

import numpy as np
import pytest

import refold
from tests.layouts.codebook import students
from tests.support import cli, libggml, llama_cpp, models, oracles
from tests.tensors.codecs.ggml.blocks import dequantize

torch = oracles.module("torch")
DOWN = "blk.1.ffn_down_exps.weight"


def planned(source, map_file, to="gguf", **options):
    report = refold.convert(
        source, map_file.with_name("out"), to=to, precision=map_file, dry_run=True, **options
    )
    return {row["name"]: row["dtype"] for row in report.tensors}


def with_type(types, wanted):
    return {name for name, kind in types.items() if kind == wanted}


def decoded(path, name):
    kind, shape, data = llama_cpp.tensors(path)[name]
    return kind, dequantize(kind, np.frombuffer(data, np.uint8).reshape(*shape[:-1], -1))


@pytest.fixture(scope="module")
def down(teacher_gguf):
    return torch.from_numpy(decoded(teacher_gguf, DOWN)[1])


def test_the_documented_map(teacher, tmp_path):
    text = (oracles.ROOT / "docs/guides/precision.md").read_text()
    (tmp_path / "map.yaml").write_text(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])
    types = planned(teacher, tmp_path / "map.yaml")
    parts = ("gate", "up", "down")
    assert with_type(types, "Q6_K") == {"token_embd.weight", "output.weight"}
    assert with_type(types, "Q4_K") == {f"blk.0.ffn_{part}_exps.weight" for part in parts}
    assert with_type(types, "TQ2_0") == {f"blk.1.ffn_{part}_exps.weight" for part in parts}
    assert with_type(types, "F32") == {n for n in types if "norm" in n or "gate_inp" in n}
    assert len(with_type(types, "Q8_0")) == 8


def test_a_dry_run_shows_types_sizes_and_bits(teacher, precision, tmp_path):
    arguments = (teacher, tmp_path / "out.gguf", "--precision", precision("{type: q8_0}"))
    shown = cli.run("convert", *arguments, "--dry-run").stdout
    assert re.search(rf"{DOWN} +Q8_0 .* 1\.7 MB", shown)
    assert re.search(r"8\.5\d bits per weight", shown)
    size = cli.run("convert", *arguments, "--dry-run", "--json").json["bytes"]
    assert cli.run("convert", *arguments).status == 0
    assert (tmp_path / "out.gguf").stat().st_size == size


def test_rules_come_before_quant(teacher, precision):
    rules = precision('{name: "*.attn_[kv].*", layers: 1-, type: keep}', "{role: o, type: F16}")
    preset = refold.convert(teacher, rules.with_name("out.gguf"), quant="q4_k_m", dry_run=True)
    assert planned(teacher, rules, quant="q4_k_m") == {
        **{row["name"]: row["dtype"] for row in preset.tensors},
        **{f"blk.1.attn_{part}.weight": "BF16" for part in "kv"},
        **{f"blk.{layer}.attn_output.weight": "F16" for layer in (0, 1)},
    }


def test_a_broad_rule_leaves_a_ggufs_norms_and_routers_in_f32(teacher, teacher_gguf, precision):
    for source in (teacher, teacher_gguf):
        for kind in ("f16", "keep"):
            types = planned(source, precision(f'{{name: "*", type: {kind}}}'))
            assert with_type(types, "F32") == {n for n in types if "norm" in n or "gate_inp" in n}


def test_keep_holds_experts_still_while_the_rest_is_quantized(every_type, precision, tmp_path):
    rules = precision("{group: experts, type: keep}")
    refold.convert(every_type, tmp_path / "out.gguf", quant="q8_0", precision=rules)
    before, after = llama_cpp.tensors(every_type), llama_cpp.tensors(tmp_path / "out.gguf")
    assert all(after[name] == before[name] for name in before if "_exps" in name)
    assert after["blk.5.attn_q.weight"][0] == "Q8_0"


def test_floats_mix_in_hf(tiny, precision, tmp_path):
    rules = precision("{role: final_norm, type: f32}", "{group: experts, layers: [1], type: f16}")
    refold.convert(tiny("mixtral"), tmp_path / "out", precision=rules)
    expected = {
        name: tensor.half() if re.search(r"layers\.1\..*experts", name) else tensor
        for name, tensor in models.tensors(tiny("mixtral")).items()
    }
    expected["model.norm.weight"] = expected["model.norm.weight"].float()
    models.assert_same_bits(models.tensors(tmp_path / "out"), expected)


def test_fp8_for_the_experts_alone(teacher, precision):
    rules = precision("{group: experts, type: fp8}", "{type: keep}")
    types = planned(teacher, rules, "hf", quant="fp8")
    assert with_type(types, "F8_E4M3") == {n for n in types if re.search("experts.*weight$", n)}
    assert len(with_type(types, "F8_E4M3")) == 2 * 12 * 3


def test_an_unknown_architecture_goes_by_names(precision, tmp_path):
    names = ["layers.3.mlp.experts.0.w", "layers.4.mlp.experts.0.w", "layers.4.shared_experts.w"]
    state = {name: torch.ones(2, 3) for name in names}
    state["layers.4.mlp.experts.0.ids"] = torch.ones(2, 3, dtype=torch.int32)
    source = models.save(tmp_path / "source", state, {"model_type": "novel"})
    types = planned(
        source,
        precision("{group: experts, layers: 4-9, type: f16}"),
        "hf",
        accept="missing_tensors",
    )
    assert with_type(types, "F16") == {names[1]}


def test_roles_in_one_tensor_need_one_type(tiny, precision):
    with pytest.raises(refold.RefoldError, match=r"qkv_proj.weight holds q, k, v in one tensor"):
        planned(tiny("phi3"), precision("{role: v, type: f32}"), "hf")
    types = planned(
        tiny("phi3"), precision("{role: v, type: f32}", "{role: [q, k], type: f32}"), "hf"
    )
    assert with_type(types, "F32") == {name for name in types if "qkv_proj" in name}


def test_a_shadowed_rule_is_a_warning(teacher, precision, tmp_path):
    rules = precision("{type: q8_0}", "{group: experts, type: q4_0}")
    report = refold.convert(teacher, tmp_path / "out.gguf", precision=rules, dry_run=True)
    assert [w for w in report.warnings if "rule 2 (group: experts, type: q4_0) has no effect" in w]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("{layers: 2-5, type: q8_0}", r"rule 2 \(layers: 2-5, type: q8_0\) matches no tensor"),
        ("{role: gate, type: q8_0}", "rule 2 .* matches no tensor"),
        ("{role: router, type: q8_0}", "rule 2 .* matches no tensor"),
        ("{role: query, type: q8_0}", "rule 2: `role` takes embed, "),
        ("{role: [], type: q8_0}", "`role` takes"),
        ("{group: expert, type: q8_0}", "`group` takes experts or other"),
        ("{layers: 3-1, type: q8_0}", "`layers` takes"),
        ("{layers: -1, type: q8_0}", "`layers` takes"),
        ("{layers: true, type: q8_0}", "`layers` takes"),
        ("{name: {a: b}, type: q8_0}", "`name` takes"),
        ("{layer: 1, type: q8_0}", "rule 2 has layer. A rule can have"),
        ("{role: q}", "rule 2 needs a type"),
        ("q8_0", "rule 2 needs a type"),
        ("{type: q4_k_m}", "q4_k_m is not a type.*goes in --quant"),
        ("{type: [q4_0]}", "is not a type"),
        ("{type: nvfp4}", "can keep NVFP4 blocks but cannot make them"),
        ("{type: fp8}", "gguf layout cannot store this tensor as FP8"),
        ("{type: q4_0, method: absmax}", "go with the type tq1_0 or tq2_0"),
        ("{type: tq2_0, method: mean}", "absmax or absmean"),
        ("{type: tq2_0, group_size: 0}", "`group_size` is a number"),
        (
            "{group: experts, type: tq2_0, group_size: 96}",
            "_exps.weight: rows of 256 values do not",
        ),
        ("{group: experts, type: tq2_0, group_size: 64}", "a scale for each 64 .* whole blocks"),
    ],
)
def test_a_bad_rule_is_named(rule, message, teacher, precision):
    with pytest.raises(refold.RefoldError, match=message):
        planned(teacher, precision("{role: embed, type: f16}", rule))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version: 2\nsteps: []", "version 2, which is newer.*Upgrade refold"),
        ("rules: [{type: f16}]", "needs a `version`"),
        ("version: 1\nrules: []", "needs `rules`"),
        ("version: 1\ndefault: f16\nrules: [{type: f16}]", "has default"),
        ("version: 1\nrules: [{name: *.weight}]", "not valid YAML"),
    ],
)
def test_a_bad_map_is_named(text, message, teacher, tmp_path):
    (tmp_path / "map.yaml").write_text(text)
    with pytest.raises(refold.RefoldError, match=f"map.yaml.*{message}"):
        planned(teacher, tmp_path / "map.yaml")


@pytest.mark.parametrize("kind", ["tq1_0", "tq2_0"])
def test_llama_cpp_runs_ternary_experts_with_q8_0_elsewhere(kind, teacher, precision, tmp_path):
    rules = precision(f"{{group: experts, type: {kind}, method: absmean}}", "{type: q8_0}")
    refold.convert(teacher, tmp_path / "out.gguf", precision=rules, verify=True)
    types = {name: stored[0] for name, stored in llama_cpp.tensors(tmp_path / "out.gguf").items()}
    assert set(types.values()) == {kind.upper(), "Q8_0", "F32"}
    assert with_type(types, kind.upper()) == {name for name in types if "_exps" in name}
    result = llama_cpp.run("llama-simple", "-m", tmp_path / "out.gguf", "-n", 8, "-ngl", 0, "name")
    assert re.search(r"decoded [1-8] tokens", result.stderr) and "name" in result.stdout


@pytest.mark.parametrize("kind", ["TQ1_0", "TQ2_0"])
def test_absmax_in_blocks_of_256_is_ggmls_encoder(kind, teacher, down, precision, tmp_path):
    rules = precision(f"{{name: {DOWN}, type: {kind}, method: absmax}}")
    ours = refold.open(teacher, to="gguf", precision=rules)[DOWN].packed
    assert ours.tobytes() == libggml.quantize(kind, down.reshape(-1, 512).numpy()).tobytes()


@pytest.mark.parametrize(
    ("method", "size"), [("absmean", 8), ("absmax", 128), ("absmean", 256), ("absmax", "row")]
)
def test_a_ternary_student(method, size, teacher, down, precision, tmp_path):
    student, out = tmp_path / "student", tmp_path / "out.gguf"
    rules = precision(f"{{name: {DOWN}, type: tq1_0, method: {method}, group_size: {size}}}")
    refold.convert(teacher, student, to="codebook", precision=rules, verify=True)
    size = 512 if size == "row" else size
    groups = down.unflatten(-1, (-1, size)).double()
    scales = groups.abs().amax(-1) if method == "absmax" else groups.abs().mean(-1)
    ratios = (groups / scales[..., None]).flatten(-2)
    arrays, clear = students.load(student), (ratios.abs() - 0.5).abs() > 1e-6
    codes = arrays[f"{DOWN}.codes"]
    assert torch.equal(arrays[f"{DOWN}.scales"], scales.float().half().float())
    assert torch.equal(codes[clear], ratios.round().clamp(-1, 1).to(torch.int8)[clear])
    weight = (codes * arrays[f"{DOWN}.scales"].repeat_interleave(size, -1)).numpy()

    if size % 256:
        with pytest.raises(refold.RefoldError, match=f"{DOWN}: has a scale for each {size} values"):
            refold.convert(student, out)
    else:
        assert refold.convert(student, out, verify=True).lossy == []
        assert decoded(out, DOWN)[0] == "TQ1_0"
        np.testing.assert_array_equal(decoded(out, DOWN)[1], weight)
    other = "F16" if size % 256 else "TQ2_0"
    rules = precision(f"{{name: {DOWN}, type: {other}}}")
    refold.convert(student, tmp_path / "other.gguf", precision=rules)
    assert decoded(tmp_path / "other.gguf", DOWN)[0] == other
    np.testing.assert_array_equal(decoded(tmp_path / "other.gguf", DOWN)[1], weight)


@pytest.mark.parametrize("layout", ["hf", "gpt-oss"])
def test_mxfp4_experts_beside_a_wider_embedding(layout, tiny, precision):
    rules = precision("{group: experts, type: mxfp4}", "{role: embed, type: f32}")
    stored = refold.open(tiny("gpt_oss"), to=layout, quant="mxfp4", precision=rules)
    assert len([name for name in stored if name.endswith("blocks")]) == 4
    [wide] = [name for name, tensor in stored.items() if tensor.dtype == np.float32]
    assert "embed" in wide and "unembed" not in wide
