import re
import shutil

import numpy as np
import pytest

import refold
from refold.lora.merged import Merged
from refold.model.adapter import Update
from refold.tensors.codec import BF16, F32
from refold.tensors.leaves import InMemory
from tests.support import adapters, cli, models, oracles
from tests.support.adapters import LINEAR, assert_same_logits, train
from tests.support.models import torch, transformers

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
BOTH_ENDS = ["embed_tokens", "lm_head"]


def assert_merges_like_peft(base, tuned, folder, load=models.load, **options):
    """The weights are those of `merge_and_unload`, and the logits those of the unmerged adapter."""
    report = refold.convert(base, folder / "out", lora=folder / "peft", verify=True, **options)
    merged = load(folder / "out")
    assert_same_logits(merged, tuned)
    expected = tuned.merge_and_unload().state_dict()
    torch.testing.assert_close(merged.state_dict(), expected, atol=1e-6, rtol=1e-5)
    return report


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("llama", {"r": 11, "use_rslora": True}),
        (
            "llama",
            {"rank_pattern": {"k_proj": 2, r"1\.mlp\..*": 9}, "alpha_pattern": {"v_proj": 3}},
        ),
        ("llama", {"use_dora": True, "target_modules": LINEAR + BOTH_ENDS}),
        ("llama", {"target_modules": BOTH_ENDS}),
        ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("qwen2", {"bias": "all", "target_modules": ["q_proj"]}),
        ("qwen2", {"bias": "lora_only"}),
        ("qwen2", {"lora_bias": True, "target_modules": ["k_proj", "v_proj"]}),
        ("cohere", {"use_dora": True}),
        ("phi3", {"target_modules": "all-linear", "use_dora": True}),
        ("gemma2", {"modules_to_save": ["embed_tokens"]}),
        ("gemma2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": EXPERTS[1:]}),
        ("gpt_oss", {"target_parameters": EXPERTS, "rank_pattern": {"experts.down_proj": 2}}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "wpe"], "use_dora": True}),
        ("gpt2", {"target_modules": ["attn.c_proj"], "fan_in_fan_out": True, "lora_bias": True}),
        ("olmo2", {"modules_to_save": ["lm_head"]}),
    ],
)
def test_a_merge_equals_pefts(tiny, tmp_path, family, config):
    base = tiny(family, dtype="float32")
    tuned = train(base, tmp_path / "peft", **config)
    if config.get("ensure_weight_tying") and "target_modules" in config:
        # PEFT's merge adds the shared update to the shared matrix twice.
        refold.convert(base, tmp_path / "out", lora=tmp_path / "peft")
        assert_same_logits(tmp_path / "out", tuned, base)
        assert models.config_of(tmp_path / "out")["tie_word_embeddings"]
    else:
        assert_merges_like_peft(base, tuned, tmp_path)


@pytest.mark.parametrize("target", BOTH_ENDS)
def test_changing_one_end_of_a_tied_model_unties_it(tiny, tmp_path, target):
    base = tiny("llama", dtype="float32", tie_word_embeddings=True)
    tuned = train(
        base, tmp_path / "peft", target_modules=[target], save={"save_embedding_layers": True}
    )
    report = refold.convert(base, tmp_path / "out", lora=tmp_path / "peft")
    assert any("untied" in warning for warning in report.warnings)
    assert_same_logits(tmp_path / "out", tuned, base)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"modules_to_save": BOTH_ENDS}),
        ("llama", {"target_modules": BOTH_ENDS}),
        ("gemma2", {}),
        ("olmo2", {"modules_to_save": BOTH_ENDS}),
    ],
)
def test_a_grown_vocabulary(tiny, tmp_path, family, config):
    base = tiny(family, dtype="float32")
    model = models.load(base)
    model.resize_token_embeddings(208, mean_resizing=False)
    saved = {"save_embedding_layers": "modules_to_save" not in config}
    tuned = train(model, tmp_path / "peft", save=saved, **config)
    (tmp_path / "peft" / "tokenizer.json").write_text('{"grown": true}')
    assert_merges_like_peft(base, tuned, tmp_path)
    assert models.config_of(tmp_path / "out")["vocab_size"] == 208
    assert models.config_of(tmp_path / "out", "tokenizer.json") == {"grown": True}


