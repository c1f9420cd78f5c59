"""MiniMax-M1 and MiniMax-Text-01: lightning attention in most layers, and experts in all."""

from collections.abc import Sequence
from typing import Any

from refold.spellings import (
    Config,
    ConfigKey,
    Facts,
    Family,
    OwnCode,
    Spelling,
    gguf,
    hf,
    join,
    layer_keys,
    only_read,
    parts,
    wrong_if,
)

# Each sublayer gives alpha times its normalised input, plus beta times its result.
_SUBLAYERS = ("full_attention", "linear_attention", "mlp")
_ALPHAS = tuple(f"layernorm_{name}_alpha" for name in _SUBLAYERS)
_BETAS = tuple(f"layernorm_{name}_beta" for name in _SUBLAYERS)
_KINDS = "attn_type_list"  # 0 for lightning attention, and 1 for the usual kind


def _derive_facts(facts: Config) -> Config:
    size = facts["head_dim"] or facts["hidden_size"] // facts["num_attention_heads"]
    return {"partial_rotary_factor": parts.rotary_fraction(facts["rotary_dim"] or size, size)}


def _refuse_to_cut_lightning(key: str, config: Config, kept: Sequence[int]) -> Any:
    """Refuse, since its decay follows from the layer's depth. MiniMax-M2 lists only ones."""
    has_lightning = isinstance(config[key], list) and 0 in config[key]
    return layer_keys.entangling(key, config, kept) if has_lightning else config[key]


def _decode_period(period: int, facts: Facts) -> Config:
    return {_KINDS: [int((i + 1) % period == 0) for i in range(facts["num_hidden_layers"])]}


def _decode_recurrent_layers(stored: list[bool] | int, facts: Facts) -> Config:
    each = stored if isinstance(stored, list) else [stored] * facts["num_hidden_layers"]
    return {_KINDS: [int(not recurs) for recurs in each]}


MINIMAX_M1 = Family(
    name="minimax_m1",
    architecture="MiniMaxM1ForCausalLM",
    releases=("MiniMax-M1", "MiniMax-Text-01"),
    own_code=OwnCode(),
    other_names=("minimax_text_01",),
    other_classes=("MiniMaxText01ForCausalLM",),
    foreign=("shared_intermediate_size",),  # a shared expert, which no release has
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.When(lambda f: f[_KINDS][f[parts.LAYER]], parts.attention(), parts.LIGHTNING),
        parts.MLP_NORM,
        parts.experts(norm_topk_prob=True),
        parts.Part(facts=("postnorm", _KINDS, *_ALPHAS, *_BETAS)),
    ),
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05,
        "rope_theta": 1000000.0,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "head_dim": None,
        "rotary_dim": None,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "postnorm": False,
        _KINDS: [1] * 32,
        **dict.fromkeys((*_ALPHAS, *_BETAS), 1.0),
    },
    derive=_derive_facts,
    layer_keys={_KINDS: _refuse_to_cut_lightning},
    hf=Spelling(
        engine="modeling_minimax_m1.py",
        rows=hf.DECODER
        | {
            "model.layers.{layer}.self_attn.qkv_proj": join("lin_q lin_k lin_v", per="key_head"),
            "model.layers.{layer}.self_attn.output_gate": "lin_gate",
            "model.layers.{layer}.self_attn.norm": "lin_norm",
            "model.layers.{layer}.self_attn.out_proj": "lin_o",
            "model.layers.{layer}.block_sparse_moe.gate": "router",
            "model.layers.{layer}.block_sparse_moe.experts.{expert}.w1": "expert_gate",
            "model.layers.{layer}.block_sparse_moe.experts.{expert}.w3": "expert_up",
            "model.layers.{layer}.block_sparse_moe.experts.{expert}.w2": "expert_down",
        },
    ),
    gguf=Spelling(
        name="minimax-01",
        engine="src/models/minimax-01.cpp",
        rows=gguf.DECODER
        | gguf.EXPERTS
        | {
            "blk.{layer}.attn_qkv": join("lin_q lin_k lin_v", per="key_head"),
            "blk.{layer}.attn_gate": "lin_gate",
            "blk.{layer}.attn_norm_2": "lin_norm",
            "blk.{layer}.attn_output.{weight|bias}": "lin_o",  # `o` has this name in its layers
        },
        keys={
            **gguf.EXPERT_COUNTS,
            "rope.dimension_count": ConfigKey(
                "rotary_dim", int, encode=lambda facts: facts["rotary_dim"] or facts["head_dim"]
            ),
            "residual_scale": ConfigKey(
                _ALPHAS[0], float, required=True, decode=lambda a, _: dict.fromkeys(_ALPHAS, a)
            ),
            "full_attention_interval": only_read(ConfigKey(_KINDS, int, 8, decode=_decode_period)),
            "attention.recurrent_layers": ConfigKey(
                _KINDS,
                encode=lambda facts: [not kind for kind in facts[_KINDS]],
                decode=_decode_recurrent_layers,
            ),
        },
        assumes={
            **gguf.SMALL_EPS,
            "postnorm": True,
            "num_attention_heads": wrong_if(
                lambda facts: facts["num_attention_heads"].bit_count() != 1,
                "gives the heads another decay unless their number is a power of two",
            ),
        },
    ),
)

FAMILIES = [MINIMAX_M1]
