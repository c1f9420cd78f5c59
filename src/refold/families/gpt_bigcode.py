"""StarCoder and SantaCoder: GPT-2 with one key/value head, and matrices the usual way round."""

from refold.spellings import Config, ConfigKey, Family, Spelling, gguf, hf, join, parts


def _derive_facts(facts: Config) -> Config:
    return {
        "intermediate_size": facts["intermediate_size"] or 4 * facts["hidden_size"],
        "num_key_value_heads": 1 if facts["multi_query"] else facts["num_attention_heads"],
    }


_HF_ROWS = hf.DECODER | {
    "transformer.wte": "embed",
    "transformer.wpe": "positions",
    "transformer.h.{layer}.ln_1": "attn_norm",
    "transformer.h.{layer}.attn.c_attn": join("q k v", per="group"),
    "transformer.h.{layer}.attn.c_proj": "o",
    "transformer.h.{layer}.ln_2": "mlp_norm",
    "transformer.h.{layer}.mlp.c_fc": "up",
    "transformer.h.{layer}.mlp.c_proj": "down",
    "transformer.ln_f": "final_norm",
}

GPT_BIGCODE = Family(
    name="gpt_bigcode",
    architecture="GPTBigCodeForCausalLM",
    releases=("StarCoder", "SantaCoder"),
    tower=parts.decoder(
        (
            parts.ATTN_NORM,
            parts.attention(positions=()),
            parts.EVEN_HEADS,
            parts.MLP_NORM,
            parts.mlp(gated=False),
        ),
        norms=parts.LAYER_NORMS,
        embedding=(parts.EMBEDDING, parts.POSITIONS),
    ),
    defaults={
        "vocab_size": 50257,
        "hidden_size": 768,
        "intermediate_size": None,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": True,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-05,
        "scale_attn_weights": True,
        "add_cross_attention": False,
        "multi_query": True,
    },
    biases={"attn_norm q k v o mlp_norm up down final_norm": True},
    renamed={
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "layer_norm_epsilon": "layer_norm_eps",
        "n_positions": "max_position_embeddings",
        "activation_function": "hidden_act",
    },
    derive=_derive_facts,
    hf=Spelling(engine="models/gpt_bigcode", stops_at={"transformers": hf.PACKED}, rows=_HF_ROWS),
    gguf=Spelling(
        name="starcoder",
        engine="src/models/starcoder.cpp",
        rows=gguf.DECODER | gguf.FUSED_QKV,
        keys={
            "attention.head_count_kv": ConfigKey(
                "num_key_value_heads", int, 0, decode=lambda n, _: {"multi_query": n == 1}
            ),
        },
        assumes=gguf.ANY_GELU,
    ),
    mlx=Spelling(
        engine="models/gpt_bigcode.py",
        rows=_HF_ROWS,
        engine_keys={"attention_bias": True, "mlp_bias": True},
        assumes={
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": None,
            "add_cross_attention": False,
            "multi_query": True,
        },
    ),
)

FAMILIES = [GPT_BIGCODE]
