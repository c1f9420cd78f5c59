"""dots3-note: gated latent attention, sparse in some layers and sliding in the others.

The sliding layers have sizes of their own. A release states those as `swa_*`, and transformers
saves them for each layer.
"""

import math
from dataclasses import replace

from refold.spellings import (
    INSIDE,
    LOCAL_ROPE,
    Config,
    ConfigKey,
    Facts,
    Family,
    Formula,
    Multimodal,
    Spelling,
    computed,
    gguf,
    hf,
    in_weights,
    int_key,
    latent,
    layer_keys,
    order,
    parts,
    rope_type,
    written,
    wrong_if,
)

_INDEXED, _SIZES, _MTP_DEPTH = "indexed_attention", "per_layer_config", "num_nextn_predict_layers"
_SLIDING_SIZES = {
    "num_attention_heads": 64,
    "q_lora_rank": 1024,
    "kv_lora_rank": 1024,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


def _list_layer_types(facts: Config) -> list[str]:
    """Return the kinds of layers. A release calls its sparse layers full, and sets `use_dsa`."""
    use_dsa = facts.get("use_dsa", None if facts[_SIZES] is not None else True)
    slides = facts.get("use_sliding_window", True)
    usual = [
        parts.SLIDING if slides and layer > 1 and layer % 4 != 1 else _INDEXED
        for layer in range(facts["num_hidden_layers"])
    ]
    renamed = {True: {parts.FULL: _INDEXED}, False: {_INDEXED: parts.FULL}, None: {}}[use_dsa]
    return [renamed.get(kind, kind) for kind in facts["layer_types"] or usual]


def _list_sizes(facts: Config, kinds: list[str]) -> dict[int, Config]:
    """Return the sizes of each layer's attention."""
    usual = {key: facts[key] for key in _SLIDING_SIZES}
    if facts[_SIZES] is None:
        sliding = {key: facts[f"swa_{key}"] for key in _SLIDING_SIZES}
        return {i: sliding if kind == parts.SLIDING else usual for i, kind in enumerate(kinds)}
    own = {int(layer): sizes for layer, sizes in facts[_SIZES].items()}
    return {i: {k: own.get(i, {}).get(k, usual[k]) for k in usual} for i in range(len(kinds))}


def _find_rope(facts: Config) -> Config:
    """Return the rope facts of a config that has a set of parameters for each kind of layer."""
    found: Config = {}
    for kind, rope in (facts.get("rope_parameters") or {}).items():
        names = LOCAL_ROPE if kind == parts.SLIDING else {}
        scaling = None if rope_type(rope) == "default" else rope
        stated = {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}
        found |= {names.get(key, key): value for key, value in stated.items()}
    return found


def _derive_facts(facts: Config) -> Config:
    kinds = _list_layer_types(facts)
    sizes = _list_sizes(facts, kinds)
    sliding = sizes[kinds.index(parts.SLIDING) if parts.SLIDING in kinds else 0]
    return {
        **_find_rope(facts),
        **parts.mlp_kinds(facts, facts.get(parts.LEADING_DENSE, 1)),
        **{f"swa_{key}": size for key, size in sliding.items()},
        "layer_types": kinds,
        _SIZES: sizes,
    }


def _size_in_layer(key: str) -> Formula:
    """Return a formula for one size of a layer. An MTP layer has those of a sliding one."""
    return lambda f: f[_SIZES].get(f[parts.LAYER], {key: f[f"swa_{key}"]})[key]


_ATTENTION = parts.Varying(
    (
        parts.latent_attention(),
        parts.LATENT_HEAD_GATE,
        parts.Part(
            parts.roles(parts.Trait.NORM, k_rope_norm="rope"),
            {"rope": "qk_rope_head_dim"},
            code={"latent_scale": "sqrt(hidden_size / rank)"},
            restated=tuple(f"swa_{key}" for key in _SLIDING_SIZES),
        ),
    ),
    {key: _size_in_layer(key) for key in _SLIDING_SIZES},
)
# The first span of an indexer's head rotates, in pairs that lie side by side.
_INDEX_HEAD = "span freq half"
_INDEXER = parts.Part(
    parts.roles(index_q=f"index_head {_INDEX_HEAD} | q_rank", index_k=f"{_INDEX_HEAD} | hidden")
    | parts.roles(parts.Trait.NORM, index_k_norm=_INDEX_HEAD)
    | parts.roles(parts.Trait.SENSITIVE, index_weights="index_head | hidden"),
    {
        **parts.INDEXER_AXES,
        "span": lambda facts: facts["index_head_dim"] // facts["qk_rope_head_dim"],
        "freq": lambda facts: facts["qk_rope_head_dim"] // 2,
        "half": 2,
    },
    ("index_topk",),
)
_MIXTURE = (
    parts.SIGMOID_EXPERTS,
    parts.shared_expert(lambda f: f["shared_experts_intermediate_size"] * f["n_shared_experts"]),
    parts.Part(facts=("shared_experts_intermediate_size", "n_shared_experts")),
)


def _list_blocks(facts: Facts, key: str) -> list[int]:
    """Return one size for each layer and MTP layer."""
    blocks = range(facts["num_hidden_layers"] + (facts[_MTP_DEPTH] or 0))
    return [_size_in_layer(key)({**facts, parts.LAYER: layer}) for layer in blocks]


def _scale_latent_norms(facts: Config) -> dict[tuple[str, int], float]:
    """Return the factors that transformers applies after the two norms of the low ranks."""
    return {
        (role, layer): math.sqrt(facts["hidden_size"] / rank)
        for role, key in (("q_down_norm", "q_lora_rank"), ("kv_down_norm", "kv_lora_rank"))
        for layer, rank in enumerate(_list_blocks(facts, key))
    }


def _decode_heads(counts: list[int], _: Facts) -> Config:
    return {"_heads": counts, "num_attention_heads": counts[0]}


def _decode_kinds(flags: list[bool], facts: Facts) -> Config:
    """Return the kinds of layers, and what those show of the sizes that were read before."""
    kinds = [parts.SLIDING if flag else _INDEXED for flag in flags[: facts["num_hidden_layers"]]]
    heads = dict(zip(kinds, facts["_heads"], strict=True))
    return {
        "layer_types": kinds,
        "num_attention_heads": heads.get(_INDEXED, facts["num_attention_heads"]),
        "swa_num_attention_heads": heads.get(parts.SLIDING, facts["num_attention_heads"]),
        "swa_q_lora_rank": facts["q_lora_rank"],
        "swa_qk_rope_head_dim": facts["qk_rope_head_dim"],
        "shared_experts_intermediate_size": facts["moe_intermediate_size"],
    }


def _sliding_head_size(facts: Facts) -> int:
    return int(facts["swa_qk_nope_head_dim"] + facts["swa_qk_rope_head_dim"])


DOTS3_NOTE = Family(
    name="dots3_note_text",
    architecture="Dots3NoteForCausalLM",
    releases=("dots3-note",),
    tower=parts.decoder(
        (parts.ATTN_NORM, _ATTENTION, parts.LOCAL_ROTARY),
        parts.When(parts.of_kind(_INDEXED), _INDEXER),
        (parts.MLP_NORM, parts.dense_where_listed(_MIXTURE)),
        mtp=(_MTP_DEPTH, (parts.ATTN_NORM, _ATTENTION, parts.MLP_NORM, parts.mlp())),
    ),
    defaults={
        "vocab_size": 152064,
        "hidden_size": 5120,
        "intermediate_size": 13824,
        "num_hidden_layers": 46,
        "hidden_act": "silu",
        "max_position_embeddings": 524288,
        "rms_norm_eps": 1e-05,
        "rope_theta": 80000000.0,
        "rope_scaling": None,
        "rope_local_base_freq": 50000.0,
        "rope_local_scaling": None,
        "tie_word_embeddings": False,
        "num_attention_heads": 128,
        "q_lora_rank": 1024,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        **{f"swa_{key}": size for key, size in _SLIDING_SIZES.items()},
        "per_layer_config": None,
        "layer_types": None,
        "sliding_window": 512,
        "index_topk": 2048,
        "index_head_dim": 128,
        "index_n_heads": 64,
        "mlp_layer_types": None,
        "moe_intermediate_size": 1536,
        "shared_experts_intermediate_size": 1536,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 1,
    },
    biases={
        "q_down kv_down k_rope o": "attention_bias",
        "index_k_norm": True,
        "gate up down shared_gate shared_up shared_down": "mlp_bias",
    },
    renamed={
        "n_routed_experts": "num_local_experts",
        "swa_rope_theta": "rope_local_base_freq",
        "sliding_window_size": "sliding_window",
        "sliding_window": "sliding_window",
    },
    aliases={"moe_shared_expert_intermediate_size": "shared_experts_intermediate_size"},
    derive=_derive_facts,
    layer_keys={_SIZES: layer_keys.by_number, parts.LEADING_DENSE: layer_keys.leading},
    hf=Spelling(
        engine="models/dots3_note",
        rows=hf.DECODER
        | hf.ROUTER
        | hf.SHARED_EXPERTS
        | hf.MTP
        | latent.HF_ROWS
        | latent.HF_INDEXER
        | {
            "model.layers.{layer}.self_attn.k_rope_only_layernorm": "k_rope_norm",
            "model.layers.{layer}.self_attn.g_proj": "head_gate",
            "model.mtp.embed_tokens": "next_embed",
        },
        forms=hf.EXPERT_FORMS,
        keys={
            **latent.SIGMOID_ROUTER_KEYS,
            "apply_mla_qkv_lora_rescale": written(True),
            "num_key_value_heads": written(lambda facts: facts["num_attention_heads"]),
            "swa_num_key_value_heads": written(lambda facts: facts["swa_num_attention_heads"]),
            "swa_head_dim": written(_sliding_head_size),
        },
    ),
    gguf=Spelling(
        name="dots3note",
        engine="src/models/dots3note.cpp",
        rows=gguf.DECODER
        | gguf.EXPERTS
        | gguf.MTP
        | latent.GGUF_ROWS
        | latent.GGUF_INDEXER
        | {
            "blk.{layer}.attn_k_norm": "k_rope_norm",
            "blk.{layer}.attn_gate": "head_gate",
            # Its indexer rotates pairs that lie half a span apart. Its converter overlooks that.
            "blk.{layer}.indexer.attn_q_b": order("index_q", "half freq", within="span"),
            "blk.{layer}.indexer.attn_k": order("index_k", "half freq", within="span"),
            "blk.{layer}.indexer.k_norm": order("index_k_norm", "half freq", within="span"),
        },
        keys={
            **latent.GGUF_KEYS,
            **latent.GGUF_INDEXER_KEYS,
            **gguf.SIGMOID_ROUTING,
            **gguf.LISTED_DENSE,
            "attention.head_count": gguf.by_block(
                lambda facts: _list_blocks(facts, "num_attention_heads"), _decode_heads
            ),
            "attention.sliding_window": gguf.WINDOW,
            "attention.sliding_window_pattern": replace(gguf.SLIDING_LAYERS, decode=_decode_kinds),
            "attention.indexer.types": computed(
                lambda facts: [kind == _INDEXED for kind in facts["layer_types"]], list
            ),
            "rope.freq_base_swa": gguf.SLIDING_BASE,
            "attention.kv_lora_rank_swa": int_key("swa_kv_lora_rank", required=True),
            "attention.key_length_swa": computed(
                lambda facts: facts["swa_kv_lora_rank"] + facts["swa_qk_rope_head_dim"]
            ),
            "attention.value_length_swa": computed(lambda facts: facts["swa_kv_lora_rank"]),
            "attention.key_length_mla_swa": ConfigKey(
                "swa_qk_nope_head_dim",
                int,
                required=True,
                encode=_sliding_head_size,
                decode=lambda size, f: {"swa_qk_nope_head_dim": size - f["qk_rope_head_dim"]},
            ),
            "attention.value_length_mla_swa": int_key("swa_v_head_dim", required=True),
        },
        assumes={
            "latent_scale": in_weights(_scale_latent_norms),
            "rope_scaling": None,
            **gguf.SOME_GROUPS,
            **gguf.A_SLIDING_LAYER,
            "use_dsa": wrong_if(
                lambda facts: parts.FULL in facts["layer_types"],
                "needs an indexer in each layer that has no window",
            ),
        },
    ),
)

FAMILIES = [DOTS3_NOTE]

WRAPPERS = [
    Multimodal(
        name="dots3_note",
        architecture="Dots3NoteForConditionalGeneration",
        releases=("dots3-note",),
        text="dots3_note_text",
        prefixes=INSIDE,
    ),
]
