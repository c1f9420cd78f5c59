"""Adapters that mlx-lm made, judged by PEFT and llama.cpp, and PEFT's, judged by mlx-lm."""

import json
import sys
from unittest import mock

import pytest

import refold
from tests.families import tiny
from tests.layouts.mlx import engine
from tests.layouts.mlx.engine import mx
from tests.support import adapters, llama_cpp, models, oracles

tuner = oracles.module("mlx_lm.tuner.utils")
IDS = list(range(3, 300, 23))
ENDS = ["model.embed_tokens", "self_attn.v_proj"]


def bases(tmp_path, name, **changes):
    hf = tiny.save(name, tmp_path / "hf", **changes)
    refold.convert(hf, tmp_path / "mlx", to="mlx", dtype="f32")
    return hf, tmp_path / "mlx"


def trained(base, folder, method="lora", layers=1, **parameters):
    """Save an adapter as `mlx_lm.lora` does, with each value moved at random."""
    model = engine.load(base)
    model.freeze()
    parameters = {"rank": 5, "dropout": 0.0, "scale": 1.5} | parameters
    if method == "full":
        model.layers[-1].unfreeze()
    else:
        tuner.linear_to_lora_layers(model, layers, parameters, use_dora=method == "dora")
    mx.random.seed(0)
    held = engine.flattened(model.trainable_parameters())
    folder.mkdir()
    moved = {name: tensor + 0.05 * mx.random.normal(tensor.shape) for name, tensor in held}
    mx.save_safetensors(str(folder / "adapters.safetensors"), moved)
    config = {"fine_tune_type": method, "num_layers": layers, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"model": "acme/base"}))
    return folder


def adapted_logits(base, adapter, ids=IDS):
    model = tuner.load_adapters(engine.load(base), str(adapter))
    model.eval()
    logits = models.torch.tensor(engine.logits(model, ids))
    assert tiny.error(engine.logits(engine.load(base), ids), logits) > 0.02
    return logits


