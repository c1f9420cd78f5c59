"""Bamba: Mamba2 layers, and a few with attention that rotates half of each head."""

from refold.spellings import (
    Config,
    Document,
    Family,
    Spelling,
    computed,
    gguf,
    hf,
    layer_keys,
    mamba,
    parts,
    wrong_if,
)

# Pairs lie within the first section of a head. The order of the second does not matter, so long
# as queries and keys share it.
_SECTIONS = parts.Part(
    parts.roles(q="group* head* section half freq | hidden", k="group* section half freq | hidden"),
    {
        "hidden": "hidden_size",
        "group": "num_key_value_heads",
        "section": 2,
        "half": 2,
        "head": lambda f: f["num_attention_heads"] // f["num_key_value_heads"],
        "freq": lambda facts: facts["head_dim"] // 4,
    },
)


def _list_layer_types(facts: Config) -> Config:
    attending, layers = facts["attn_layer_indices"] or (), range(facts["num_hidden_layers"])
    return {"layer_types": [parts.FULL if layer in attending else parts.LINEAR for layer in layers]}


def is_bamba(keys: Document) -> bool:
    """Return whether a GGUF rotates half of each head. Granite 4 rotates all of it, or nothing."""
    rotated, heads = keys.get("rope.dimension_count"), keys.get("attention.head_count")
    if not (isinstance(rotated, int) and isinstance(heads, int)):
        return False
    halved = 2 * rotated * heads == keys.get("embedding_length")
    return halved and not keys.get("expert_count") and keys.get("rope.scaling.finetuned", True)


BAMBA = Family(
    name="bamba",
    architecture="BambaForCausalLM",
    releases=("Bamba",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.When(parts.recurs, parts.MAMBA2, (parts.attention(), _SECTIONS)),
        parts.MLP_NORM,
        parts.mlp(),
    ),
    defaults={
        "vocab_size": 128000,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "mamba_n_heads": 128,
        "mamba_d_head": None,
        "mamba_n_groups": 1,
        "partial_rotary_factor": 0.5,
        "attn_layer_indices": None,
        "layer_types": None,
    },
    biases={
        "q k v o": "attention_bias",
        "gate up down": "mlp_bias",
        "conv_x conv_b conv_c": "mamba_conv_bias",
        "ssm_gate ssm_x ssm_b ssm_c ssm_dt": "mamba_proj_bias",
        "ssm_o": "mamba_proj_bias",
    },
    derive=_list_layer_types,
    layer_keys={"attn_layer_indices": layer_keys.numbers},
    hf=Spelling(
        engine="models/bamba",
        rows=hf.DECODER | mamba.HF_HYBRID_2 | mamba.HF_JAMBA,
    ),
    gguf=Spelling(
        name="granitehybrid",
        engine="src/models/granite-hybrid.cpp",
        claims=lambda keys: gguf.has_one_size(keys) and is_bamba(keys),
        rows=gguf.DECODER | mamba.GGUF_ROWS_2 | gguf.INTERLEAVED_QK,
        older=(mamba.GGUF_ONE_GROUP,),
        keys={
            **mamba.GGUF_KEYS_2,
            **gguf.attention_layers(
                lambda marks, _: {"attn_layer_indices": [i for i, mark in enumerate(marks) if mark]}
            ),
            "rope.scaling.finetuned": computed(True, bool),
        },
        assumes={
            **mamba.GGUF_ASSUMES_2,
            **mamba.GGUF_TWICE_AS_WIDE,
            "partial_rotary_factor": wrong_if(
                lambda f: f["partial_rotary_factor"] != 0.5,
                "is written only for a Bamba that rotates half a head",
            ),
        },
        biases="conv_x conv_b conv_c q k v o gate up down",
    ),
)

FAMILIES = [BAMBA]