def test_a_classifier_head_is_added(tiny, tmp_path):
    base = tiny("llama", dtype="float32")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    tuned = train(load(base, num_labels=3), tmp_path / "peft", task_type="SEQ_CLS")
    report = assert_merges_like_peft(base, tuned, tmp_path, load=load)
    assert any("Added from the adapter" in w and "score.weight" in w for w in report.warnings)
    assert models.config_of(tmp_path / "out")["architectures"] == ["LlamaForSequenceClassification"]


def test_the_real_gpt2_adapter(real, tmp_path):
    base = oracles.hub_model("openai-community/gpt2")
    (tmp_path / "peft").symlink_to(real / "binary" / "peft-gpt2")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    assert_merges_like_peft(
        base, adapters.loaded(load(base, num_labels=6), tmp_path / "peft"), tmp_path, load=load
    )
    shutil.rmtree(tmp_path / "out")


def test_square_matrices_follow_the_oblong_ones_when_the_flag_is_wrong(tiny, tmp_path):
    base = tiny("gpt2", dtype="float32")
    tuned = train(base, tmp_path / "true", target_modules=["c_attn", "attn.c_proj"])
    adapters.edited(tmp_path / "true", tmp_path / "peft", fan_in_fan_out=False)
    assert_merges_like_peft(base, tuned, tmp_path)


@pytest.mark.parametrize("family", ["mixtral", "olmoe"])
def test_expert_factors_of_an_older_peft(tiny, tmp_path, family):
    """Its A was for the second axis of the experts, whatever that meant. `olmoe` goes by name."""
    sizes = {"intermediate_size": 48} | ({"num_experts": 12} if family == "olmoe" else {})
    model = models.load(tiny(family, dtype="float32", **sizes))
    base = models.save(tmp_path / "base", model.state_dict(), model.config.to_dict())
    tuned = train(model, tmp_path / "new", target_modules=[], target_parameters=EXPERTS)

    def swapped(state):
        old = {}
        for name in (name for name in state if "lora_A" in name):
            a, b = (
                state[name].view(12, 4, -1),
                state[name.replace("_A", "_B")].unflatten(1, (4, 12)),
            )
            old[name] = b.permute(2, 1, 0).flatten(0, 1)
            old[name.replace("_A", "_B")] = a.permute(2, 1, 0).flatten(1)
        return old

    adapters.edited(tmp_path / "new", tmp_path / "peft", swapped)
    assert_merges_like_peft(base, tuned, tmp_path)


def test_a_multimodal_model_and_its_vision_tower(tmp_path):
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "image_size": 28}
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", **models.SIZES},
        vision_config={
            "model_type": "clip_vision_model",
            "num_attention_heads": 2,
            "patch_size": 14,
            **tower,
        },
    )
    load = transformers.LlavaForConditionalGeneration.from_pretrained
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    tuned = train(load(tmp_path / "base"), tmp_path / "peft", target_modules=["q_proj", "fc1"])
    refold.convert(tmp_path / "peft", tmp_path / "copy", base=tmp_path / "base")
    assert adapters.tensors(tmp_path / "copy").keys() == adapters.tensors(tmp_path / "peft").keys()
    assert_merges_like_peft(tmp_path / "base", tuned, tmp_path, load=load)


def test_several_adapters_are_summed_and_rounded_once(tiny, tmp_path):
    base = tiny("llama")
    first = train(base, tmp_path / "a", target_modules=["q_proj", "up_proj"]).merge_and_unload()
    second = train(first, tmp_path / "b", seed=1, target_modules=["q_proj"], use_dora=True)
    exact = second.merge_and_unload().state_dict()
    report = refold.convert(base, tmp_path / "out", lora=[tmp_path / "a", tmp_path / "b"])
    before, after, changed = models.tensors(base), models.tensors(tmp_path / "out"), 0
    for name, tensor in after.items():
        # The order of a sum may move a value across a tie.
        assert (tensor != exact[name].bfloat16()).float().mean() < 1e-3
        if not re.search("q_proj|up_proj", name):
            assert models.bytes_of(tensor) == models.bytes_of(before[name])
        changed += int((tensor != before[name]).sum())
    assert (
        f"The merge changed {changed:,} of {2 * 96 * (96 + 160):,} values in 4 tensors."
        in report.notes
    )


