"""Multimodal models that transformers has no class for: InternVL's first form, and MiniCPM-V."""

import json
import subprocess
import sys

import numpy as np
import pytest

import refold
from tests.families import checks, own_code, tiny, wrapped
from tests.support import dialects, llama_cpp, models, mtmd, oracles
from tests.support.models import torch, transformers

INTERNVL = tiny.listed("WRAPPED")["internvl"]


def with_code(folder, state, config):
    name = config["architectures"][0]
    code = {"auto_map": {"AutoModel": f"modeling_own.{name}"}}
    models.save(folder, {name: t.clone().contiguous() for name, t in state.items()}, config | code)
    for file, text in own_code.CODE.items():
        (folder / file).write_text(text)
    return folder


def assert_comes_back_with_its_base(release, path):
    back = path.with_name("back")
    refold.convert(path, back, base=release, verify=True)
    models.assert_same_bits(models.tensors(back), models.tensors(release))
    assert models.config_of(back)["auto_map"] == models.config_of(release)["auto_map"]
    assert (back / "modeling_own.py").exists()
    assert refold.diff(release, back).passed
    refold.convert(path, copy := path.with_name("copy.gguf"))
    copied, original = (each.with_name(f"mmproj-{each.name}") for each in (copy, path))
    assert copied.read_bytes() == original.read_bytes()


def save_internvl(folder, text=lambda state, config: (state, config)):
    """The stock model, under the names and keys of the release."""
    stock = models.config_of(INTERNVL.save(folder))
    changes = {"vision_tower": "vision_model", "encoder.layer.": "encoder.layers."}
    changes |= {"cls_token": "class_embedding", "position_embeddings": "position_embedding"}
    changes |= {"patch_embeddings.projection": "patch_embedding", "lambda_": "ls"}
    changes |= {"layernorm_before": "norm1", "layernorm_after": "norm2"}
    changes |= {"attention.projection_layer": "attn.proj", "multi_modal_projector": "mlp1"}
    changes |= {"mlp1.layer_norm": "mlp1.0", "linear_1": "1", "linear_2": "3"}
    state = own_code.replaced(models.tensors(folder), changes)
    for name in [name for name in state if ".attention.q_proj" in name]:
        parts = [state.pop(name.replace("q_proj", f"{each}_proj")) for each in "qkv"]
        state[name.replace("attention.q_proj", "attn.qkv")] = torch.cat(parts)
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    eyes = {key: stock["vision_config"][key] for key in (*sizes, "layer_norm_eps", "hidden_act")}
    eyes |= {"model_type": "intern_vit_6b", "image_size": 42, "patch_size": 7, "qkv_bias": True}
    eyes |= {"norm_type": "layer_norm", "qk_normalization": False}
    inner = stock["text_config"] | {"architectures": ["Qwen2ForCausalLM"]}
    config = {"architectures": ["InternVLChatModel"], "model_type": "internvl_chat"}
    config |= {"vision_config": eyes | {"architectures": ["InternVisionModel"]}}
    config |= {"downsample_ratio": 0.5, "ps_version": "v2", "select_layer": -1}
    config |= {"min_dynamic_patch": 1, "max_dynamic_patch": 6}
    state, config["llm_config"] = text(state, inner)
    return with_code(folder, state, config)


def test_internvl_comes_back_with_its_code_or_as_the_stock_model(tmp_path):
    release, stock = save_internvl(tmp_path / "release"), INTERNVL.save(tmp_path / "stock")
    report = refold.convert(release, tmp_path / "model.gguf", verify=True)
    assert any("class token" in text for text in report.warnings)
    assert_comes_back_with_its_base(release, tmp_path / "model.gguf")

    assert refold.convert(tmp_path / "model.gguf", tmp_path / "kin", verify=True).mended == [
        "own_code"
    ]
    kin, expected = wrapped.load(tmp_path / "kin"), wrapped.load(stock)
    torch.testing.assert_close(kin.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(
        INTERNVL.embeddings(kin, tmp_path / "kin"), INTERNVL.embeddings(expected, stock)
    )
    assert torch.equal(models.logits(kin), models.logits(expected))


def test_internvls_tower_is_the_converters(tmp_path):
    release = save_internvl(tmp_path / "release")
    refold.convert(release, tmp_path / "model.gguf")
    theirs = llama_cpp.convert(
        release, tmp_path / "theirs.gguf", "bf16", "--mmproj", raw_config=True
    )
    llama_cpp.assert_same_tensors(tmp_path / "mmproj-model.gguf", theirs)
    keys, expected = (llama_cpp.metadata(p) for p in (tmp_path / "mmproj-model.gguf", theirs))
    assert {k: v for k, v in expected.items() if k.startswith("clip.") and keys.get(k) != v} == {}


def test_internvl_with_internlm2_inside(tmp_path):
    def as_internlm2(state, config):
        prefix = "language_model."
        inner = {
            n.removeprefix(prefix): t for n, t in state.items() if prefix in n and "bias" not in n
        }
        inner = dialects.internlm2_names(inner, config["num_key_value_heads"])
        towers = {name: tensor for name, tensor in state.items() if prefix not in name}
        config |= {"model_type": "internlm2", "architectures": ["InternLM2ForCausalLM"]}
        return towers | {prefix + name: tensor for name, tensor in inner.items()}, config

    release = save_internvl(tmp_path / "release", as_internlm2)
    refold.convert(release, tmp_path / "model.gguf", verify=True)
    refold.convert(save_internvl(tmp_path / "qwen"), tmp_path / "qwen.gguf")
    llama_cpp.assert_same_tensors(tmp_path / "mmproj-model.gguf", tmp_path / "mmproj-qwen.gguf")
    refold.convert(release, tmp_path / "stock")
    assert wrapped.load(tmp_path / "stock").config.text_config.model_type == "llama"


def test_internvls_first_order_of_tokens_is_refused(tmp_path):
    release = save_internvl(tmp_path / "release")
    (release / "config.json").write_text(
        json.dumps(models.config_of(release) | {"ps_version": "v1"})
    )
    with pytest.raises(refold.RefoldError, match="ps_version"):
        refold.convert(release, tmp_path / "model.gguf")


class Resampler(torch.nn.Module):
    """MiniCPM-V's, as its paper has it: queries attend to patches, whose keys have sinusoids."""

    def __init__(self):
        super().__init__()
        self.query = torch.nn.Parameter(torch.empty(5, 256))
        self.proj = torch.nn.Parameter(torch.empty(256, 256))
        self.kv_proj = torch.nn.Linear(48, 256, bias=False)
        self.attn = torch.nn.MultiheadAttention(256, 2)
        self.ln_q, self.ln_kv, self.ln_post = (torch.nn.LayerNorm(256, 1e-6) for _ in range(3))

    def forward(self, patches, side):
        rows, columns = torch.meshgrid(torch.arange(side), torch.arange(side), indexing="ij")
        angles = (
            each.reshape(-1, 1) * 10000 ** -(torch.arange(64) / 64) for each in (columns, rows)
        )
        places = torch.cat([wave for each in angles for wave in (each.sin(), each.cos())], 1)
        values = self.ln_kv(self.kv_proj(patches))
        return (
            self.ln_post(self.attn(self.ln_q(self.query), values + places, values)[0]) @ self.proj
        )


EYES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "patch_size": 2}
EYES |= {"num_attention_heads": 3, "image_size": 140}