CASES = {
    "lora": ("llama", {}, {}),
    "dora": ("llama", {}, {"method": "dora", "layers": 2}),
    "embedding": ("llama", {}, {"keys": [*ENDS, "lm_head"]}),
    "tied": ("llama", {"tie_word_embeddings": True}, {"keys": ENDS}),
    "fused": ("phi3", {}, {}),
    "experts": ("qwen3_moe", {}, {}),
    "wrapped": ("qwen3_5_text", {}, {"layers": 2}),
    "full": ("qwen3_5_text", {}, {"method": "full"}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_merge_and_peft_give_the_logits_of_mlx_lm(case, tmp_path):
    name, changes, training = CASES[case]
    hf, mlx = bases(tmp_path, name, **changes)
    adapter = trained(mlx, tmp_path / "adapter", **training)
    expected = adapted_logits(mlx, adapter)
    refold.convert(hf, tmp_path / "merged", lora=adapter, dtype="f32")
    assert (
        tiny.error(models.logits(tiny.load(name, tmp_path / "merged"), [IDS])[0], expected) < 1e-4
    )
    refold.convert(mlx, tmp_path / "merged-mlx", lora=adapter, to="mlx")
    assert tiny.error(engine.logits(engine.load(tmp_path / "merged-mlx"), IDS), expected) < 1e-4
    if case == "full":
        with pytest.raises(refold.RefoldError, match="only whole tensors"):
            refold.convert(adapter, tmp_path / "peft", base=hf)
        return
    refold.convert(adapter, tmp_path / "peft", base=hf, verify=True)
    refold.convert(adapter, tmp_path / "copy", to="mlx", base=mlx)
    assert tiny.error(adapted_logits(mlx, tmp_path / "copy"), expected) < 1e-5
    if case == "experts":  # PEFT adapts transformers' experts only as stacks
        refold.convert(adapter, tmp_path / "peft", base=hf, experts="fused", force=True)
    model = adapters.loaded(tiny.load(name, hf), tmp_path / "peft")
    assert tiny.error(models.logits(model, [IDS])[0], expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"k_proj": 7}, "layers_to_transform": [0]}),
        ("llama", {"use_dora": True}),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"]}),
        ("qwen3_5_text", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_mlx_lm_runs_an_adapter_of_peft(name, config, tmp_path):
    hf, mlx = bases(tmp_path, name, **({"n_inner": None} if name == "gpt2" else {}))
    tuned = adapters.train(tiny.load(name, hf), tmp_path / "peft", **config)
    refold.convert(tmp_path / "peft", tmp_path / "adapter", to="mlx", base=hf, verify=True)
    expected = models.logits(tuned, [IDS])[0]
    assert tiny.error(adapted_logits(mlx, tmp_path / "adapter"), expected) < 1e-4


def test_gguf_both_ways(tmp_path):
    hf, mlx = bases(tmp_path, "llama")
    adapter, model = trained(mlx, tmp_path / "adapter", layers=2), tmp_path / "model.gguf"
    refold.convert(hf, model, dtype="f32")
    refold.convert(adapter, tmp_path / "adapter.gguf", base=mlx)
    ids, actual = llama_cpp.logits(model, tiny.PROMPT, "--lora", tmp_path / "adapter.gguf")
    expected = adapted_logits(mlx, adapter, ids)
    assert tiny.error(actual, expected) < 5e-3
    refold.convert(tmp_path / "adapter.gguf", tmp_path / "back", to="mlx", base=model)
    assert tiny.error(adapted_logits(mlx, tmp_path / "back", ids), expected) < 1e-5


def test_a_run_of_the_real_trainer_merges(tmp_path):
    hf, mlx = bases(tmp_path, "llama")
    (tmp_path / "data").mkdir()
    for split in ("train", "valid"):
        lines = [json.dumps({"text": tiny.PROMPT})] * 4
        (tmp_path / "data" / f"{split}.jsonl").write_text("\n".join(lines))
    flags = "--train --iters 2 --save-every 1 --num-layers 1 --learning-rate 0.01 --val-batches 1"
    places = ["--model", mlx, "--data", tmp_path / "data", "--adapter-path", tmp_path / "run"]
    with mock.patch.object(sys, "argv", ["lora", *flags.split(), *map(str, places)]):
        oracles.module("mlx_lm.lora").main()
    expected = adapted_logits(mlx, tmp_path / "run")
    for step, same in (("", True), ("0000001_adapters.safetensors", False)):
        refold.convert(hf, tmp_path / "out", lora=tmp_path / "run" / step, dtype="f32", force=True)
        assert (tiny.error(models.logits(tmp_path / "out", [IDS])[0], expected) < 1e-4) == same


@pytest.mark.parametrize(
    ("name", "changes", "config", "cause"),
    [
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}, "tied"),
        ("llama", {}, {"modules_to_save": ["norm"]}, "whole tensors"),
        ("llama", {}, {"target_modules": ["embed_tokens"], "use_dora": True}, "by token"),
        ("deepseek_v3", {}, {"target_modules": ["kv_b_proj"]}, "not stored as a plain matrix"),
    ],
)
def test_what_mlx_lm_would_run_differently_is_refused(name, changes, config, cause, tmp_path):
    hf = tiny.save(name, tmp_path / "hf", **changes)
    adapters.train(tiny.load(name, hf), tmp_path / "peft", **config)
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(tmp_path / "peft", tmp_path / "out", to="mlx", base=hf)


def test_an_adapter_needs_its_model_and_its_scale(tmp_path):
    hf, mlx = bases(tmp_path, "llama")
    adapter = trained(mlx, tmp_path / "adapter")
    with pytest.raises(refold.RefoldError, match=r"--base\. It names 'acme/base'"):
        refold.convert(adapter, tmp_path / "out")
    refold.convert(adapter, tmp_path / "expected", base=hf)
    (adapter / "adapter_config.json").unlink()
    with pytest.raises(refold.RefoldError, match="--set lora_alpha"):
        refold.convert(adapter, tmp_path / "out", base=hf)
    refold.convert(adapter, tmp_path / "out", base=hf, set={"lora_alpha": 7.5})
    assert refold.diff(tmp_path / "out", tmp_path / "expected").verdict == "identical"
