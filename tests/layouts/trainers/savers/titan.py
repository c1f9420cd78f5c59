"""torchtitan's models in a distributed checkpoint, renamed by its own state dict adapters."""

from dataclasses import replace
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torchtitan.config import ParallelismConfig
from torchtitan.models.common.rope import ComplexRoPE, CosSinRoPE
from torchtitan.models.llama3 import flavors as llama3
from torchtitan.models.llama3.state_dict_adapter import Llama3StateDictAdapter
from torchtitan.models.qwen3 import flavors as qwen3
from torchtitan.models.qwen3.state_dict_adapter import Qwen3StateDictAdapter

DIM, VOCABULARY = 96, 200  # as in tests.support.models
LAYERS = {"n_layers": 2, "dim": DIM, "n_heads": 6, "n_kv_heads": 2}
LAYERS |= {"attn_backend": "varlen", "enable_sp": False}


def resized(flavors, flavor, layers):
    config = flavors.build_model_config(flavor, parallelism=ParallelismConfig(), seq_len=64)
    return replace(
        config,
        dim=DIM,
        vocab_size=VOCABULARY,
        layers=layers,
        norm=replace(config.norm, normalized_shape=DIM),
        tok_embeddings=replace(config.tok_embeddings, num_embeddings=VOCABULARY, embedding_dim=DIM),
        lm_head=replace(config.lm_head, in_features=DIM, out_features=VOCABULARY),
    )


def llama():
    rope = ComplexRoPE.Config(dim=16, max_context_length=64, theta=10000)
    layers = llama3._build_llama3_layers(**LAYERS, hidden_dim=160, rope=rope)
    return resized(llama3, "debugmodel", layers), Llama3StateDictAdapter


def qwen(sparse):
    sizes = LAYERS | {"head_dim": 24, "rope": CosSinRoPE.Config(dim=24, max_context_length=64)}
    if sparse:
        experts = {"moe_hidden_dim": 64, "num_experts": 12, "top_k": 3, "enable_ep": False}
        layers = qwen3._build_qwen3_moe_layers(**sizes, **experts)
    else:
        layers = qwen3._build_qwen3_layers(**sizes, hidden_dim=160)
    return resized(
        qwen3, "debugmodel_moe" if sparse else "debugmodel", layers
    ), Qwen3StateDictAdapter


def save(run, make):
    """The model's tensors lie at the top, beside the trainer's, as its checkpointer puts them."""
    config, adapter = make()
    model = config.build()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_()
    state, mesh = model.state_dict(), init_device_mesh("cpu", (2,))
    sharded = {name: distribute_tensor(t, mesh, [Shard(0)]) for name, t in state.items()}
    others = {
        "train_state": {"step": torch.tensor(20)},
        "optimizer": {"state.norm.exp_avg": torch.ones(DIM)},
    }
    for step in (9, 20):
        dcp.save(sharded | others if step == 20 else others, checkpoint_id=run / f"step-{step}")
    return {name: t.clone() for name, t in adapter(config, None).to_hf(state).items()}


JOBS = {
    "titan-llama": partial(save, make=llama),
    "titan-qwen3": partial(save, make=partial(qwen, sparse=False)),
    "titan-qwen3_moe": partial(save, make=partial(qwen, sparse=True)),
}
