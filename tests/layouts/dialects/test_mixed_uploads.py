"""Uploads whose config and names come from different spellings, and keys that only vLLM writes."""

import json

import pytest

import refold
from tests.support import dialects
from tests.support.models import assert_same_bits, config_of, logits, save, tensors, torch

UNGROUPED = {"num_key_value_heads": 6}
CASES = [
    (dialects.mixformer, "phi", UNGROUPED),
    (dialects.phi_msft, "phi", UNGROUPED),
    (dialects.internlm2, "llama", {}),
    (dialects.baichuan, "llama", UNGROUPED),
]


@pytest.mark.parametrize("stock_part", ["names", "config"])
@pytest.mark.parametrize(("dialect", "family", "options"), CASES)
def test_names_and_config_are_read_each_in_its_own_spelling(
    tiny, tmp_path, dialect, family, options, stock_part
):
    stock = tiny(family, **options)
    native = dialect(stock, tmp_path / "native")
    if stock_part == "names":
        source = save(tmp_path / "mixed", tensors(stock), config_of(native))
    else:
        source = native
        (source / "config.json").write_text(json.dumps(config_of(stock)))
    refold.convert(source, tmp_path / "out")
    assert_same_bits(tensors(tmp_path / "out"), tensors(stock))
    assert torch.equal(logits(tmp_path / "out"), logits(stock))


def test_mistrals_other_window_key_and_its_activation_are_read(tiny, tmp_path):
    stock = tiny("mistral", hidden_act="gelu")
    native = dialects.mistral(stock, tmp_path / "native")
    params = config_of(native, "params.json")
    params |= {"_sliding_window": params.pop("sliding_window"), "activation": "gelu"}
    (native / "params.json").write_text(json.dumps(params))
    refold.convert(native, tmp_path / "out")
    assert torch.equal(logits(tmp_path / "out"), logits(stock))
    with pytest.raises(refold.RefoldError, match="hidden_act"):  # mistral-inference ignores it
        refold.convert(stock, tmp_path / "again", to="mistral")


@pytest.mark.parametrize(
    ("kept", "left"), [("tokenizer.model.v3", "tokenizer.model"), ("tekken.json", "a.model.v7m1")]
)
def test_mistral_inference_gets_exactly_one_tokenizer(tiny, tmp_path, kept, left):
    source = save(tmp_path / "source", tensors(tiny("mistral")), config_of(tiny("mistral")))
    for name in (kept, left):
        (source / name).write_text("{}")
    report = refold.convert(source, tmp_path / "out", to="mistral")
    assert [(tmp_path / "out" / name).exists() for name in (kept, left)] == [True, False]
    assert any(warning.endswith(left) for warning in report.warnings)
