"""A Trainer's sharded steps, critics and reward models, and the hint that leads to a step."""

import pytest

import refold
from tests.support import models
from tests.support.models import assert_same_bits, tensors, torch, transformers


@pytest.fixture(scope="module")
def config(saved):
    """A folder with only the config of the savers' model."""
    return saved / "verl-fsdp1/global_step_7/actor/huggingface"


def test_a_trainers_step_under_sharded_fsdp(saved, expected, config, tmp_path):
    step = saved / "trainer/checkpoint-30"
    report = refold.convert(step, tmp_path / "hf", base=config, verify=True)
    assert_same_bits(tensors(tmp_path / "hf"), expected("trainer"))
    assert not any("optimizer" in text for text in report.warnings)


@pytest.mark.parametrize("folder", ["checkpoint-30", "checkpoint-30/pytorch_model_fsdp_0"])
def test_its_adapter_merges(saved, expected, config, tmp_path, folder):
    state, step = expected("trainer-lora"), saved / "trainer-lora" / folder
    torch.save(state, tmp_path / "whole.pt")
    refold.convert(tmp_path / "whole.pt", tmp_path / "right", base=config, set=["lora_alpha=6"])
    plain = {
        n.removeprefix("base_model.model.").replace(".base_layer", ""): t for n, t in state.items()
    }
    frozen = {name: tensor for name, tensor in plain.items() if "lora_" not in name}
    base = models.save(tmp_path / "base", frozen, models.config_of(config))
    with pytest.raises(refold.RefoldError, match="--set lora_alpha"):
        refold.convert(base, tmp_path / "hf", lora=step)
    refold.convert(base, tmp_path / "hf", lora=step, set=["lora_alpha=6"])
    assert_same_bits(tensors(tmp_path / "hf"), tensors(tmp_path / "right"))
    assert not torch.equal(models.logits(tmp_path / "hf"), models.logits(base))


def test_a_hint_names_the_newest_step_and_never_an_optimizer(tmp_path):
    for folder in (
        "run/checkpoint-900",
        "run/checkpoint-1000",
        "run/a-log",
        "step/optimizer_0",
        "step/w",
    ):
        (tmp_path / folder).mkdir(parents=True)
    for source, hint in (("run", "checkpoint-1000/"), ("step", "w/")):
        with pytest.raises(refold.RefoldError, match=f"such as {hint}$"):
            refold.open(tmp_path / source)


def load_as_stated(folder):
    [name] = models.config_of(folder)["architectures"]
    model, info = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model.eval()


def test_verls_critic(saved, expected, tmp_path):
    report = refold.convert(saved / "verl-critic", tmp_path / "hf", verify=True)
    assert report.mended == ["architectures"]
    assert_same_bits(load_as_stated(tmp_path / "hf").state_dict(), expected("verl-critic"))


@pytest.mark.parametrize("configured", [True, False])
@pytest.mark.parametrize("kind", ["Token", "Sequence"])
@pytest.mark.parametrize("family", ["qwen3", "gemma2"], ids=["untied", "tied"])
def test_a_scorer_whose_config_names_the_language_model(tiny, tmp_path, family, kind, configured):
    auto = getattr(transformers, f"AutoModelFor{kind}Classification")
    model = auto.from_pretrained(tiny(family), num_labels=3, pad_token_id=0).eval()
    run = models.save(tmp_path / "run", model.state_dict())
    if configured:
        model.config.save_pretrained(run)
    refold.convert(run, tmp_path / "hf", base=tiny(family), verify=True)
    assert torch.equal(models.logits(load_as_stated(tmp_path / "hf")), models.logits(model))
