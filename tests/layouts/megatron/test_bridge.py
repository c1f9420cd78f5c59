"""Megatron-Bridge imports a model itself, on two processes, and saves it as a run would.

Loading our `torch_dist` in its place must change no tensor, and what it saved must convert back.
"""

import pytest
import yaml

import refold
from tests.families import tiny, wrapped
from tests.layouts.megatron import families
from tests.layouts.megatron.running import BRIDGE, load_rank, on_cluster
from tests.support import models, oracles
from tests.support.models import assert_same_bits, tensors, torch

TP, PP, EP = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
BY_TENSOR, BY_STAGE, BY_EXPERT, WHOLE = {TP: 2}, {PP: 2}, {EP: 2}, {TP: 1}
ONE_RANK = "ours/release/mp_rank_00/model_optim_rng.pt"
HYBRID = {"layer_spec": "hybrid"}
# Its Qwen2.5-VL always has the release's rotary sections, which need heads of 128.
_RELEASED_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2} | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 90.0, "mrope_section": [16, 24, 24]}
}
_PADDED = {"vocab_size": 640}  # on one rank, it does not pad the embedding that it imports
# name: (family or multimodal model, changes to its config, --set, two parallel sizes)
MODELS = {
    "gemma4_text": ("gemma4_text", _PADDED, {}, BY_TENSOR, WHOLE),
    "gemma4_text, stacked": (
        "gemma4_text",
        _PADDED | {"use_double_wide_mlp": False},
        {},
        BY_TENSOR,
        WHOLE,
    ),
    "gemma4_text, mixture": ("gemma4_text", families.GEMMA4_MIXTURE, {}, BY_TENSOR, BY_STAGE),
    "mimo_v2_flash": ("mimo_v2_flash", {}, {}, BY_TENSOR, BY_EXPERT),
    "glm_moe_dsa": ("glm_moe_dsa", {"with_mtp": False}, HYBRID, BY_TENSOR, BY_EXPERT),
    "gemma3": ("gemma3", {}, {}, BY_TENSOR, BY_STAGE),
    "qwen2_5_vl": ("qwen2_5_vl", _RELEASED_HEADS, {}, BY_TENSOR, BY_STAGE),
    "qwen3_vl": ("qwen3_vl", {}, {}, BY_TENSOR, WHOLE),
    "qwen3_5_moe": ("qwen3_5_moe", {}, {}, BY_TENSOR, BY_STAGE),
}
MORE_MODELS = {
    **{
        name: (name, {}, {}, BY_TENSOR, BY_EXPERT)
        for name in ("deepseek_v3", "minimax_m2", "nemotron_h", "qwen3_moe")
    },
    **{name: (name, {}, {}, BY_TENSOR, BY_EXPERT) for name in ("qwen3_next", "qwen3_vl_moe")},
    "glm4_moe": ("glm4_moe", {"n_shared_experts": 1}, {}, BY_TENSOR, BY_EXPERT),  # it assumes one
    "deepseek_v4": ("deepseek_v4", {}, {}, BY_EXPERT, WHOLE),
    "gemma3_text": ("gemma3_text", {}, {}, BY_TENSOR, BY_STAGE),
    "qwen3_5_text": ("qwen3_5_text", {}, HYBRID, BY_TENSOR, BY_STAGE),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", {}, HYBRID, BY_TENSOR, BY_EXPERT),
    "qwen3_5": ("qwen3_5", {}, {}, BY_TENSOR, BY_STAGE),
    **{
        name: (name, families.GEMMA4_MIXTURE, {}, BY_TENSOR, BY_EXPERT)
        for name in ("gemma4", "gemma4-audio")
    },
}
NEED_A_BASE = ("minimax_m2", "qwen3_next")  # their arguments also fit another family
_APART = {"dim": 4, "alpha": 6, "share_expert_adapters": False}
# name: (the keywords of its LoRA, parallel sizes)
ADAPTERS = {
    "shared by the experts": ({"dim": 4, "alpha": 6}, BY_EXPERT),
    "one for each expert": (_APART, BY_TENSOR | BY_EXPERT | {"expert_tensor_parallel_size": 1}),
    "narrower on experts": ({"dim": 6, "alpha": 4, "normalize_moe_lora": True}, BY_EXPERT),
    "gate and up, cut by ranks": (_APART | {"target_modules": ["linear_fc1"]}, BY_TENSOR),
}
# name: (changes to its config, the modules that PEFT adapts)
OTHER_ADAPTERS = {
    "qwen3_vl": ({}, ["q_proj", "v_proj"]),
    "qwen3_5": ({}, ["q_proj", "down_proj"]),
    "gemma4_text": (families.GEMMA4_MIXTURE, ["q_proj", "o_proj"]),
    "deepseek_v3": ({}, ["q_b_proj", "o_proj"]),  # and not its MTP layer
    "nemotron_h": ({}, ["in_proj", "q_proj"]),
}
UNSUMMED = {"down, cut by ranks": (_APART, BY_TENSOR)}


