"""The families that transformers has no class for. Their own code never runs."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import pytest

import refold
from refold.catalog import all_families
from tests.families import checks, own_code, tiny
from tests.families.own_code import RELEASES
from tests.layouts.mlx import engine as mlx
from tests.support import cli, llama_cpp, models, sparse
from tests.support.models import torch, transformers

IDS = list(range(3, 300, 23))
IN_MLX = [name for name in RELEASES if all_families()[name].spellings("mlx")]


class Case:
    def __init__(self, name, root, release=None):
        self.name, self.root, self.release = name, root, release or RELEASES[name]
        model = self.release.stock_model()
        self.folder = self.release.save(root / "release", model)
        self.model, self.gguf = model.float(), root / "model.gguf"
        for module in self.model.modules():  # BF16 has rounded these
            if hasattr(module, "inv_freq"):
                module.inv_freq = type(module)(model.config).inv_freq
        self.logits = models.logits(self.model, [IDS])[0]

    def llama_cpp_error(self, **options):
        refold.convert(self.folder, self.root / "f32.gguf", dtype="f32", force=True, **options)
        ids, actual = llama_cpp.logits(self.root / "f32.gguf", tiny.PROMPT)
        return tiny.error(actual, models.logits(self.model, [ids])[0])

    def mlx_error(self, folder):
        return tiny.error(mlx.logits(mlx.load(folder), IDS), self.logits)

    def assert_is_stock(self, folder):
        model, info = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
        info["unexpected_keys"] = [
            n for n in info["unexpected_keys"] if ".layers.3." not in n
        ]  # MTP
        assert not any(info.values()), info
        assert tiny.error(models.logits(model, [IDS])[0], self.logits) < 1e-5

    def assert_is_release(self, folder):
        weights = {n: t for n, t in models.tensors(self.folder).items() if "inv_freq" not in n}
        back, config = models.tensors(folder), models.config_of(folder)
        if "lm_head.weight" in back.keys() - weights.keys():  # mlx-lm needed it untied
            weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
        models.assert_same_bits(back, weights)
        for key, value in models.config_of(self.folder).items():
            if value is not None and key not in ("block_configs", "rope_scaling"):
                assert config[key] == (pytest.approx(value) if type(value) is float else value), key
        assert all((folder / name).read_text() == text for name, text in own_code.CODE.items())
        report = refold.diff(self.folder, folder)
        assert report.passed, report.config


@pytest.fixture(scope="module", params=RELEASES)
def case(request, tmp_path_factory):
    case = Case(request.param, tmp_path_factory.mktemp(request.param))
    case.report = refold.convert(case.folder, case.gguf, verify=True)
    return case


def converted(case, path):
    """llama.cpp's converter's file. Each class knows only its own tokenizer, so it has none."""
    source = shutil.copytree(case.folder, path.with_suffix(""))
    config = models.config_of(source)
    if case.release.converter_class:
        config["architectures"] = [case.release.converter_class]
        models.save(
            source, {n: t.clone() for n, t in models.tensors(source).items() if "mtp" not in n}
        )
    (source / "config.json").write_text(json.dumps(config))
    module = llama_cpp.script("convert_hf_to_gguf")
    converter = module.ModelBase.from_model_architecture(config["architectures"][0])
    with mock.patch.object(converter, "set_vocab", lambda _: None):
        return llama_cpp.convert(source, path, raw_config=True)


def test_each_has_a_release_here():
    own = [name for name, f in all_families().items() if f.own_code and f.spellings("hf")]
    assert sorted(own) == sorted([*RELEASES, "kimi_k3_text", "minimax_m1"])  # those are in newer/


def test_llama_cpp_computes_the_logits_of_transformers(case):
    assert (case.report.family, case.report.mended) == (case.name, [])
    assert case.llama_cpp_error() < checks.BOUND


def test_the_converter_writes_the_same_tensors_and_keys(case, tmp_path):
    theirs = converted(case, tmp_path / "theirs.gguf")
    ours, expected = llama_cpp.tensors(case.gguf), llama_cpp.tensors(theirs)
    assert {name: t[:2] for name, t in ours.items()} == {
        name: t[:2] for name, t in expected.items()
    }
    assert {name for name in ours if ours[name] != expected[name]} <= {"rope_freqs.weight"}
    assert refold.diff(case.gguf, theirs).mismatches == []
    keys, stated = llama_cpp.metadata(case.gguf), llama_cpp.metadata(theirs)
    name = stated["general.architecture"][1]
    assert keys["general.architecture"][1] == name
    for key in (key for key in stated.keys() & keys.keys() if key.startswith(name)):
        assert keys[key][1] == pytest.approx(stated[key][1]), key
    lost = {"rope_scaling": case.release.keys["rope_scaling"]} if case.name == "internlm3" else {}
    refold.convert(theirs, tmp_path / "back", base=case.folder, set=lost)
    case.assert_is_release(tmp_path / "back")


def test_q4_k_m_is_llama_quantizes(case, tmp_path):
    refold.convert(case.folder, tmp_path / "ours.gguf", quant="q4_k_m")
    theirs = llama_cpp.quantize(case.gguf, tmp_path / "theirs.gguf", "q4_k_m")
    llama_cpp.assert_same_tensors(tmp_path / "ours.gguf", theirs)


def test_it_comes_back_with_the_code_of_its_base(case, tmp_path):
    refold.convert(case.gguf, tmp_path / "back", base=case.folder, verify=True)
    case.assert_is_release(tmp_path / "back")


def test_without_a_base_it_is_its_kin_or_is_refused(case, tmp_path):
    if case.release.kin is None:
        with pytest.raises(refold.RefoldError, match="--base"):
            refold.convert(case.gguf, tmp_path / "back")
        return
    report = refold.convert(case.gguf, tmp_path / "back", verify=True)
    assert report.mended == ["own_code"]
    assert models.config_of(tmp_path / "back")["model_type"] == case.release.kin
    case.assert_is_stock(tmp_path / "back")


def test_a_copy_keeps_its_code_whatever_is_changed(case, tmp_path):
    refold.convert(case.folder, tmp_path / "copy", max_shard_size="1MB")
    assert models.config_of(tmp_path / "copy").items() >= models.config_of(case.folder).items()
    models.assert_same_bits(models.tensors(tmp_path / "copy"), models.tensors(case.folder))
    refold.convert(case.folder, tmp_path / "cut", layers="0-1", set={"rms_norm_eps": 0.5})
    config, stated = models.config_of(tmp_path / "cut"), models.config_of(case.folder)
    assert config[case.release.renamed.get("rms_norm_eps", "rms_norm_eps")] == 0.5
    assert config["auto_map"] == stated["auto_map"]
    assert config["model_type"] == stated.get("model_type", case.name)
    assert (tmp_path / "cut" / "modeling_own.py").exists()
    refold.convert(case.gguf, tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == case.gguf.read_bytes()


@pytest.mark.parametrize("case", IN_MLX, indirect=True)
def test_mlx_lm_computes_the_logits_of_transformers(case, tmp_path):
    refold.convert(case.folder, tmp_path / "bf16", to="mlx", verify=True)
    assert case.mlx_error(tmp_path / "bf16") < 1e-4
    refold.convert(case.folder, tmp_path / "q4", to="mlx", quant="q4", set={"group_size": 32})
    theirs = mlx.convert(tmp_path / "bf16", tmp_path / "their-q4", 4, 32)
    mlx.assert_same_tensors(tmp_path / "q4", theirs)
    refold.convert(tmp_path / "bf16", tmp_path / "back", base=case.folder)
    case.assert_is_release(tmp_path / "back")
    if case.release.kin:
        refold.convert(tmp_path / "bf16", tmp_path / "kin")
        case.assert_is_stock(tmp_path / "kin")


@pytest.mark.parametrize("case", ["exaone", "internlm3"], indirect=True)
def test_the_newest_transformers_agrees_with_the_fixture(case):
    case.assert_is_stock(case.folder)


def test_lings_head_gets_its_columns_normalised(tmp_path):
    release = RELEASES["bailing_moe"]
    case = Case("", tmp_path, replace(release, keys=release.keys | {"norm_head": True}))
    case.logits = torch.from_numpy(mlx.logits(mlx.load(case.folder), IDS))
    assert refold.convert(case.folder, case.gguf, verify=True).mended == ["norm_head"]
    assert tiny.error(models.logits(case.model, [IDS])[0], case.logits) > 0.1
    refold.convert(case.gguf, tmp_path / "kin")
    assert tiny.error(models.logits(tmp_path / "kin", [IDS])[0].float(), case.logits) < 0.02
    refold.convert(case.folder, tmp_path / "copy")
    models.assert_same_bits(models.tensors(tmp_path / "copy"), models.tensors(case.folder))


def test_a_cut_of_minicpm_keeps_the_multiplier_of_its_layers(tmp_path):
    case = Case("minicpm", tmp_path)
    del case.model.model.layers[2]
    assert case.llama_cpp_error(layers="0-1") < checks.BOUND


@pytest.mark.parametrize("layers", [((4, 2.625), (2, None)), ((None, 2.625), (2, 2.625))])
def test_layers_that_llama_cpp_gets_wrong_go_only_to_mlx(tmp_path, layers):
    case = Case("", tmp_path, own_code.searched(*layers))
    with pytest.raises(refold.RefoldError, match="needs attention in the first layer"):
        refold.convert(case.folder, case.gguf)
    refold.convert(case.folder, tmp_path / "mlx", to="mlx")
    assert case.mlx_error(tmp_path / "mlx") < 1e-4


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("chatglm", {"rope_ratio": 16}, "ChatGLM2-32K"),
        ("chatglm", {"multi_query_attention": False}, "multi_query_attention"),
        ("chatglm", {"position_encoding_2d": True}, "does not know"),
        ("qwen", {"visual": {"layers": 48}}, "does not know"),
        ("qwen", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("minicpm", {"sparse_config": {"topk": 64}}, "sparse_config"),
        ("minicpm", {"hidden_act": "relu"}, "hidden_act"),
        ("bailing_moe_v2", {"score_function": "softmax"}, "score_function"),
    ],
)
def test_other_maths_under_the_same_names_is_refused(tmp_path, name, keys, cause):
    release = replace(RELEASES[name], keys=RELEASES[name].keys | keys)
    folder = release.save(tmp_path / "release", release.stock_model())
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(folder, tmp_path / "model.gguf")


def test_chatglm2_32k_converts_with_the_flags_that_its_refusal_names(tmp_path):
    release, scaling = RELEASES["chatglm"], {"rope_type": "linear", "factor": 16.0}
    stock = release.stock | {"rope_theta": 10000.0, "rope_scaling": scaling}
    case = Case("", tmp_path, replace(release, stock=stock, keys=release.keys | {"rope_ratio": 16}))
    flags = {"rope_ratio": 1, "rope_scaling.rope_type": "linear", "rope_scaling.factor": 16}
    assert case.llama_cpp_error(set=flags) < checks.BOUND


@pytest.mark.parametrize("stretch", ["use_dynamic_ntk", "use_logn_attn"])
def test_the_first_qwen_gets_the_context_that_it_does_not_stretch(tmp_path, stretch):
    release = RELEASES["qwen"]
    case = Case(
        "", tmp_path, replace(release, keys=release.keys | {stretch: True, "seq_length": 96})
    )
    assert stretch in refold.convert(case.folder, case.gguf, verify=True).mended
    assert llama_cpp.metadata(case.gguf)["qwen.context_length"][1] == 96
    assert stretch in refold.convert(case.folder, tmp_path / "mlx", to="mlx").mended
    assert models.config_of(tmp_path / "mlx")["max_position_embeddings"] == 96
    for output in (case.gguf, tmp_path / "mlx"):
        refold.convert(output, tmp_path / "back", base=case.folder, force=True)
        case.assert_is_release(tmp_path / "back")


def test_mlx_lm_has_one_rotary_base_for_the_first_qwen(tmp_path):
    release, base = RELEASES["qwen"], 300.0
    changed = {"keys": release.keys | {"rotary_emb_base": base}}
    case = Case(
        "", tmp_path, replace(release, stock=release.stock | {"rope_theta": base}, **changed)
    )
    assert case.llama_cpp_error() < checks.BOUND
    with pytest.raises(refold.RefoldError, match="rope_theta"):
        refold.convert(case.folder, tmp_path / "mlx", to="mlx")


def released_shapes(config):
    """Return name: (type, shape). MLX is lazy, so this allocates no weights."""
    if config["model_type"] == "chatglm":  # which mlx-lm lacks
        with torch.device("meta"):
            stock = transformers.GlmForCausalLM(transformers.GlmConfig())
        state = RELEASES["chatglm"].names(stock.state_dict())
    else:
        model_class, arguments = mlx.utils._get_classes(config)
        state = dict(mlx.flattened(model_class(arguments.from_dict(config)).parameters()))
    return {name: ("BF16", tuple(t.shape)) for name, t in state.items() if "rope" not in name}


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("exaone-7.8b", "exaone"),
        ("glm4-9b", "chatglm"),
        ("mimo-7b", "mimo"),
        ("llama-3_3-nemotron-super-49b-v1", "nemotron-nas"),
    ],
)
def test_a_real_config_plans(real, tmp_path, folder, name):
    release = real.with_name("releases") / folder
    shapes = released_shapes(models.config_of(release))
    if name == "mimo":
        state = {key: torch.empty(shape, device="meta") for key, (_, shape) in shapes.items()}
        shapes = {key: ("BF16", tuple(t.shape)) for key, t in RELEASES[name].names(state).items()}
        shapes["model.mtp_layers.0.input_proj.weight"] = "BF16", (4096, 8192)
        index = models.config_of(release, "model.safetensors.index.json")
        assert shapes.keys() == index["weight_map"].keys()
    sparse.write_sparse(tmp_path / "model.safetensors", shapes)
    shutil.copy(release / "config.json", tmp_path)
    assert cli.run("inspect", tmp_path, "--json").json["family"] == name
    for layout in ("gguf", *["mlx"] * (name in IN_MLX)):
        quant = "q4_k_m" if layout == "gguf" else "q4"
        report = refold.convert(tmp_path, tmp_path / "out", to=layout, quant=quant, dry_run=True)
        assert (report.mended, report.accepted) == ([], [])
