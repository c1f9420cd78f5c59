"""Adapters of multimodal models, whose releases and whose classes name the towers differently."""

import pytest

import refold
from tests.support import adapters, models
from tests.support.adapters import train
from tests.support.models import torch, transformers

TEXT = models.SIZES | {"head_dim": 16}
EYES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
EYES |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
QWEN_EYES = {"depth": 2, "embed_dim": 32, "hidden_size": 96, "num_heads": 2}
MODELS = {
    "gemma3": {"text_config": TEXT, "vision_config": EYES, "mm_tokens_per_image": 4},
    "llava": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": EYES | {"model_type": "clip_vision_model"},
    },
    "idefics3": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": EYES},
    "qwen2_vl": {"text_config": models.SIZES, "vision_config": QWEN_EYES},
}


def as_released(name):
    """transformers 4 had one more level inside the vision tower."""
    return name.replace("vision_tower.vision_model.", "vision_tower.").replace(
        "vision_tower.", "vision_tower.vision_model."
    )


def as_transformers_4(name):
    name = name.replace("model.language_model.", "language_model.model.")
    for tower in ("vision_tower", "multi_modal_projector"):
        name = name.replace(f"base_model.model.model.{tower}", f"base_model.model.{tower}")
    return as_released(name)


def make(kind, folder):
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind])
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    state = {as_released(name): tensor for name, tensor in models.tensors(folder).items()}
    return models.save(folder, state)


def load(folder):
    model, info = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(info.values()), info
    return model


@pytest.mark.parametrize(
    ("kind", "spelling"), [*((kind, str) for kind in MODELS), ("llava", as_transformers_4)]
)
def test_every_tower_merges_as_in_peft(tmp_path, kind, spelling):
    base = make(kind, tmp_path / "base")
    tuned = train(load(base), tmp_path / "new", target_modules="all-linear", task_type=None)
    adapter = adapters.edited(
        tmp_path / "new", tmp_path / "peft", lambda s: {spelling(n): t for n, t in s.items()}
    )
    assert any("vis" in name for name in adapters.tensors(adapter))
    refold.convert(base, tmp_path / "out", lora=adapter, verify=True)
    assert models.tensors(tmp_path / "out").keys() == models.tensors(base).keys()
    expected = tuned.merge_and_unload().state_dict()
    torch.testing.assert_close(load(tmp_path / "out").state_dict(), expected)


def test_a_missing_tower_is_not_blamed_on_another_model(tmp_path):
    base = make("llava", tmp_path / "base")
    train(load(base), tmp_path / "peft", target_modules=["q_proj"])
    refold.convert(base, tmp_path / "text", text_only=True)
    with pytest.raises(refold.RefoldError, match="lacks that tower"):
        refold.convert(tmp_path / "text", tmp_path / "out", lora=tmp_path / "peft")
