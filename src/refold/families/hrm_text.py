"""HRM-Text: a low and a high stack of layers, which run in cycles. No norm has a weight.

The low stack is the lower half of the model's layers, and the high stack the upper half.
"""

from refold.spellings import (
    Config,
    ConfigKey,
    Facts,
    Family,
    Spelling,
    bool_key,
    float_key,
    gguf,
    int_key,
    join,
    layer_keys,
    parts,
    wrong_if,
    zero_is,
)

_PER_STACK = "num_layers_per_stack"
_NORMS = parts.Part(facts=("rms_norm_eps",), code={"norm_kind": "rms_norm without weights"})
_CYCLES = parts.Part(
    parts.roles(low_state="hidden"),  # what the low stack starts from
    {"hidden": "hidden_size"},
    (_PER_STACK, "H_cycles", "L_cycles", "embedding_scale"),
    restated=("initializer_range",),
)


def _derive_facts(facts: Config) -> Config:
    """Count the layers that are stored. A config counts one stack's, or those that a token passes."""
    per_stack, scale = facts[_PER_STACK] or facts["num_hidden_layers"], facts["embedding_scale"]
    return {
        _PER_STACK: per_stack,
        "num_hidden_layers": 2 * per_stack,
        "num_key_value_heads": None,
        "embedding_scale": 1 / facts["initializer_range"] if scale is None else scale,
    }


def _count_passes(facts: Facts) -> int:
    return int(facts[_PER_STACK] * facts["H_cycles"] * (facts["L_cycles"] + 1))


HRM_TEXT = Family(
    name="hrm_text",
    architecture="HrmTextForCausalLM",
    own_cache=True,
    releases=("HRM-Text", "DFM Mimir"),
    tower=parts.decoder(
        parts.attention(gate=True),
        parts.mlp(),
        norms=_NORMS,
        embedding=(parts.EMBEDDING, _CYCLES),
        head=parts.HEAD,
    ),
    defaults={
        "vocab_size": 151808,
        "hidden_size": 1536,
        "intermediate_size": 4096,
        "num_hidden_layers": 16,
        "num_layers_per_stack": None,
        "H_cycles": 2,
        "L_cycles": 3,
        "num_attention_heads": 12,
        "head_dim": 128,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "embedding_scale": None,
        "initializer_range": 0.02,
        "prefix_lm": True,
    },
    biases={"q_gate q k v o": "attention_bias", "gate up down": "mlp_bias"},
    derive=_derive_facts,
    layer_keys={"H_cycles": layer_keys.entangling},
    hf=Spelling(
        engine="models/hrm_text",
        stops_at={"transformers": "fp8 int4 int8"},
        loses_scales="nvfp4",
        rows={
            "model.embed_tokens": "embed",
            "model.z_L_init{|}": "low_state",
            "model.L_module.layers.{layer}.attn.gqkv_proj": join("q_gate q k v"),
            "model.L_module.layers.{layer}.attn.o_proj": "o",
            "model.L_module.layers.{layer}.mlp.gate_up_proj": join("gate up"),
            "model.L_module.layers.{layer}.mlp.down_proj": "down",
            "model.H_module.layers.{upper}.attn.gqkv_proj": join("q_gate q k v"),
            "model.H_module.layers.{upper}.attn.o_proj": "o",
            "model.H_module.layers.{upper}.mlp.gate_up_proj": join("gate up"),
            "model.H_module.layers.{upper}.mlp.down_proj": "down",
            "lm_head": "head",
        },
        older=(
            {
                f"model.{stack}.{name}": role
                for stack in ("L_module.layers.{layer}", "H_module.layers.{upper}")
                for name, role in {
                    "self_attn.gate_proj": "q_gate",
                    "self_attn.q_proj": "q",
                    "self_attn.k_proj": "k",
                    "self_attn.v_proj": "v",
                    "self_attn.o_proj": "o",
                    "mlp.gate_proj": "gate",
                    "mlp.up_proj": "up",
                }.items()
            },
        ),
        state_dict="older",
    ),
    gguf=Spelling(
        engine="src/models/hrm-text.cpp",
        rows=gguf.DECODER | {"hrm.z_l_init{|}": "low_state", "blk.{layer}.attn_gate": "q_gate"},
        keys={
            "block_count": ConfigKey("num_hidden_layers", int, required=True, encode=_count_passes),
            "hrm.layers_per_stack": int_key(_PER_STACK, required=True),
            "hrm.h_cycles": int_key("H_cycles", required=True),
            "hrm.l_cycles": int_key("L_cycles", required=True),
            "hrm.prefix_lm": bool_key("prefix_lm", False),
            "embedding_scale": zero_is(1.0, float_key("embedding_scale")),
        },
        assumes={
            "prefix_lm": wrong_if(
                lambda facts: facts["prefix_lm"],
                "attends only to earlier tokens, and this model was trained to read its prompt "
                "in both directions",
            )
        },
    ),
)

FAMILIES = [HRM_TEXT]
