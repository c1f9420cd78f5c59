"""The state dict of a whole PEFT model, as a trainer's own loop saves it."""

import shutil

import pytest

import refold
from tests.support import adapters, models
from tests.support.adapters import assert_same_logits, loaded, train
from tests.support.models import torch


def dump(base, tuned, folder, with_adapter_config=True):
    models.save(folder / "in", tuned.state_dict(), models.config_of(base))
    if with_adapter_config:
        shutil.copy(folder / "peft" / adapters.CONFIG, folder / "in")
    return folder / "in"


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"use_dora": True, "modules_to_save": ["lm_head"]}),
        ("llama", {"trainable_token_indices": [17, 93]}),
        ("qwen2", {"bias": "all", "use_rslora": True}),
        ("gemma2", {"target_modules": ["embed_tokens", "up_proj"]}),
        ("mixtral", {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}),
        ("olmo2", {"rank_pattern": {"k_proj": 2}}),
    ],
)
def test_it_is_merged_or_gives_its_adapter(tiny, tmp_path, family, config):
    base = tiny(family, dtype="float32")
    tuned = train(base, tmp_path / "peft", **config)
    source = dump(base, tuned, tmp_path)
    refold.convert(source, tmp_path / "merged", verify=True)
    assert_same_logits(tmp_path / "merged", tuned, base)
    assert not (tmp_path / "merged" / adapters.CONFIG).exists()
    refold.convert(source, tmp_path / "adapter", to="peft", verify=True)
    assert_same_logits(loaded(base, tmp_path / "adapter"), tuned)


def test_pissa_merges_into_the_base_that_it_changed(tiny, tmp_path):
    base = tiny("llama", dtype="float32")
    tuned = train(base, tmp_path / "peft", init_lora_weights="pissa")
    refold.convert(dump(base, tuned, tmp_path), tmp_path / "merged")
    assert_same_logits(tmp_path / "merged", tuned, base)


def test_an_unknown_scale_is_asked_for(tiny, tmp_path):
    base = tiny("llama", dtype="float32")
    tuned = train(base, tmp_path / "peft")
    source = dump(base, tuned, tmp_path, with_adapter_config=False)
    with pytest.raises(refold.RefoldError, match=r"unmerged LoRA adapter.*--set lora_alpha"):
        refold.convert(source, tmp_path / "merged")
    refold.convert(source, tmp_path / "merged", set={"lora_alpha": 6})
    assert_same_logits(tmp_path / "merged", tuned, base)
    assert "lora_alpha" not in models.config_of(tmp_path / "merged")


def test_a_bare_file_is_merged_with_a_base_and_only_copied_on_request(tiny, tmp_path):
    base = tiny("llama", dtype="float32")
    tuned = train(base, tmp_path / "peft")
    torch.save(tuned.state_dict(), file := tmp_path / "step-9.pt")
    with pytest.raises(refold.RefoldError, match="unmerged"):
        refold.convert(file, tmp_path / "copy")
    refold.convert(file, tmp_path / "copy", accept="lora_alpha")
    models.assert_same_bits(models.tensors(tmp_path / "copy"), tuned.state_dict())
    refold.convert(file, tmp_path / "merged", base=base, set={"lora_alpha": 6})
    assert_same_logits(tmp_path / "merged", tuned, base)


def test_without_its_frozen_weights_it_is_an_adapter(tiny, tmp_path):
    base = tiny("llama", dtype="float32")
    tuned = train(base, tmp_path / "peft")
    trained = {name: t for name, t in tuned.named_parameters() if t.requires_grad}
    torch.save(trained, file := tmp_path / "model.pt")
    assert refold.convert(file, tmp_path / "out", set={"lora_alpha": 6}).to_layout == "peft"
    assert_same_logits(loaded(base, tmp_path / "out"), tuned, base)