def test_values_do_not_depend_on_the_tile():
    random = np.random.default_rng(0)

    def tensor(*shape):
        return InMemory(random.normal(size=shape).astype(np.float32))

    updates = [
        Update(tensor(19, 1100), tensor(150, 19), 3, magnitude=tensor(1100), by_columns=True),
        Update(tensor(5, 1100), tensor(150, 5), 7, magnitude=tensor(150)),
    ]
    for chosen in (updates[:1], updates):
        merged = Merged(tensor(150, 1100), chosen, F32, "w", True)
        whole = merged.array()
        for rows, cols in (
            (range(7, 8), range(3, 600)),
            (random.permutation(150), range(1, 1100, 3)),
        ):
            assert np.array_equal(merged.read(rows, cols, F32.dtype), whole[rows][:, cols])


def test_a_bf16_merge_is_the_float32_one_rounded(tiny, tmp_path):
    base = tiny("llama")
    train(base, tmp_path / "peft", r=9, target_modules=["down_proj"])
    report = refold.convert(base, tmp_path / "out", lora=tmp_path / "peft")
    refold.convert(base, tmp_path / "wide", lora=tmp_path / "peft", dtype="f32")
    before, after, wide = map(models.tensors, (base, tmp_path / "out", tmp_path / "wide"))
    models.assert_same_bits(after, {name: tensor.bfloat16() for name, tensor in wide.items()})
    changed = sum(int((after[name] != before[name]).sum()) for name in before)
    assert any(f"changed {changed:,} of" in note for note in report.notes)


@pytest.mark.parametrize("last", [-2.0, np.inf])
def test_a_zero_update_changes_no_bit(last):
    weight = np.array([[-0.0, 0.0, 1.5, last]], BF16.dtype)
    update = Update(
        InMemory(np.ones((2, 4), np.float32)), InMemory(np.zeros((1, 2), np.float32)), 1
    )
    assert Merged(InMemory(weight), [update], BF16, "w", True).array().tobytes() == weight.tobytes()


def test_a_merge_into_ranks_of_another_layout(tiny, tmp_path):
    base = tiny("llama", dtype="float32")
    tuned = train(base, tmp_path / "peft", use_dora=True)
    refold.convert(base, tmp_path / "meta", to="meta", tp=2, lora=tmp_path / "peft", verify=True)
    refold.convert(tmp_path / "meta", tmp_path / "out")
    assert_same_logits(tmp_path / "out", tuned)


@pytest.mark.parametrize(("family", "quant"), [("gpt_oss", "mxfp4"), ("qwen3", "fp8")])
def test_a_quantized_release_is_decoded_where_it_changes(tiny, tmp_path, family, quant):
    refold.convert(tiny(family), tmp_path / "base", quant=quant, accept="short_blocks")
    refold.convert(tmp_path / "base", tmp_path / "decoded", dtype="f32")
    experts = {"target_parameters": EXPERTS[:1]} if family == "gpt_oss" else {}
    tuned = train(tmp_path / "decoded", tmp_path / "peft", target_modules=["q_proj"], **experts)
    report = refold.convert(
        tmp_path / "base", tmp_path / "out", lora=tmp_path / "peft", verify=True
    )
    assert not any("equantized" in step for step in report.lossy)
    refold.convert(tmp_path / "out", tmp_path / "plain", dtype="f32")
    merged, expected = models.load(tmp_path / "plain"), tuned.merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), expected.state_dict(), rtol=2**-8, atol=1e-6)


def test_a_dry_run_and_open_write_nothing(tiny, tmp_path):
    base = tiny("llama", dtype="float32")
    tuned = train(base, tmp_path / "peft", use_dora=True, target_modules=["embed_tokens"])
    assert refold.convert(base, tmp_path / "out", lora=tmp_path / "peft", dry_run=True).bytes
    rows = refold.open(base, lora=tmp_path / "peft")["model.embed_tokens.weight"][5:9, 3:]
    expected = tuned.merge_and_unload().model.embed_tokens.weight[5:9, 3:]
    torch.testing.assert_close(torch.tensor(rows), expected)
    assert not (tmp_path / "out").exists()


def test_set_gives_a_missing_alpha_and_stays_out_of_the_config(tiny, tmp_path):
    base = tiny("llama", dtype="float32")
    tuned = train(base, tmp_path / "whole")
    adapters.edited(tmp_path / "whole", tmp_path / "peft", lora_alpha=None)
    with pytest.raises(refold.RefoldError, match="--set lora_alpha"):
        refold.convert(base, tmp_path / "out", lora=tmp_path / "peft")
    assert_merges_like_peft(base, tuned, tmp_path, set={"lora_alpha": 6})
    assert "lora_alpha" not in models.config_of(tmp_path / "out")


def _renamed(old, new):
    return lambda state: {name.replace(old, new): tensor for name, tensor in state.items()}


