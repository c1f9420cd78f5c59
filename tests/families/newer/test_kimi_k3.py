"""Kimi K3, which transformers lacks. mlx-lm's own reading of a release's files is the reference."""

import json

import pytest

import refold
from refold.catalog.wrappers import language_config
from refold.layouts.common.resolve_config import describe_stated
from refold.layouts.gguf.hyperparameters import write_config
from refold.spellings.gguf.architectures import architecture_of
from refold.tensors.notes import Notes
from tests.families import checks, tiny
from tests.families.newer import library
from tests.families.newer.test_families import IDS
from tests.layouts.gguf import home_made
from tests.layouts.mlx import engine
from tests.support import llama_cpp, models, oracles
from tests.support.models import torch

SIZES = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 600, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 6, "attn_res_block_size": 2}
SIZES |= {"q_lora_rank": 160, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
SIZES |= {"v_head_dim": 64, "num_experts": 12, "num_experts_per_token": 3}
SIZES |= {"moe_intermediate_size": 96, "routed_expert_hidden_size": 128}
SIZES |= {"activation_situ_beta": 1.5, "activation_situ_linear_beta": 2.5}
LINEAR = {"num_heads": 6, "head_dim": 32, "kda_layers": [1, 2, 4], "full_attn_layers": [3]}

EACH = {f"{name}.weight": (256,) for name in ("input_layernorm", "post_attention_layernorm")}
for mix in ("self_attention_res", "mlp_res"):
    EACH |= {f"{mix}_norm.weight": (256,), f"{mix}_proj.weight": (1, 256)}
DELTA = {f"{name}_proj.weight": (192, 256) for name in "qkvg"} | {"o_proj.weight": (256, 192)}
DELTA |= {f"{name}_conv1d.weight": (192, 1, 4) for name in "qkv"} | {"o_norm.weight": (32,)}
DELTA |= {"f_a_proj.weight": (32, 256), "f_b_proj.weight": (192, 32), "b_proj.weight": (6, 256)}
DELTA |= {"A_log": (32,), "dt_bias": (192,)}
LATENT = {"q_a_proj": (160, 256), "q_a_layernorm": (160,), "q_b_proj": (288, 160)}
LATENT |= {"kv_a_proj_with_mqa": (80, 256), "kv_a_layernorm": (64,), "kv_b_proj": (576, 64)}
LATENT = {
    f"{n}.weight": s for n, s in (LATENT | {"g_proj": (384, 256), "o_proj": (256, 384)}).items()
}


def mlp(prefix, inner, outer=256, names=("gate_proj", "up_proj", "down_proj")):
    shapes = ((inner, outer), (inner, outer), (outer, inner))
    return {f"{prefix}.{name}.weight": shape for name, shape in zip(names, shapes, strict=True)}


def mixture():
    own = {"gate.weight": (12, 256), "gate.e_score_correction_bias": (12,)}
    own |= {
        "routed_expert_down_proj.weight": (128, 256),
        "routed_expert_up_proj.weight": (256, 128),
    }
    own |= {"routed_expert_norm.weight": (128,)} | mlp("shared_experts", 192)
    for expert in range(12):
        own |= mlp(f"experts.{expert}", 96, 128, ("w1", "w3", "w2"))
    return {f"block_sparse_moe.{name}": shape for name, shape in own.items()}


def released_shapes():
    shapes = {"model.embed_tokens.weight": (600, 256), "lm_head.weight": (600, 256)}
    shapes |= {f"model.{name}.weight": (256,) for name in ("norm", "output_attn_res_norm")}
    shapes["model.output_attn_res_proj.weight"] = (1, 256)
    for layer in range(4):
        own = {f"self_attn.{n}": s for n, s in (LATENT if layer == 2 else DELTA).items()}
        own |= EACH | (mixture() if layer else mlp("mlp", 512))
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    return {f"language_model.{name}": shape for name, shape in shapes.items()}


def real_config():
    return json.loads(
        oracles.file(oracles.REAL.parent / "releases/kimi-k3/config.json").read_text()
    )


def save(folder, packed):
    """With the real config's keys, and as it has them, experts in MXFP4."""
    config, generator, tensors = real_config(), torch.Generator().manual_seed(0), {}
    config["text_config"] |= SIZES | tiny.TOKENS
    config["text_config"]["linear_attn_config"] |= LINEAR
    if not packed:
        del config["text_config"]["quantization_config"]
    for name, shape in released_shapes().items():
        noise = torch.randn(shape, generator=generator)
        if packed and ".experts." in name:
            codes, scales = ((shape[0], shape[1] // step) for step in (2, 32))
            tensors[f"{name}_packed"] = torch.randint(256, codes, generator=generator).byte()
            tensors[f"{name}_scale"] = torch.randint(120, 123, scales, generator=generator).byte()
        else:
            tensors[name] = (noise * 0.06 if noise.ndim > 1 else 1 + noise * 0.1).bfloat16()
    tensors["vision_tower.encoder.final_layernorm.weight"] = torch.ones(8).bfloat16()
    home_made.save_bpe(models.save(folder, tensors, config | tiny.TOKENS))
    return folder


def mlx_logits(folder):
    model = engine.load(folder)
    model.set_dtype(engine.mx.float32)
    return torch.as_tensor(engine.logits(model, IDS))


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return save(tmp_path_factory.mktemp("k3") / "hf", packed=False)


def test_llama_cpp_and_mlx_lm_run_our_files_as_mlx_lm_runs_the_release(floats, tmp_path):
    expected, options = mlx_logits(floats), {"text_only": True, "verify": True, "dtype": "f32"}
    refold.convert(floats, tmp_path / "model.gguf", **options)
    assert tiny.error(library.logits(tmp_path / "model.gguf", IDS), expected) < checks.BOUND
    refold.convert(floats, tmp_path / "mlx", to="mlx", **options)
    assert tiny.error(mlx_logits(tmp_path / "mlx"), expected) < 1e-4
    refold.convert(tmp_path / "model.gguf", tmp_path / "back", base=floats)
    assert tiny.error(mlx_logits(tmp_path / "back"), expected) < 1e-4


def test_its_types_are_those_of_each_quantizer(floats, tmp_path):
    library.assert_same_types(floats, tmp_path, text_only=True)
    options = {"to": "mlx", "quant": "q4", "set": {"group_size": 32}, "text_only": True}
    refold.convert(floats, tmp_path / "q4", **options)
    theirs = engine.convert(floats, tmp_path / "their-q4", 4, 32)
    assert engine.tensors_in(tmp_path / "q4").keys() == engine.tensors_in(theirs).keys()


def test_its_converter_writes_the_same_model_of_mxfp4_experts(tmp_path):
    folder = save(tmp_path / "hf", packed=True)
    refold.convert(folder, tmp_path / "ours.gguf", text_only=True, verify=True)
    theirs = library.convert(folder, tmp_path / "theirs.gguf", raw_config=True)
    ours, others = (llama_cpp.tensors(path) for path in (tmp_path / "ours.gguf", theirs))
    assert {n: t[0] for n, t in ours.items()} == {n: t[0] for n, t in others.items()}
    report = refold.diff(tmp_path / "ours.gguf", theirs)
    assert (report.mismatches, report.config) == ([], [])


def test_the_real_config_has_keys_that_llama_cpp_runs_as_it_is():
    model, notes = describe_stated(language_config(real_config()), {}), Notes()
    optional = dict.fromkeys(("blk.1.ffn_routed_norm.weight", "blk.3.attn_gate.weight"))
    keys = write_config(architecture_of(model), model, optional, "gguf", notes).keys
    notes.require_accepted()
    assert keys["kimi-k3.expert_count"].plain == 896
