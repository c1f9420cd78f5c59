"""What `refold.open` hands to other libraries: tensors by DLPack, and the config."""

import gc

import pytest

import refold
from tests.families import tiny as families
from tests.support import adapters, models
from tests.support.models import assert_same_bits, torch, transformers

TYPES = ("bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2", "int64", "uint8", "bool")


def test_every_type_goes_to_torch_in_one_call(tmp_path):
    state = {name: torch.arange(15.0).reshape(3, 5).to(getattr(torch, name)) for name in TYPES}
    state |= {"scalar": torch.tensor(1.5).bfloat16(), "empty": torch.ones(0, 3).bfloat16()}
    weights = refold.open(models.save(tmp_path, state))
    handed = {name: torch.from_dlpack(tensor) for name, tensor in weights.items()}
    unversioned = {name: torch.from_dlpack(t.__dlpack__()) for name, t in weights.items()}
    gc.collect()
    assert_same_bits(handed, state)
    assert_same_bits(unversioned, state)
    handed["bfloat16"].zero_()
    assert torch.equal(torch.from_dlpack(weights["bfloat16"]), state["bfloat16"])


def test_a_model_is_built_from_the_config_and_tensors_of_another_layout(tiny, tmp_path):
    refold.convert(tiny("qwen3"), tmp_path / "model.gguf")
    weights = refold.open(tmp_path / "model.gguf", to="hf")
    config = transformers.AutoConfig.for_model(**weights.config)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.load_state_dict({name: torch.from_dlpack(tensor) for name, tensor in weights.items()})
    assert torch.equal(models.logits(model), models.logits(tiny("qwen3")))
    assert refold.open(tmp_path / "model.gguf").config["head_dim"] == 24


def test_the_config_follows_the_keywords(tiny, tmp_path):
    stock = tiny("llama")
    assert refold.open(stock).config == models.config_of(stock)
    assert refold.open(stock, set={"rms_norm_eps": 0.5}).config["rms_norm_eps"] == 0.5
    assert refold.open(stock, dtype="f16").config["dtype"] == "float16"
    assert refold.open(models.save(tmp_path / "bare", {"a": torch.ones(1)})).config == {}
    adapters.train(stock, tmp_path / "lora")
    assert refold.open(tmp_path / "lora").config["lora_alpha"] == 6


@pytest.mark.parametrize("layout", ["meta", "megatron"])
def test_a_rank_has_the_config_of_the_whole(tiny, layout):
    assert refold.open(tiny("llama"), to=layout, tp=2, rank=1).config["num_attention_heads"] == 6


def test_an_infinity_in_the_config_is_a_number(tmp_path):
    saved = families.save("mamba2", tmp_path)
    assert models.config_of(saved)["time_step_limit"] == [0.0, {"__float__": "Infinity"}]
    assert refold.open(saved).config["time_step_limit"] == [0.0, float("inf")]
