"""megatron-core starts from our `torch_dist` and our expert ranks' files, on four processes."""

import pytest

import refold
from tests.megatron.running import load_rank, on_cluster
from tests.support import models, oracles
from tests.support.cli import run
from tests.support.models import assert_same_bits, tensors, torch

TP, PP, EP = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
ETP = "expert_tensor_parallel_size"
LOCAL, NUMBERED = {"transformer_impl": "local"}, {"non_homogeneous_layers": True}
# name: (family, its config, --set, the parallel sizes at which it is loaded)
DISTRIBUTED = {
    "qwen2, tied": ("qwen2", {"tie_word_embeddings": True}, {}, [{TP: 2, PP: 2}]),
    "qwen3_moe": ("qwen3_moe", {}, {}, [{TP: 2, PP: 2}, {EP: 4}]),
    "qwen3_moe, numbered": ("qwen3_moe", {}, NUMBERED, [{PP: 2, EP: 2}]),
    "qwen3_moe, mixed layers": ("qwen3_moe", {"mlp_only_layers": [0]}, {}, [{TP: 2, EP: 2}]),
    "gpt_oss": ("gpt_oss", {}, {}, [{TP: 2, EP: 4, ETP: 1}, {PP: 2, EP: 2}]),
}
LOADS = [(name, n) for name, (*_, sizes) in DISTRIBUTED.items() for n in range(len(sizes))]
# family: the flags of its per-rank files
PER_RANK = {
    "mixtral": {"tp": 2, "ep": 2},
    "gpt_oss": {"tp": 2, "ep": 4},
    "qwen3_moe": {"pp": 2, "ep": 2},
}


@pytest.fixture(scope="module")
def source(tiny):
    return lambda family, config=None, *_: tiny(family, dtype="float32", **config or {})


@pytest.fixture(scope="module")
def work(tmp_path_factory, source):
    folder, jobs = tmp_path_factory.mktemp("starting"), []
    for name, (family, config, settings, loads) in DISTRIBUTED.items():
        options = {"container": "torch_dist", "set": LOCAL | settings, "max_shard_size": "300KB"}
        refold.convert(source(family, config), folder / name, to="megatron", **options)
        for number, sizes in enumerate(loads):
            job = {"folder": folder / name, "sizes": sizes, "result": folder / f"{name} {number}"}
            jobs.append(("resume", job | {"tokens": models.TOKENS}))
    for family, flags in PER_RANK.items():
        start = folder / f"{family} ranks"
        refold.convert(source(family), start, to="megatron", set=LOCAL, **flags)
        job = {"folder": start, "tokens": models.TOKENS, "result": start / "logits.pt"}
        jobs.append(("forward", job))
    on_cluster(4, jobs, folder)
    return folder


def assert_same_model(saved, original, tmp_path):
    logits = torch.load(saved / "logits.pt")
    torch.testing.assert_close(logits[..., :200], models.logits(original), atol=2e-4, rtol=0)
    refold.convert(saved, tmp_path / "back")
    assert_same_bits(tensors(tmp_path / "back"), tensors(original))
    assert torch.equal(models.logits(tmp_path / "back"), models.logits(original))


@pytest.mark.parametrize(("name", "number"), LOADS)
def test_torch_dist_loads_strictly_runs_and_returns(work, source, tmp_path, name, number):
    assert_same_model(work / f"{name} {number}", source(*DISTRIBUTED[name]), tmp_path)


@pytest.mark.parametrize("family", PER_RANK)
def test_expert_ranks_load_strictly_run_and_return(work, source, tmp_path, family):
    assert_same_model(work / f"{family} ranks", source(family), tmp_path)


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
        ("llama", "--container torch_dist", "Choose safetensors or torch"),
        ("llama", "--to megatron --container safetensors", "Choose torch or torch_dist"),
        ("llama", "--to megatron --max-shard-size 1GB", "needs --container torch_dist"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(tiny, tmp_path, family, flags, message):
    result = run("convert", tiny(family), tmp_path / "out", *flags.split())
    assert result.status == 2
    assert message in " ".join(result.stderr.split())