def start_jobs(folder, cases, sizes):
    for name, (kind, changes, settings, *both) in cases.items():
        save = families.save_multimodal if kind in families.MULTIMODAL else families.save
        source, ours = save(kind, folder / name / "hf", **changes), folder / name / "ours"
        refold.convert(source, ours, to="megatron", container="torch_dist", set=settings)
        for number in sizes:
            places = {"source": source, "ours": ours, "result": folder / name / str(number)}
            yield "through_bridge", places | {"sizes": both[number]}


def adapter_jobs(folder):
    base = families.save("qwen3_moe", folder / "base")
    for name, (lora, sizes) in (ADAPTERS | UNSUMMED).items():
        job = {"source": base, "sizes": sizes, "lora": lora, "result": folder / name}
        yield "adapt_in_bridge", job | {"tokens": models.TOKENS}
    peft = oracles.module("peft")
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    settings = {"target_modules": ["q_proj", "v_proj"], "target_parameters": experts}
    settings = peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(tiny.load("qwen3_moe", base), settings)
    adapted.save_pretrained(folder / "peft")
    adapted.merge_and_unload().save_pretrained(folder / "merged by peft")
    yield loading_job(folder, base, BY_EXPERT, models.TOKENS)


def loading_job(folder, base, sizes, tokens=None):
    """Megatron-Bridge adds LoRA as our `run_config.yaml` says, and loads PEFT's from our files."""
    refold.convert(folder / "peft", folder / "ours", to="megatron", base=base, verify=True)
    step = folder / "ours/iter_0000000"
    lora = yaml.safe_load((step / "run_config.yaml").read_text())["peft"]
    del lora["_target_"]
    job = {"source": base, "sizes": sizes, "lora": lora, "result": folder / "loaded"}
    return "adapt_in_bridge", job | {"ours": step, "tokens": tokens}


def kimi_job(folder):
    """Its tower is the release's own code, so Megatron-Bridge cannot build it here."""
    source = families.save_multimodal("kimi_k25", folder / "hf")
    # transformers saves the names of the release only in part.
    released = {
        name.replace(".model.blocks.", ".model.layers.")
        .replace(".encoder.patch_embed.", ".patch_embed.")
        .removeprefix("model."): tensor
        for name, tensor in tensors(source).items()
    }
    models.save(source, released, models.config_of(source))
    settings = {"moe_grouped_gemm": True, "make_vocab_size_divisible_by": 1}
    refold.convert(source, folder / "ours", to="megatron", set=settings)
    places = {"file": folder / ONE_RANK, "result": folder / "mappings.pt"}
    return "map_in_bridge", {"package": "kimi_vl", "kind": "KimiK25VLBridge"} | places


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    oracles.file(BRIDGE)
    folder = tmp_path_factory.mktemp("bridge")
    jobs = [*start_jobs(folder, MODELS, [0]), *adapter_jobs(folder), kimi_job(folder / "kimi")]
    on_cluster(2, jobs, folder)
    return folder


@pytest.fixture(scope="module")
def more_work(tmp_path_factory):
    oracles.file(BRIDGE)
    folder = tmp_path_factory.mktemp("bridge")
    jobs = [*start_jobs(folder, MODELS, [1]), *start_jobs(folder, MORE_MODELS, [0, 1])]
    on_cluster(2, jobs, folder)
    return folder


def assert_returns(original, saved, back, **options):
    refold.convert(saved, back, experts=families.form_of_experts(original), **options)
    assert_same_bits(tensors(back), tensors(original))
    changed = {each["key"] for each in refold.diff(original, back).config}
    # Megatron-Bridge gives MiMo-V2's window one token less than transformers does.
    assert changed == ({"sliding_window", "sliding_window_size"} if "mimo" in str(saved) else set())


