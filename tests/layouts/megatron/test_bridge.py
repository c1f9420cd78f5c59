"""Our tensors are those that Megatron-Bridge's mappings make, under the same names."""

import pytest

import refold
from tests.layouts.megatron import bridge, families
from tests.layouts.megatron.running import load_rank
from tests.support.models import assert_same_bits, tensors, torch, transformers

COPIES = (".embed_tokens.weight", ".shared_head.head.weight")  # in an MTP layer


@pytest.mark.parametrize("name", sorted({*families.BRIDGE, *families.BRIDGE_NAMES_ONLY}))
def test_each_tensor_is_what_the_bridge_maps_there(tmp_path, name):
    file, kind, layer_spec = families.BRIDGE[name]
    source = families.save(name, tmp_path / "hf")
    config, stored = transformers.AutoConfig.from_pretrained(source), tensors(source)
    settings = {"moe_grouped_gemm": True, "make_vocab_size_divisible_by": 1}
    refold.convert(
        source, tmp_path / "out", to="megatron", set=settings | {"layer_spec": layer_spec}
    )
    saved = load_rank(tmp_path / "out/release/mp_rank_00/model_optim_rng.pt")
    # megatron-core 0.17 renamed this module, and kept its name in `torch_dist`.
    ours = {
        n.replace(".transformer_layer.", ".mtp_model_layer."): t for n, t in saved["model"].items()
    }
    theirs, used = bridge.mapped(file, kind, config, saved["args"], stored, ours)
    assert_same_bits(ours, theirs)
    assert [name for name in stored if name not in used and not name.endswith(COPIES)] == []


@pytest.mark.parametrize("flags", [{"container": "torch_dist"}, {"tp": 2, "pp": 2}])
@pytest.mark.parametrize(("name", "layer_spec"), families.OTHER_SPECS)
def test_other_layer_specs_come_back(tmp_path, name, layer_spec, flags):
    source = families.save(name, tmp_path / "hf", torch.bfloat16)
    settings = {"layer_spec": layer_spec}
    refold.convert(source, tmp_path / "out", to="megatron", set=settings, verify=True, **flags)
    refold.convert(tmp_path / "out", tmp_path / "back", experts=families.form_of_experts(source))
    assert_same_bits(tensors(tmp_path / "back"), tensors(source))
    assert refold.diff(source, tmp_path / "back").config == []


def test_slime_keeps_the_delta_net_as_transformers_has_it(tmp_path):
    source = families.save("qwen3_next", tmp_path / "hf")
    ours = refold.open(source, to="megatron", tp=2, rank=1, set={"layer_spec": "slime"})
    held = {n: t for n, t in tensors(source).items() if ".0.linear_attn" in n or ".0.input_" in n}
    for name, tensor in held.items():
        if name.startswith("model."):
            found = ours[name.replace("model.layers.0.", "decoder.layers.0.self_attention.")]
            assert torch.equal(torch.tensor(found[:]), tensor)
    assert len(held) == 9