def save_minicpm_v(folder, version, text):
    config = models.config_of(tiny.save(text, folder))
    eyes = transformers.Idefics2VisionConfig(**EYES)
    tower = transformers.models.idefics2.modeling_idefics2.Idefics2VisionTransformer(eyes)
    modules = {"vpm": tiny.randomized(tower), "resampler": tiny.randomized(Resampler())}
    state = {f"llm.{name}": tensor for name, tensor in models.tensors(folder).items()}
    state |= torch.nn.ModuleDict(modules).state_dict()
    config |= {"architectures": ["MiniCPMV"], "model_type": "minicpmv", "version": version}
    config |= {"vision_config": EYES | {"model_type": "siglip_vision_model"}, "query_num": 5}
    config |= {"image_size": 20, "patch_size": 2, "drop_vision_last_layer": False}
    config |= {"slice_config": {"max_slice_nums": 9, "patch_size": 2, "model_type": "minicpmv"}}
    pixels = {"norm_mean": [0.5] * 3, "norm_std": [0.5] * 3, "scale_resolution": 20}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    return with_code(folder, state, config), *modules.values()


@pytest.mark.parametrize(("version", "text"), [(2.6, "qwen2"), (4.0, "llama"), (4.5, "qwen3")])
def test_minicpm_v_in_llama_cpp_and_back(tmp_path, version, text):
    release, tower, resampler = save_minicpm_v(tmp_path / "release", version, text)
    path, alone = tmp_path / "model.gguf", tiny.save(text, tmp_path / "text")
    assert refold.convert(release, path, verify=True).family == text
    refold.convert(alone, tmp_path / "text.gguf")
    llama_cpp.assert_same_tensors(path, tmp_path / "text.gguf")

    refold.convert(release, tmp_path / "f32.gguf", dtype="f32")
    image = np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8)
    with torch.no_grad():
        pixels = torch.from_numpy(image / 127.5 - 1).float().permute(2, 0, 1)[None]
        expected = resampler.float()(tower.float()(pixels).last_hidden_state[0], 10)
    actual = mtmd.embeddings(tmp_path / "f32.gguf", tmp_path / "mmproj-f32.gguf", image)
    assert tiny.error(actual, expected) < checks.BOUND

    with pytest.raises(refold.RefoldError, match="--base"):
        refold.convert(path, tmp_path / "back")
    assert_comes_back_with_its_base(release, path)
    refold.convert(release, tmp_path / "alone", text_only=True)
    assert torch.equal(
        models.logits(tiny.load(text, tmp_path / "alone")), models.logits(tiny.load(text, alone))
    )


@pytest.mark.slow
def test_minicpm_vs_tower_is_that_of_llama_cpps_script(tmp_path):
    release, tower, resampler = save_minicpm_v(tmp_path / "release", 2.6, "qwen2")
    refold.convert(release, tmp_path / "model.gguf")
    torch.save({n: t.float() for n, t in tower.state_dict().items()}, release / "minicpmv.clip")
    projector = {f"resampler.{name}": t.float() for name, t in resampler.state_dict().items()}
    torch.save(projector, release / "minicpmv.projector")
    script = "tools/mtmd/legacy-models/minicpmv-convert-image-encoder-to-gguf.py"
    flags = ["-m", release, "--minicpmv-projector", release / "minicpmv.projector", "--use-f32"]
    flags += ["--output-dir", tmp_path / "theirs", "--minicpmv_version", "3"]
    command = [sys.executable, oracles.file(oracles.LLAMA_CPP_SCRIPTS / script), *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    [theirs] = (tmp_path / "theirs").glob("*.gguf")
    refold.convert(tmp_path / "model.gguf", tmp_path / "back", mmproj=theirs, base=release)
    back, expected = models.tensors(tmp_path / "back"), models.tensors(release)
    torch.testing.assert_close(back, expected, rtol=0, atol=0, check_dtype=False)
