"""Models of one's own `model_type`, with layout files of version 2 and with none."""

import re
import shutil

import pytest

import refold
from tests.layouts.dialects import in_house
from tests.layouts.dialects.in_house import IDENTITY, STEERING, write_layout
from tests.layouts.dialects.test_layout_file import MANUAL
from tests.support import cli, llama_cpp, models
from tests.support.models import assert_same_bits, config_of, tensors, torch

AS_LLAMA = {"set": "model_type=llama"}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return in_house.save(tmp_path_factory.mktemp("plain") / "acme")


@pytest.fixture(scope="module")
def steered(tmp_path_factory):
    return in_house.save(tmp_path_factory.mktemp("steered") / "acme", steered=True)


def assert_is_acme(folder, like, monkeypatch):
    assert IDENTITY.items() <= config_of(folder).items()
    assert_same_bits(tensors(folder), tensors(like))
    assert torch.equal(in_house.logits(folder, monkeypatch), in_house.logits(like, monkeypatch))


@pytest.mark.parametrize("layout", ["megatron", "gguf"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_class_comes_back_with_the_base(tmp_path, monkeypatch, layout, family):
    own = in_house.save(tmp_path / "own", family)
    refold.convert(own, tmp_path / "run", to=layout, set={"model_type": family})
    report = refold.convert(tmp_path / "run", tmp_path / "back", base=own, verify=True)
    assert report.verified == "identical"
    assert_is_acme(tmp_path / "back", own, monkeypatch)


def test_a_state_dict_gets_the_class_and_the_code(plain, tmp_path, monkeypatch):
    refold.convert(tensors(plain), tmp_path / "back", base=plain, verify=True)
    assert_is_acme(tmp_path / "back", plain, monkeypatch)


def test_a_class_that_no_weights_vouch_for_is_a_caveat(plain, tmp_path):
    bare = shutil.copytree(plain, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    refold.convert(plain, tmp_path / "run", to="megatron", **AS_LLAMA)
    assert refold.convert(tmp_path / "run", tmp_path / "back", base=bare).caveats == ["own_code"]


def test_a_base_that_has_more_leaves_a_stock_model(plain, steered, tmp_path):
    refold.convert(plain, tmp_path / "run", to="megatron", **AS_LLAMA)
    report = refold.convert(tmp_path / "run", tmp_path / "back", base=steered)
    assert any("not the base's AcmeForCausalLM" in warning for warning in report.warnings)
    refold.convert(tmp_path / "run", tmp_path / "asked", base=plain, **AS_LLAMA)
    for folder in (tmp_path / "back", tmp_path / "asked"):
        assert type(models.load(folder)).__name__ == "LlamaForCausalLM"


def test_a_file_makes_it_a_kind_of_a_family(plain, tmp_path, monkeypatch):
    layout = write_layout(tmp_path / "acme.yaml", like="hf", name="ours", model_type="acme")
    refold.convert(plain, gguf := tmp_path / "model.gguf", from_=layout, dtype="f32", verify=True)
    ids, logits = llama_cpp.logits(gguf, "the quick brown fox")
    refold.convert(plain, tmp_path / "stock", from_=layout)
    expected = models.logits(tmp_path / "stock", [ids])[0]
    torch.testing.assert_close(torch.from_numpy(logits), expected, atol=1e-3, rtol=0)
    assert torch.equal(models.logits(tmp_path / "stock"), in_house.logits(plain, monkeypatch))
    refold.convert(tmp_path / "stock", tmp_path / "back", to=layout, base=plain, verify=True)
    assert_is_acme(tmp_path / "back", plain, monkeypatch)
    assert cli.run("explain", "llama", "--layout", layout).status == 0


def test_the_manuals_example_stores_what_it_says(steered, tmp_path):
    layout = tmp_path / "steered.yaml"
    layout.write_text(re.search(r"```yaml\n(# steered.*?)```", MANUAL, re.DOTALL)[1])
    state = tensors(steered) | {"probe.weight": torch.randn(3, 96)}
    source = models.save(tmp_path / "source", state, config_of(steered) | {"model_type": "llama"})
    refold.convert(source, tmp_path / "out", to=layout, accept="own_code", verify=True)
    for at in ("model.layers.0.mlp", "model.layers.1.mlp"):
        pair = [state.pop(f"{at}.{name}_proj.weight") for name in ("gate", "up")]
        state[f"{at}.fc_in.weight"] = torch.cat(pair)
    assert_same_bits(tensors(tmp_path / "out"), state)
    with pytest.raises(refold.RefoldError, match="no place for it"):
        refold.convert(tmp_path / "out", tmp_path / "model.gguf", from_=layout)
    dropped = ["*.steering", "probe.*"]
    refold.convert(tmp_path / "out", tmp_path / "stock", from_=layout, drop=dropped)
    models.load(tmp_path / "stock")


def test_two_files_know_an_extra_tensor_by_its_name_in_transformers(steered, tmp_path, monkeypatch):
    own = write_layout(tmp_path / "own.yaml", like="hf", extra=[STEERING])
    other = write_layout(
        tmp_path / "other.yaml", name="other", like="meta", extra={"nudge.{layer+1}": STEERING}
    )
    refold.convert(steered, tmp_path / "other", from_=own, to=other, verify=True)
    stored = tensors(tmp_path / "other")
    assert torch.equal(stored["nudge.2"], tensors(steered)[STEERING.format(layer=1)])
    assert "layers.1.attention.wq.weight" in stored
    refold.convert(tmp_path / "other", tmp_path / "back", from_=other, to=own, base=steered)
    assert_is_acme(tmp_path / "back", steered, monkeypatch)

    refold.convert(tmp_path / "other", tmp_path / "cut", from_=other, to=other, layers="1")
    assert [n for n in tensors(tmp_path / "cut") if "nudge" in n] == ["nudge.1"]
    assert torch.equal(tensors(tmp_path / "cut")["nudge.1"], stored["nudge.2"])


def test_an_extra_tensor_that_a_run_lacks_comes_from_the_base(steered, tmp_path, monkeypatch):
    layout = write_layout(tmp_path / "acme.yaml", like="hf", extra=[STEERING])
    refold.convert(steered, tmp_path / "run", from_=layout, to="megatron", drop="*.steering")
    with pytest.raises(
        refold.RefoldError, match=r"lacks .*steering(.|\n)*--accept missing_tensors"
    ):
        refold.convert(tmp_path / "run", tmp_path / "back", to=layout)
    refold.convert(tmp_path / "run", tmp_path / "back", to=layout, base=steered, verify=True)
    assert_is_acme(tmp_path / "back", steered, monkeypatch)


def test_a_copy_keeps_its_class_and_its_form_of_experts(tmp_path, monkeypatch):
    own = in_house.save(tmp_path / "own", "qwen3_moe")
    layout = write_layout(tmp_path / "acme.yaml", like="hf", family="qwen3_moe")
    refold.convert(own, tmp_path / "copy", to=layout, max_shard_size="200KB", verify=True)
    assert_is_acme(tmp_path / "copy", own, monkeypatch)
    refold.convert(own, tmp_path / "split", to=layout, experts="split", verify=True)
    assert "model.layers.1.mlp.experts.11.up_proj.weight" in tensors(tmp_path / "split")
    shutil.copy(own / "config.json", tmp_path / "split")
    refold.convert(tmp_path / "split", tmp_path / "stock", from_=layout)
    refold.convert(tmp_path / "stock", tmp_path / "back", to=layout, base=own)
    assert_is_acme(tmp_path / "back", own, monkeypatch)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "tensors is missing"),
        ({"like": "onnx"}, "like is not one of"),
        ({"like": "gpt-oss"}, "gpt-oss does not hold a llama"),
        ({"like": "internlm2", "tensors": {"{layer}.q": "q"}}, "no row holds k, v"),
        ({"like": "hf", "extra": {"a.{layer}": "b"}}, "the same fields"),
        ({"like": "hf", "extra": ["a.{head}"]}, "may stand in braces"),
        ({"like": "hf", "extra": [3]}, "is not a name"),
        ({"like": "hf", "extra": {"a": "c", "b": "c"}}, "one name in transformers"),
    ],
)
def test_mistakes_are_named(tiny, tmp_path, keys, message):
    with pytest.raises(refold.RefoldError, match=message):
        refold.convert(
            tiny("llama"), tmp_path / "out", to=write_layout(tmp_path / "a.yaml", **keys)
        )
