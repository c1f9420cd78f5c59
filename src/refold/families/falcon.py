"""Falcon: a parallel block with one norm or two. Falcon-RW has ALiBi and an ordinary block."""

from collections.abc import Collection

from refold.spellings import Config, ConfigKey, Facts, Family, Spelling, gguf, hf, join, parts

_PARALLEL_NORMS = parts.When(
    lambda facts: facts["num_ln_in_parallel_attn"] == 2,
    (parts.norm("attn_side_norm"), parts.norm("mlp_side_norm")),
    parts.ATTN_NORM,
)
_LAYER = (
    parts.When(
        "parallel_attn", (_PARALLEL_NORMS, parts.PARALLEL), (parts.ATTN_NORM, parts.MLP_NORM)
    ),
    parts.attention(positions=parts.When("alibi", parts.ALIBI, parts.ROTARY)),
    parts.mlp(gated=False),
)


def _derive_facts(facts: Config) -> Config:
    groups, single = facts["num_kv_heads"], facts["multi_query"]
    grouped = groups if facts["new_decoder_architecture"] else 1 if single else None
    return {
        **dict.fromkeys(
            ("num_key_value_heads", "num_kv_heads"), grouped or facts["num_attention_heads"]
        ),
        "num_ln_in_parallel_attn": facts["num_ln_in_parallel_attn"]
        or (2 if facts["new_decoder_architecture"] else 1),
        "intermediate_size": facts["intermediate_size"] or 4 * facts["hidden_size"],
    }


def _facts_in_tensors(names: Collection[str]) -> Facts:
    return (
        {"new_decoder_architecture": True, "num_ln_in_parallel_attn": 2}
        if "blk.0.attn_norm_2.weight" in names
        else {"num_ln_in_parallel_attn": 1}
    )


def _decode_kv_heads(groups: int, facts: Facts) -> Config:
    groups = groups or facts["num_attention_heads"]
    return {"num_kv_heads": groups, "new_decoder_architecture": groups > 1}


FALCON = Family(
    name="falcon",
    architecture="FalconForCausalLM",
    releases=("Falcon", "Falcon 2"),
    tower=parts.decoder(_LAYER, norms=parts.LAYER_NORMS),
    defaults={
        "vocab_size": 65024,
        "hidden_size": 4544,
        "intermediate_size": None,
        "num_hidden_layers": 32,
        "num_attention_heads": 71,
        "hidden_act": "gelu",
        "max_position_embeddings": 2048,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "layer_norm_eps": 1e-05,
        "alibi": False,
        "parallel_attn": True,
        "multi_query": True,
        "num_kv_heads": None,
        "new_decoder_architecture": False,
        "num_ln_in_parallel_attn": None,
    },
    biases={
        "attn_norm mlp_norm attn_side_norm mlp_side_norm final_norm": True,
        "q k v o up down": "bias",
    },
    renamed={
        "layer_norm_epsilon": "layer_norm_eps",
        "ffn_hidden_size": "intermediate_size",
        "activation": "hidden_act",
    },
    aliases={"n_embed": "hidden_size"},
    derive=_derive_facts,
    hf=Spelling(
        engine="models/falcon",
        stops_at={"transformers": hf.PACKED, "vLLM": "fp8"},
        rows=hf.DECODER
        | {
            "transformer.word_embeddings": "embed",
            "transformer.h.{layer}.input_layernorm": "attn_norm",
            "transformer.h.{layer}.ln_attn": "attn_side_norm",
            "transformer.h.{layer}.ln_mlp": "mlp_side_norm",
            "transformer.h.{layer}.self_attention.query_key_value": join("q k v", per="group"),
            "transformer.h.{layer}.self_attention.dense": "o",
            "transformer.h.{layer}.post_attention_layernorm": "mlp_norm",
            "transformer.h.{layer}.mlp.dense_h_to_4h": "up",
            "transformer.h.{layer}.mlp.dense_4h_to_h": "down",
            "transformer.ln_f": "final_norm",
        },
    ),
    gguf=Spelling(
        engine="src/models/falcon.cpp",
        rows=gguf.DECODER
        | gguf.FUSED_QKV
        | {
            # This is the name of a layer's only norm too.
            "blk.{layer}.attn_norm.{weight|bias}": "mlp_side_norm",
            "blk.{layer}.attn_norm_2": "attn_side_norm",
        },
        keys={
            "attention.head_count_kv": ConfigKey(
                "num_key_value_heads", int, 0, decode=_decode_kv_heads
            ),
            "tokenizer.ggml.pre": gguf.pre_tokenizer("falcon"),
            "tensors": gguf.shown_by_tensors(_facts_in_tensors),
        },
        assumes=gguf.ANY_GELU,
        biases="",
    ),
)

FAMILIES = [FALCON]
