"""The keys of our `torch_dist` and of our expert ranks' files, and the flags that ask for them."""

import pytest

import refold
from tests.layouts.megatron.running import load_rank
from tests.support import oracles
from tests.support.cli import run
from tests.support.models import tensors, torch


def test_transformer_engines_keys_and_records(tiny, tmp_path):
    """As Megatron-Bridge's mappings and megatron-core's `sharded_state_dict` have them."""
    options = {"to": "megatron", "container": "torch_dist", "verify": True}
    refold.convert(tiny("qwen3_moe"), tmp_path / "out", **options)
    reader = oracles.module("torch.distributed.checkpoint").FileSystemReader(
        tmp_path / "out/release"
    )
    entries = reader.read_metadata().state_dict_metadata
    at = "decoder.layers"
    assert {key: tuple(entry.size) for key, entry in entries.items() if "/" not in key} == {
        "embedding.word_embeddings.weight": (256, 96),
        f"{at}.self_attention.linear_qkv.layer_norm_weight": (2, 96),
        f"{at}.self_attention.linear_qkv.weight": (2, 240, 96),
        f"{at}.self_attention.q_layernorm.weight": (2, 24),
        f"{at}.self_attention.k_layernorm.weight": (2, 24),
        f"{at}.self_attention.linear_proj.weight": (2, 96, 144),
        f"{at}.pre_mlp_layernorm.weight": (2, 96),
        f"{at}.mlp.router.weight": (2, 12, 96),
        f"{at}.mlp.experts.experts.linear_fc1.weight": (2, 12, 128, 96),
        f"{at}.mlp.experts.experts.linear_fc2.weight": (2, 12, 96, 64),
        "decoder.final_layernorm.weight": (96,),
        "output_layer.weight": (256, 96),
    }
    assert len(entries[f"{at}.mlp.experts.experts.linear_fc1.weight"].chunks) == 24
    assert entries.keys() >= {
        f"{at}.mlp.experts.experts.linear_fc2._extra_state/shard_1.11_2.12",
        f"{at}.self_attention.q_layernorm._extra_state/shard_0_2",
        "decoder.final_layernorm._extra_state/shard_0_1",
    }


def test_grouped_experts_are_numbered_from_zero_on_each_rank(tiny, tmp_path):
    options = {"to": "megatron", "ep": 3, "set": {"moe_grouped_gemm": True}, "verify": True}
    refold.convert(tiny("mixtral"), tmp_path / "out", **options)
    state = load_rank(tmp_path / "out/release/mp_rank_00_002/model_optim_rng.pt")["model"]
    expected = tensors(tiny("mixtral"))["model.layers.1.block_sparse_moe.experts.9.w2.weight"]
    assert torch.equal(state["decoder.layers.1.mlp.experts.linear_fc2.weight1"], expected)


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("llama", "--to megatron --ep 2", "this model has none"),
        ("mixtral", "--to megatron --ep 5", "cannot share 12 experts"),
        ("mixtral", "--ep 2", "--ep does not apply"),
        ("llama", "--to mlx --container torch_dist", "--container does not apply"),
        ("llama", "--to megatron --container safetensors", "Choose torch or torch_dist"),
        ("llama", "--to megatron --max-shard-size 1GB", "needs --container torch_dist"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(tiny, tmp_path, family, flags, message):
    result = run("convert", tiny(family), tmp_path / "out", *flags.split())
    assert result.status == 2
    assert message in " ".join(result.stderr.split())
