"""Every family in each layout that holds it, apart from those with a test of their own."""

import functools

import pytest

import refold
from tests.families import consumers, tiny
from tests.layouts.mlc import cases
from tests.support import models
from tests.support.models import torch

# A model with nothing that a layout could object to but its family.
PLAIN = {"head_dim": 32, "attention_bias": False, "attention_out_bias": False, "use_bias": False}
UNGROUPED = ("baichuan", "internlm", "phi-msft", "mixformer")
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}
# The engine's own code is wrong, so the stand-in judges only the file.
MISCOMPUTED = {("gemma2", "mlc"): ["attn_logit_softcapping"], ("cohere", "rtp-llm"): ["rope_theta"]}
# MLC's own results judge the others, in layouts/mlc/test_types.py.
PAIRS = [(n, layout) for n, layout in consumers.PAIRS if layout != "mlc" or n not in cases.FAMILIES]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @functools.cache
    def saved(name, grouped):
        stock = tiny.config_of(name).to_dict()
        changes = {key: value for key, value in PLAIN.items() if key in stock}
        if name == "gpt_oss":
            changes = {}
        elif not grouped:
            changes |= ROPE | {"num_key_value_heads": stock["num_attention_heads"]}
        if "query_pre_attn_scalar" in stock:
            changes["query_pre_attn_scalar"] = PLAIN["head_dim"]
        folder = tiny.save(name, tmp_path_factory.mktemp(name), **changes)
        return folder, models.logits(tiny.load(name, folder))

    return saved


@pytest.mark.parametrize(("name", "layout"), PAIRS)
def test_its_consumer_agrees_and_it_comes_back(source, tmp_path, name, layout):
    folder, expected = source(name, layout not in UNGROUPED)
    # These store 1 + w, which BF16 would round.
    exact = {"dtype": "f32"} if tiny.FAMILIES[name].norm_offset else {}
    if layout == "gpt-oss":  # it has its experts only as MXFP4
        refold.convert(folder, tmp_path / "packed", quant="mxfp4")
        refold.convert(tmp_path / "packed", folder := tmp_path / "rounded", dtype="bf16")
        expected, exact = models.logits(folder), {"quant": "mxfp4"}
    if layout == "mlc":  # it has no format for the home-made template
        exact["set"] = {"conv_template": "LM"}
    accept = MISCOMPUTED.get((name, layout), [])
    report = refold.convert(
        folder, tmp_path / "out", to=layout, verify=True, accept=accept, **exact
    )
    assert report.accepted == accept
    if judge := consumers.JUDGES.get(layout):
        judge.check(tmp_path / "out", folder, expected)
    refold.convert(tmp_path / "out", tmp_path / "back", dtype="f32")
    torch.testing.assert_close(models.logits(tmp_path / "back"), expected, atol=1e-4, rtol=0)