def check_run(folder, number, tmp_path):
    original, saved = folder / "hf", folder / str(number)
    assert_returns(original, saved, tmp_path / "back", base=original)
    if "text_config" in models.config_of(original):
        wrapped.load(tmp_path / "back")
    elif folder.name not in NEED_A_BASE:
        assert_returns(original, saved, tmp_path / "without a base")


@pytest.mark.parametrize("name", MODELS)
def test_its_run_converts_to_the_model_that_it_imported(work, tmp_path, name):
    check_run(work / name, 0, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "number"), [*((n, 1) for n in MODELS), *((n, i) for n in MORE_MODELS for i in (0, 1))]
)
def test_other_models_and_sizes(more_work, tmp_path, name, number):
    check_run(more_work / name, number, tmp_path)


def test_every_model_that_only_the_bridge_builds_is_judged():
    judged = {kind for kind, *_ in (MODELS | MORE_MODELS).values()}
    assert judged >= {*families.BRIDGE_ONLY, *families.MULTIMODAL}


def test_kimi_k25_has_the_tensors_that_the_bridges_mappings_give_it(work, tmp_path):
    folder = work / "kimi"
    source, ours, used = tensors(folder / "hf"), load_rank(folder / ONE_RANK)["model"], set()
    for name, origin in torch.load(folder / "mappings.pt").items():
        parts = [origin] if isinstance(origin, str) else [origin["gate"], origin["up"]]
        assert torch.equal(ours[name], torch.cat([source[part] for part in parts])), name
        used.update(parts)
    assert used == source.keys()
    refold.convert(folder / "ours", tmp_path / "back")
    assert_same_bits(tensors(tmp_path / "back"), source)


def test_a_tower_needs_its_base_or_text_only(work, tmp_path):
    saved = work / "qwen3_vl/0"
    with pytest.raises(refold.RefoldError, match=r"has a tower.*--base.*--text-only"):
        refold.convert(saved, tmp_path / "whole")
    refold.convert(saved, tmp_path / "text", text_only=True)
    expected = models.logits(wrapped.load(work / "qwen3_vl/hf"))
    torch.testing.assert_close(models.logits(tiny.load("qwen3", tmp_path / "text")), expected)


def assert_gives_logits_of(run, folder):
    expected = families.logits("qwen3_moe", folder)
    logits = torch.load(run / "logits.pt")[..., : expected.shape[-1]]
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_on_grouped_experts_merges_to_what_the_bridge_computes(work, tmp_path, name):
    base, adapter = work / "base", work / name / "adapter"
    refold.convert(adapter, tmp_path / "peft", base=base)
    for number, lora in enumerate((adapter, tmp_path / "peft")):
        refold.convert(base, tmp_path / str(number), lora=lora)
        assert_gives_logits_of(work / name, tmp_path / str(number))
    gate = "model.layers.1.mlp.experts.7.gate_proj.weight"
    assert not torch.allclose(tensors(tmp_path / "0")[gate], tensors(base)[gate], atol=1e-2)


def test_an_adapter_that_ranks_did_not_sum_is_refused(work, tmp_path):
    """With it, Megatron-Bridge computes something other than W + BA."""
    with pytest.raises(refold.RefoldError, match="does not sum its low rank"):
        refold.convert(work / "base", tmp_path / "out", lora=work / "down, cut by ranks/adapter")


def test_the_bridge_loads_our_adapter_of_experts_and_computes_what_peft_does(work):
    assert_gives_logits_of(work / "loaded", work / "merged by peft")


@pytest.mark.slow
def test_the_bridge_loads_our_adapters_of_other_models_and_they_merge_alike(tmp_path):
    oracles.file(BRIDGE)
    peft, jobs = oracles.module("peft"), []
    for name, (changes, targets) in OTHER_ADAPTERS.items():
        folder, has_tower = tmp_path / name, name in families.MULTIMODAL
        base = (families.save_multimodal if has_tower else families.save)(
            name, folder / "hf", **changes
        )
        model = wrapped.load(base) if has_tower else tiny.class_of(name).from_pretrained(base)
        settings = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        peft.get_peft_model(model, settings).save_pretrained(folder / "peft")
        jobs.append(loading_job(folder, base, BY_TENSOR))
    on_cluster(2, jobs, tmp_path)
    for folder in (tmp_path / name for name in OTHER_ADAPTERS):
        for lora in ("peft", "loaded/adapter"):
            refold.convert(folder / "hf", folder / f"{lora}, merged", lora=folder / lora)
        merged = (tensors(folder / f"{lora}, merged") for lora in ("peft", "loaded/adapter"))
        torch.testing.assert_close(*merged)
