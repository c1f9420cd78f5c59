"""Layout files, starting from the manual's own example."""

import re

import pytest

import refold
from tests.support import dialects, oracles
from tests.support.models import assert_same_bits, config_of, logits, tensors, torch

MANUAL = (oracles.ROOT / "docs/guides/layout-files.md").read_text()
EXAMPLE = re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1]


def test_the_example_stores_what_it_says_and_reads_it_back(tiny, tmp_path):
    stock, layout = tiny("llama", attention_bias=True), tmp_path / "acme.yaml"
    layout.write_text(EXAMPLE, encoding="utf-8-sig", newline="\r\n")
    refold.convert(stock, tmp_path / "acme", to=layout)

    state, stored = tensors(stock), tensors(tmp_path / "acme")
    rotated = {
        n: dialects.interleaved(t, 16) if re.search("[qk]_proj", n) else t for n, t in state.items()
    }
    qkv, at = dialects.fused(rotated, "qkv", groups=2), "model.layers.1"
    pair = [state[f"{at}.mlp.{name}_proj.weight"] for name in ("gate", "up")]
    expected = {
        "block2.qkv.weight": qkv[f"{at}.qkv.weight"],
        "block2.qkv.bias": qkv[f"{at}.qkv.bias"],
        "block2.out.weight": state[f"{at}.self_attn.o_proj.weight"].T,
        "block2.mlp_in.weight": torch.stack(pair, 1).flatten(0, 1),
        "norm.gain": state["model.norm.weight"],
    }
    assert_same_bits({name: stored[name] for name in expected}, expected)
    assert config_of(tmp_path / "acme", "acme.json")["width"] == 96

    refold.convert(tmp_path / "acme", tmp_path / "back", from_=layout)
    assert torch.equal(logits(tmp_path / "back"), logits(stock))


@pytest.mark.parametrize("name", ["granite", "torchtitan", "verl"])
def test_a_name_that_refold_took_later_still_serves(tiny, tmp_path, name):
    stock, layout = tiny("llama"), tmp_path / "acme.yaml"
    layout.write_text(EXAMPLE.replace("name: acme", f"name: {name}"))
    refold.convert(stock, tmp_path / "acme", to=layout, verify=True)
    assert config_of(tmp_path / "acme", "acme.json")["model_type"] == name
    refold.convert(tmp_path / "acme", tmp_path / "back", from_=layout)
    assert torch.equal(logits(tmp_path / "back"), logits(stock))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"logits"', '"tokens"', "the key tokens stands twice"),
        ("version: 1", "version: 3", "version 3"),
        ("family: llama", "family: llama\nlike: hf", "like needs version: 2"),
        ("family: llama", "family: resnet", "family is not one of"),
        ("name: acme", "name: hf", "must differ"),
        ("file: acme.json", "file: ../acme.json", "plain name"),
        (": down", ": dawn", r"row 7 \(.*mlp_out\): there is no role 'dawn'"),
        (": down", ": up", "row 7.*row 6 holds up already\n.*no row holds down"),
        ("per: group", "per: head", "row 3.*up to head"),
        ("order: freq half", "order: fast", "row 3.*no axis 'fast'"),
        ("transposed: true", "transpose: true", "row 4.*'transpose' is not one of"),
        ("roles: gate up", "roles: gate up down", "row 6.*cannot be joined"),
        ("block{layer+1}.out", "block.out", r"row 4.*\{layer\} belongs"),
        ('"tokens"', '"tokens{n}"', "row 1.*in braces"),
        ('"logits"', '"norm.{gain|}"', "two tensors the name norm.gain"),
    ],
)
def test_mistakes_are_reported_by_row(tiny, tmp_path, old, new, message):
    (tmp_path / "bad.yaml").write_text(EXAMPLE.replace(old, new))
    with pytest.raises(refold.RefoldError, match=message):
        refold.convert(tiny("llama"), tmp_path / "out", to=tmp_path / "bad.yaml")
