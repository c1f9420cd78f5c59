"""`--base` supplies what a run did not save. transformers' own whole model is the judge."""

import json
import shutil

import pytest

import refold
from tests.families import tiny, wrapped
from tests.support import cli, models
from tests.support.models import torch, transformers

SETUPS = tiny.listed("WRAPPED")
COPIED = "Copied from the base"


def trained(tensors, keep=lambda name: True):
    return {name: tensor * 1.5 for name, tensor in tensors.items() if keep(name)}


def run_of(folder, tensors, config=None):
    folder.mkdir()
    models.save(folder, tensors)
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(models.config_of(folder) | changes))


def in_language(name):
    return name.startswith("language_model.")


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return SETUPS["llava-clip"].save(tmp_path_factory.mktemp("llava") / "base")


@pytest.mark.parametrize("configured", [True, False])
@pytest.mark.parametrize(
    "saved",
    [in_language, lambda name: "projector" in name, lambda name: "vision_tower" not in name],
    ids=["language", "projector", "both"],
)
def test_frozen_parts_and_the_processor_come_from_the_base(llava, tmp_path, saved, configured):
    base = models.tensors(llava)
    own = trained(base, saved)
    run = run_of(tmp_path / "run", own, configured and models.config_of(llava))
    report = refold.convert(run, tmp_path / "out", base=llava, verify=True)
    models.assert_same_bits(models.tensors(tmp_path / "out"), base | own)
    assert any(COPIED in text for text in report.warnings)
    SETUPS["llava-clip"].embeddings(wrapped.load(tmp_path / "out"), tmp_path / "out")
    assert refold.diff(run, tmp_path / "out", base=llava).verdict == "identical"


def test_without_a_base_the_lost_tower_is_named(llava, tmp_path):
    own = trained(models.tensors(llava), in_language)
    run = run_of(tmp_path / "run", own, models.config_of(llava))
    with pytest.raises(refold.RefoldError, match=r"(?s)--base.*--accept vision_config"):
        refold.convert(run, tmp_path / "out")
    refold.convert(run, tmp_path / "text", text_only=True)
    assert "vision_config" in cli.run("inspect", run, "--check", "--json").json["problems"][0]
    assert cli.run("inspect", llava, "--check", "--json").json["problems"] == []


@pytest.mark.parametrize("name", ["llava-clip", "qwen3_vl", "qwen2_5_vl", "gemma4"])
@pytest.mark.parametrize("text", ["text", "text.gguf"])
def test_a_language_model_goes_back_into_its_wrapper(tmp_path, name, text):
    base = SETUPS[name].save(tmp_path / "base")
    refold.convert(base, tmp_path / text, text_only=True)
    refold.convert(tmp_path / text, tmp_path / "out", base=base, verify=True)
    ours, theirs = wrapped.load(tmp_path / "out"), wrapped.load(base)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(models.logits(ours), models.logits(theirs))
    assert refold.diff(base, tmp_path / "out").verdict == "identical"


def test_towers_stay_out_where_they_are_not_wanted(llava, tmp_path):
    refold.convert(llava, tmp_path / "text", text_only=True)
    for name, options in {"alone": {"text_only": True}, "megatron": {"to": "megatron"}}.items():
        report = refold.convert(tmp_path / "text", tmp_path / name, base=llava, **options)
        assert not any(COPIED in text for text in report.warnings)
    refold.convert(llava, tmp_path / "dropped", base=llava, drop=["vision_tower.*"])
    assert not any("vision_tower" in name for name in models.tensors(tmp_path / "dropped"))
    other = tiny.save("llama", tmp_path / "other", intermediate_size=96)
    refold.convert(other, tmp_path / "same", base=llava)
    assert models.tensors(tmp_path / "same").keys() == models.tensors(other).keys()


def test_a_tensor_under_another_name_is_not_replaced_by_the_bases(tmp_path):
    base = tiny.save("llama", tmp_path / "base")
    own = trained(models.tensors(base))
    own["model.layers.1.mlp.w2.weight"] = own.pop("model.layers.1.mlp.down_proj.weight")
    with pytest.raises(refold.RefoldError, match=r"lacks model\.layers\.1\.mlp\.down_proj"):
        refold.convert(run_of(tmp_path / "run", own), tmp_path / "out", base=base)