def _poisoned(state):
    return {name: tensor * float("nan") for name, tensor in state.items()}


def _with(name, *shape):
    return lambda state: state | {f"base_model.model.{name}": torch.ones(shape)}


@pytest.mark.parametrize("family", ["llama", "olmo2"])
@pytest.mark.parametrize(
    ("change", "says"),
    [
        (_renamed("layers.1.", "layers.7."), r"layers\.7.* does not have.* another model"),
        (_renamed("k_proj", "key"), r"self_attn\.key.* does not have. No layer has"),
        (_renamed("k_proj", "o_proj"), "o_proj.* another model"),
        (_poisoned, "NaN or infinite"),
        (_with("model.layers.9.mlp.up_proj.weight", 160, 96), r"layers\.9.* does not have"),
        (_with("model.norm.weight", 95), r"norm.*\b95\b"),
    ],
)
def test_what_does_not_fit_is_named(tiny, tmp_path, family, change, says):
    base = tiny(family, dtype="float32")
    train(base, tmp_path / "good", target_modules=["k_proj"])
    with pytest.raises(refold.RefoldError, match=says):
        refold.convert(
            base,
            tmp_path / "out",
            lora=adapters.edited(tmp_path / "good", tmp_path / "bad", change),
        )
    assert not (tmp_path / "out").exists()


def test_unsloths_factors_for_each_expert_of_gpt_oss(tiny, tmp_path):
    """Unsloth's module for an expert holds the transpose of that expert's slice."""
    base, generator = tiny("gpt_oss", dtype="float32"), torch.Generator().manual_seed(0)
    factors, changes = {}, {}

    def product(module, outputs, inputs):
        a, b = (torch.randn(s, generator=generator) * 0.1 for s in ((4, inputs), (outputs, 4)))
        factors[f"base_model.model.{module}.lora_A.weight"] = a
        factors[f"base_model.model.{module}.lora_B.weight"] = b
        return 1.5 * b @ a

    for name, weight in models.tensors(base).items():
        if name.endswith(("gate_up_proj", "down_proj")):
            changes[name] = torch.zeros_like(weight)
            for expert in (0, 2, 11):
                changes[name][expert] = product(f"{name}s.{expert}", *weight.shape[:0:-1]).T
        elif name.endswith("router.weight"):
            changes[name] = product(name.replace("weight", "linear"), *weight.shape)
    adapter = adapters.save(tmp_path / "peft", factors, r=4, lora_alpha=6)
    expected = adapters.plus(base, changes)
    refold.convert(base, tmp_path / "out", lora=adapter)
    torch.testing.assert_close(models.load(tmp_path / "out").state_dict(), expected.state_dict())
    refold.convert(adapter, tmp_path / "stock", base=base, verify=True)
    assert_same_logits(adapters.loaded(base, tmp_path / "stock"), expected, base)


@pytest.mark.parametrize("classes", [["NovelForCausalLM"], ["NovelModel"]])
def test_an_unknown_architectures_tied_head_does_not_change_unasked(tiny, tmp_path, classes):
    stock = tiny("llama", dtype="float32", tie_word_embeddings=True)
    train(stock, tmp_path / "peft", target_modules=["embed_tokens"])
    config = models.config_of(stock) | {"model_type": "novel", "architectures": classes}
    base = models.save(tmp_path / "base", models.tensors(stock), config)
    result = cli.run("convert", base, tmp_path / "out", "--lora", tmp_path / "peft")
    has_head = "CausalLM" in classes[0]
    assert (result.status, "tie_word_embeddings" in result.stderr) == (2 * has_head, has_head)


def test_a_later_adapter_does_not_undo_an_earlier_one(tiny, tmp_path):
    base = tiny("llama", dtype="float32")
    first = train(base, tmp_path / "a", modules_to_save=["lm_head"]).merge_and_unload()
    train(base, tmp_path / "frozen", seed=1, save={"save_embedding_layers": True})
    refold.convert(base, tmp_path / "out", lora=[tmp_path / "a", tmp_path / "frozen"])
    assert torch.equal(models.tensors(tmp_path / "out")["lm_head.weight"], first.lm_head.weight)
    train(base, tmp_path / "b", seed=1, modules_to_save=["lm_head"])
    with pytest.raises(refold.RefoldError, match="--accept modules_to_save"):
        refold.convert(base, tmp_path / "both", lora=[tmp_path / "a", tmp_path / "b"])
