"""Jamba: Mamba layers, with attention in one layer of a period and experts in one of another."""

from collections.abc import Collection

from refold.spellings import (
    Config,
    Family,
    Spelling,
    gguf,
    hf,
    join,
    layer_keys,
    mamba,
    mlx,
    parts,
    shaped,
    stack,
    wrong_if,
)


def _is_due(kind: str, layer: int, facts: Config) -> bool:
    return bool(layer % facts[f"{kind}_layer_period"] == facts[f"{kind}_layer_offset"])


def _has_experts(facts: Config) -> bool:
    return _is_due("expert", facts[parts.LAYER], facts) and facts["num_local_experts"] > 1


def _list_layer_types(facts: Config) -> Config:
    layers = range(facts["num_hidden_layers"])
    return {
        "layer_types": [parts.FULL if _is_due("attn", i, facts) else parts.LINEAR for i in layers]
    }


def _find_period(kind: str, marked: list[bool]) -> Config:
    """Return the period and the offset that mark these layers."""
    first, second, *_ = [*(i for i, mark in enumerate(marked) if mark), len(marked), len(marked)]
    period = second - first if sum(marked) > 1 else len(marked) + (not any(marked))
    return {f"{kind}_layer_period": period, f"{kind}_layer_offset": first}


def _find_expert_period(names: Collection[str]) -> Config:
    layers = range(sum(name.endswith(".ffn_norm.weight") for name in names))
    return _find_period("expert", [f"blk.{layer}.ffn_gate_inp.weight" in names for layer in layers])


_HF_ROWS = (
    hf.DECODER
    | mamba.HF_JAMBA
    | mamba.HF_HYBRID_2
    | {
        "model.layers.{layer}.mamba.in_proj": join("ssm_x ssm_gate"),
        "model.layers.{layer}.mamba.conv1d": shaped("conv_x", "... | 1 | kernel"),
        "model.layers.{layer}.mamba.x_proj": join("ssm_dt ssm_b ssm_c"),
        "model.layers.{layer}.mamba.dt_layernorm": "ssm_dt_norm",
        "model.layers.{layer}.mamba.b_layernorm": "ssm_b_norm",
        "model.layers.{layer}.mamba.c_layernorm": "ssm_c_norm",
        "model.layers.{layer}.mamba.dt_proj": "ssm_dt_up",
        "model.layers.{layer}.feed_forward.router": "router",
    }
)

JAMBA = Family(
    name="jamba",
    architecture="JambaForCausalLM",
    releases=("Jamba",),
    tower=parts.decoder(
        (
            parts.ATTN_NORM,
            parts.When(
                parts.recurs, (parts.MAMBA, parts.SELECTION_NORMS), parts.attention(positions=())
            ),
        ),
        (
            parts.MLP_NORM,
            parts.When(_has_experts, parts.experts(norm_topk_prob=False), parts.mlp()),
        ),
    ),
    defaults={
        "vocab_size": 65536,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-06,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "mamba_d_state": 16,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "mamba_dt_rank": None,
        "num_local_experts": 16,
        "num_experts_per_tok": 2,
        "expert_layer_period": 2,
        "expert_layer_offset": 1,
        "attn_layer_period": 8,
        "attn_layer_offset": 4,
        "layer_types": None,
    },
    biases={
        "conv_x": "mamba_conv_bias",
        "ssm_dt_up": True,
        "ssm_x ssm_gate ssm_o": "mamba_proj_bias",
    },
    renamed={"num_local_experts": "num_local_experts", "num_experts": "num_local_experts"},
    derive=_list_layer_types,
    layer_keys={
        "expert_layer_period": layer_keys.period,
        "attn_layer_period": layer_keys.period,
    },
    hf=Spelling(
        engine="models/jamba",
        rows=_HF_ROWS,
        forms={
            "split": {
                "model.layers.{layer}.feed_forward.experts.{expert}.gate_proj": "expert_gate",
                "model.layers.{layer}.feed_forward.experts.{expert}.up_proj": "expert_up",
                "model.layers.{layer}.feed_forward.experts.{expert}.down_proj": "expert_down",
            },
            "fused": {
                "model.layers.{layer}.feed_forward.experts.gate_up_proj{|}": stack(
                    join("expert_gate expert_up")
                ),
                "model.layers.{layer}.feed_forward.experts.down_proj{|}": stack("expert_down"),
            },
        },
    ),
    gguf=Spelling(
        engine="src/models/jamba.cpp",
        claims=gguf.has_one_size,
        rows=gguf.DECODER | mamba.GGUF_ROWS | gguf.EXPERTS,
        keys={
            **mamba.GGUF_KEYS,
            **gguf.EXPERT_COUNTS,
            **gguf.attention_layers(lambda x, _: _find_period("attn", x)),
            "tensors": gguf.shown_by_tensors(_find_expert_period),
        },
        assumes={**mamba.GGUF_ASSUMES, **gguf.EVEN_HEADS},
        biases="conv_x",
    ),
    mlx=Spelling(
        engine="models/jamba.py",
        rows=_HF_ROWS
        | {
            "model.layers.{layer}.mamba.conv1d": shaped("conv_x", "... | kernel | 1"),
            "model.layers.{layer}.feed_forward.switch_mlp.gate_proj": stack("expert_gate"),
            "model.layers.{layer}.feed_forward.switch_mlp.up_proj": stack("expert_up"),
            "model.layers.{layer}.feed_forward.switch_mlp.down_proj": stack("expert_down"),
        },
        types={"router": mlx.EIGHT_BITS},
        keys={"layer_types": None},
        assumes={
            **mlx.EVEN_HEADS,
            "expert_layer_offset": lambda f: -f["expert_layer_offset"] % f["expert_layer_period"],
            "norm_topk_prob": wrong_if(
                lambda facts: facts["num_experts_per_tok"] < facts["num_local_experts"],
                "scales the weights of the chosen experts to a sum of one, and "
                "transformers does not, so the logits differ",
            ),
        },
    ),
)

FAMILIES = [JAMBA]