def with_third_layer_as_mtp(name, folder):
    """The last of three layers becomes an MTP layer, as DeepSeek and GLM release theirs."""
    tiny.save(name, folder, num_hidden_layers=3)
    edit_config(folder, num_hidden_layers=2, num_nextn_predict_layers=1)
    shapes = {"enorm": (256,), "hnorm": (256,), "shared_head.norm": (256,), "eh_proj": (256, 512)}
    more = {f"model.layers.2.{n}.weight": torch.randn(s).bfloat16() for n, s in shapes.items()}
    models.save(folder, models.tensors(folder) | more)
    return folder


@pytest.mark.parametrize("name", ["glm4_moe", "llama"])
def test_mtp_layers_come_from_the_base(tmp_path, name):
    base = with_third_layer_as_mtp(name, tmp_path / "base")
    own = trained(models.tensors(base), lambda name: ".layers.2." not in name)
    run = run_of(tmp_path / "run", own, models.config_of(base))
    refold.convert(run, tmp_path / "out", base=base, verify=True)
    models.assert_same_bits(models.tensors(tmp_path / "out"), models.tensors(base) | own)
    refold.convert(run, tmp_path / "run.gguf", base=base, set={"num_nextn_predict_layers": 0})
    refold.convert(tmp_path / "run.gguf", tmp_path / "copy.gguf", base=base)
    refold.convert(tmp_path / "run.gguf", tmp_path / "back", base=base)
    models.assert_same_bits(models.tensors(tmp_path / "back"), models.tensors(base) | own)
    assert models.config_of(tmp_path / "back")["num_nextn_predict_layers"] == 1


@pytest.fixture(scope="module")
def unknown(tmp_path_factory):
    """A wrapper around a tied language model of no known family, with its head stored too."""
    folder = tmp_path_factory.mktemp("unknown")
    text = {"model_type": "biogpt", "hidden_size": 32, "intermediate_size": 48, "vocab_size": 90}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4}
    vision = SETUPS["llava-clip"].config["vision_config"]
    config = transformers.LlavaConfig(
        text_config=text, vision_config=dict(vision), tie_word_embeddings=True
    )
    model = tiny.randomized(transformers.LlavaForConditionalGeneration(config))
    model.save_pretrained(folder)
    head = {"language_model.lm_head.weight": model.lm_head.weight.detach().clone()}
    models.save(folder, models.tensors(folder) | head)
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def test_an_unknown_architecture_is_completed_by_name(unknown, tmp_path):
    expected = wrapped.load(unknown)
    state = {name: tensor.bfloat16() for name, tensor in expected.state_dict().items()}
    own = trained(state, lambda name: "language_model" in name)  # under the names in memory
    refold.convert(run_of(tmp_path / "run", own), tmp_path / "out", base=unknown)
    expected.load_state_dict(own, strict=False)
    torch.testing.assert_close(wrapped.load(tmp_path / "out").state_dict(), expected.state_dict())
    assert "language_model.lm_head.weight" not in models.tensors(tmp_path / "out")
    assert (tmp_path / "out/preprocessor_config.json").exists()


def test_a_run_with_tensors_of_its_own_gets_only_whole_parts(unknown, tmp_path):
    base = models.tensors(unknown)
    own = trained(base, lambda name: in_language(name) and ".fc1." not in name)
    own["language_model.model.layers.0.fused.weight"] = torch.ones(4, 4).bfloat16()
    refold.convert(run_of(tmp_path / "run", own), tmp_path / "out", base=unknown)
    towers = {name: tensor for name, tensor in base.items() if not in_language(name)}
    models.assert_same_bits(models.tensors(tmp_path / "out"), towers | own)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "unheard_of"])
