"""MiniMax-M1, whose release has code of its own. transformers' `minimax` is the reference."""

from dataclasses import replace
from unittest import mock

import pytest

import refold
from tests.families import checks, own_code, tiny
from tests.families.newer import library
from tests.families.newer.test_families import IDS
from tests.support import cli, models
from tests.support.models import torch, transformers

KINDS, ALPHA = [0] * 7 + [1, 0], 1.5  # llama.cpp's converter states no other order of layers
SIZES = {"num_hidden_layers": len(KINDS), "head_dim": 16, "intermediate_size": 64}
SIZES |= {"num_local_experts": 5, "num_experts_per_tok": 2, "rms_norm_eps": 1e-6}


def release_of(kinds):
    sublayers = {"full_attn": "full_attention", "linear_attn": "linear_attention", "mlp": "mlp"}
    stock = {f"{name}_alpha_factor": ALPHA for name in sublayers}
    stock["layer_types"] = [("linear_attention", "full_attention")[kind] for kind in kinds]
    keys = {f"layernorm_{name}_alpha": ALPHA for name in sublayers.values()}
    keys |= {f"layernorm_{name}_beta": 1.0 for name in sublayers.values()}
    keys |= {"attn_type_list": kinds, "postnorm": True, "rotary_dim": 8}
    keys |= {"shared_intermediate_size": 0, "sliding_window": None}
    identity = ("minimax_m1", "MiniMaxM1ForCausalLM")
    return own_code.Release(identity, "minimax", SIZES | stock, SIZES | keys)


def save(folder, release):
    """Save a release, and return its logits. The stock class rotates whole heads, and this half."""
    release.stock_model().save_pretrained(folder)
    model = transformers.MiniMaxForCausalLM.from_pretrained(folder, dtype=torch.float32)
    state = {name: t for name, t in models.tensors(folder).items() if "_decay" not in name}
    state = {name: t for name, t in state.items() if "slope_rate" not in name}
    for layer in model.model.layers:  # BF16 has rounded these
        if hasattr(attention := layer.self_attn, "slope_rate"):
            attention.slope_rate = attention.get_slope_rate()
            decays = attention.decay_factors(attention.slope_rate)
            attention.query_decay, attention.key_decay, attention.diagonal_decay = decays
    (folder / "model.safetensors").unlink()
    replace(release, names=lambda _: state).save(folder, model)
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq[::2]
    in_part = transformers.models.minimax_m2.modeling_minimax_m2.apply_rotary_pos_emb
    with mock.patch(f"{type(model).__module__}.apply_rotary_pos_emb", in_part):
        return models.logits(model, [IDS])[0]


@pytest.mark.parametrize("kinds", [KINDS, [1, 0, 0, 1, 1, 0, 1, 0, 0]])
def test_llama_cpp_computes_the_logits_of_transformers(tmp_path, kinds):
    folder, path = tmp_path / "hf", tmp_path / "model.gguf"
    expected = save(folder, release_of(kinds))
    refold.convert(folder, path, dtype="f32", verify=True)
    assert tiny.error(library.logits(path, IDS), expected) < checks.BOUND
    refold.convert(path, tmp_path / "back", base=folder, dtype="bf16", verify=True)
    models.assert_same_bits(models.tensors(tmp_path / "back"), models.tensors(folder))
    assert models.config_of(tmp_path / "back").items() >= models.config_of(folder).items()
    keys_and_values = sum(kinds) * 2 * 2 * 16
    assert cli.run("inspect", path, "--json").json["cache_bytes_per_token"] == 2 * keys_and_values


def test_its_converter_and_quantizer_agree(tmp_path):
    folder = tmp_path / "hf"
    save(folder, release_of(KINDS))
    refold.convert(folder, tmp_path / "sharded", max_shard_size="1MB")  # it needs an index
    refold.convert(folder, tmp_path / "bf16.gguf")
    with mock.patch("transformers.AutoTokenizer.from_pretrained") as tokenizer:  # of its own code
        tokenizer.return_value.vocab_size = 600
        theirs = library.convert(tmp_path / "sharded", tmp_path / "their.gguf", raw_config=True)
    library.assert_same_tensors(tmp_path / "bf16.gguf", theirs)
    report = refold.diff(folder, theirs)
    assert (report.mismatches, report.config) == ([], [])
    library.assert_same_types(folder, tmp_path)


@pytest.mark.parametrize(
    "keys", [{"postnorm": False}, {"layernorm_mlp_alpha": 2.0}, {"layernorm_mlp_beta": 0.5}]
)
def test_sums_that_llama_cpp_lacks_are_refused(tmp_path, keys):
    release = release_of(KINDS)
    save(tmp_path / "hf", replace(release, keys=release.keys | keys))
    with pytest.raises(refold.RefoldError, match=next(iter(keys))):
        refold.convert(tmp_path / "hf", tmp_path / "model.gguf")
    with pytest.raises(refold.RefoldError, match="do not stand alone"):
        refold.convert(tmp_path / "hf", tmp_path / "cut", layers="0-7")