def test_what_the_base_keeps_in_f32_stays_f32(tmp_path, model_type):
    base = tiny.save("deepseek_v3", tmp_path / "base")
    edit_config(base, model_type=model_type)
    wide = {name: t.float() + 1e-4 for name, t in models.tensors(base).items()}
    expected = {n: t if "correction_bias" in n else t.bfloat16() for n, t in wide.items()}
    assert len({tensor.dtype for tensor in expected.values()}) == 2
    models.save(base, expected)
    run = run_of(tmp_path / "run", wide)
    refold.convert(run, tmp_path / "out", base=base, dtype="bf16", verify=True)
    models.assert_same_bits(models.tensors(tmp_path / "out"), expected)
    assert models.config_of(tmp_path / "out")["architectures"] == ["DeepseekV3ForCausalLM"]


def test_a_folder_with_only_a_config_still_does(llava, tmp_path):
    (tmp_path / "config").mkdir()
    shutil.copy(llava / "config.json", tmp_path / "config")
    run = run_of(tmp_path / "run", models.tensors(llava))
    report = refold.convert(run, tmp_path / "out", base=tmp_path / "config")
    assert not any("--base gives" in text for text in report.warnings)
    wrapped.load(tmp_path / "out")


def without_layers(tensors, *layers):
    return trained(tensors, lambda name: not any(f".layers.{n}." in name for n in layers))


@pytest.fixture(params=["llama", "unheard_of"])
def deep(request, tmp_path):
    base = tiny.save("llama", tmp_path / "base", num_hidden_layers=4)
    edit_config(base, model_type=request.param)
    return base


@pytest.mark.parametrize("stale_config", [False, True])
@pytest.mark.parametrize("pruned", [(2, 3), (1,)], ids=["renumbered", "with a gap"])
def test_layers_that_may_have_been_pruned_are_not_refilled(deep, tmp_path, pruned, stale_config):
    own = without_layers(models.tensors(deep), *pruned)
    run = run_of(tmp_path / "run", own, stale_config and models.config_of(deep))
    with pytest.raises(refold.RefoldError, match=f"num_hidden_layers={4 - len(pruned)}"):
        refold.convert(run, tmp_path / "out", base=deep)
    refold.convert(run, tmp_path / "frozen", base=deep, accept="frozen_layers")
    models.assert_same_bits(models.tensors(tmp_path / "frozen"), models.tensors(deep) | own)
    if pruned == (2, 3):
        refold.convert(run, tmp_path / "out", base=deep, set={"num_hidden_layers": 2})
        models.assert_same_bits(models.tensors(tmp_path / "out"), own)
        assert models.config_of(tmp_path / "out")["num_hidden_layers"] == 2


def test_a_run_of_the_last_layers_alone_is_completed(deep, tmp_path):
    own = trained(models.tensors(deep), lambda name: ".layers.3." in name)
    refold.convert(run_of(tmp_path / "run", own), tmp_path / "out", base=deep)
    models.assert_same_bits(models.tensors(tmp_path / "out"), models.tensors(deep) | own)


def test_a_pruned_tower_is_not_refilled(llava, tmp_path):
    config = models.config_of(llava)
    last = f"encoder.layers.{config['vision_config']['num_hidden_layers'] - 1}."
    own = trained(models.tensors(llava), lambda name: last not in name)
    with pytest.raises(refold.RefoldError, match="--accept frozen_layers"):
        refold.convert(run_of(tmp_path / "stale", own, config), tmp_path / "out", base=llava)
    config["vision_config"]["num_hidden_layers"] -= 1
    refold.convert(run_of(tmp_path / "run", own, config), tmp_path / "out", base=llava)
    models.assert_same_bits(models.tensors(tmp_path / "out"), own)


def test_pruned_experts_are_not_refilled(tmp_path):
    base = tiny.save("mixtral", tmp_path / "base")
    edit_config(base, model_type="unheard_of")
    last = models.config_of(base)["num_local_experts"] - 1
    own = trained(models.tensors(base), lambda name: f"experts.{last}." not in name)
    own = {name: t[:last] if name.endswith(".gate.weight") else t for name, t in own.items()}
    with pytest.raises(refold.RefoldError, match=f"{last + 1} experts, and these are lost"):
        refold.convert(run_of(tmp_path / "run", own), tmp_path / "out", base=base)
