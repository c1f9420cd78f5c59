"""Mistral Large 4's language model: sparse latent attention with learned rotary frequencies.

Queries grow with the log of the position. Some layers have no rotary positions, and some reuse the
keys and values, or the indexer's choice, of an earlier one. transformers saves it under the names
of Mistral's own files.
"""

from collections.abc import Sequence

import numpy as np

from refold.families.glm_moe_dsa import KINDS_KEY, derive_facts
from refold.spellings import (
    Alone,
    Config,
    ConfigKey,
    Family,
    Spelling,
    computed,
    float_key,
    gguf,
    join,
    latent,
    layer_keys,
    mapped,
    only_read,
    parts,
    value_map,
    with_rope_parameters,
    written,
    zero_is,
)

_ROTATES, _SOURCES = "no_rope_layers", "kv_source_layers"  # the first has a 1 where a layer rotates
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"


def _count_rotated(facts: Config) -> int:
    return int(facts[latent.ROPE] * bool(facts[_ROTATES][facts[parts.LAYER]]))


def _has_own_keys(facts: Config) -> bool:
    return bool(facts[_SOURCES][facts[parts.LAYER]] == facts[parts.LAYER])


_AXES: dict[str, parts.Size] = {
    "hidden": "hidden_size",
    "head": "num_attention_heads",
    "kv_rank": "kv_lora_rank",
    "kv_rank_and_rope": lambda facts: facts["kv_lora_rank"] + _count_rotated(facts),
    "qk_dim": lambda facts: facts[latent.NOPE] + facts[latent.ROPE],
    "nope": lambda facts: facts[latent.NOPE] + facts[latent.ROPE] - _count_rotated(facts),
    "dim": "v_head_dim",
}
_KEYS_AND_VALUES = parts.Part(
    parts.roles(kv_down="kv_rank_and_rope | hidden")
    | parts.roles(parts.Trait.NORM, kv_down_norm="kv_rank"),
    _AXES,
)
_ATTENTION = parts.Part(
    parts.roles(q="head* qk_dim | hidden", q_growth="head*")
    | parts.roles(k_up="head* nope | kv_rank", v_up="head* dim | kv_rank", o="hidden | head* dim"),
    _AXES,
    (latent.NOPE, latent.ROPE, _ROTATES, _SOURCES, "indexer_types"),
)
_INDEXER = parts.Part(
    parts.roles(parts.Trait.NORM, index_q_norm="hidden", index_k_norm="index_dim")
    | parts.roles(index_q="index_head index_dim | hidden", index_k="index_dim | hidden")
    | parts.roles(parts.Trait.SENSITIVE, index_weights="index_head | hidden")
    | parts.roles(index_q_growth="index_head"),
    {"hidden": "hidden_size", "index_head": "index_n_heads", "index_dim": "index_head_dim"},
    ("index_topk",),
)
# The log of a factor for each rotary frequency.
_FREQUENCIES = parts.Part(
    parts.roles(rope_rates="freq"), {"freq": lambda facts: facts[latent.ROPE] // 2}
)
_DIVISORS = value_map("exp(-x)", lambda x: np.exp(-x), lambda x: -np.log(x))


def _derive_facts(facts: Config) -> Config:
    layers, period = range(facts["num_hidden_layers"]), facts.get("no_rope_layer_interval", 4)
    return {
        **derive_facts(facts),
        "head_dim": facts[latent.ROPE],
        _ROTATES: facts[_ROTATES] or [int((layer + 1) % period > 0) for layer in layers],
        _SOURCES: facts[_SOURCES] or list(layers),
    }


def _renumber_sources(key: str, config: Config, kept: Sequence[int]) -> list[int] | None:
    """Return the list for `--layers`, which must keep every layer whose keys a kept one reuses."""
    if config[key] is None:
        return None
    if any(config[key][layer] not in kept for layer in kept):
        layer_keys.entangling(key, config, kept)
    return [kept.index(config[key][layer]) for layer in kept]


MISTRAL_LARGE4 = Family(
    name="mistral_large4_text",
    architecture="MistralLarge4ForConditionalGeneration",
    releases=("Mistral Large 4",),
    tower=parts.decoder(
        (parts.ATTN_NORM, parts.When(_has_own_keys, _KEYS_AND_VALUES), _ATTENTION, parts.ROTARY),
        parts.When(parts.of_kind("full", "indexer_types"), _INDEXER),
        parts.MLP_NORM,
        parts.dense_where_listed((parts.experts(norm_topk_prob=True), parts.shared_experts())),
        embedding=(parts.EMBEDDING, _FREQUENCIES),
    ),
    defaults={
        "vocab_size": 204800,
        "hidden_size": 6144,
        "intermediate_size": 24576,
        "num_hidden_layers": 72,
        "num_attention_heads": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 2048.0,
            "original_max_position_embeddings": 512,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "attention_factor": 1.0,
        },
        "no_rope_layers": None,
        "tie_word_embeddings": False,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "kv_source_layers": None,
        "index_topk": 2048,
        "index_head_dim": 128,
        "index_n_heads": 32,
        "indexer_types": None,
        "first_k_dense_replace": 1,
        "mlp_layer_types": None,
        "moe_intermediate_size": 6144,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "final_logit_softcapping": 30.0,
    },
    biases={
        "kv_down o": "attention_bias",
        "q_growth index_q_growth index_q_norm index_k_norm": True,
    },
    renamed={"n_routed_experts": "num_local_experts"},
    aliases={"num_experts": "num_local_experts"},
    derive=_derive_facts,
    layer_keys={"first_k_dense_replace": layer_keys.leading, _SOURCES: _renumber_sources},
    alone=Alone(None),
    hf=Spelling(
        engine="models/mistral_large4",
        rows={
            "tok_embeddings": "embed",
            "lerope.alpha{|}": "rope_rates",
            "layers.{layer}.attention_norm": "attn_norm",
            "layers.{layer}.attention.wq": "q",
            "layers.{layer}.attention.ssmax_scaling.{s|b}": "q_growth",
            "layers.{layer}.attention.wkv_a_with_mqa": "kv_down",
            "layers.{layer}.attention.kv_a_norm": "kv_down_norm",
            "layers.{layer}.attention.wkv_b": join("k_up v_up", per="head"),
            "layers.{layer}.attention.wo": "o",
            "layers.{layer}.attention.indexer.q_input_norm": "index_q_norm",
            "layers.{layer}.attention.indexer.wq_b": "index_q",
            "layers.{layer}.attention.indexer.ssmax_scaling.{s|b}": "index_q_growth",
            "layers.{layer}.attention.indexer.wk": "index_k",
            "layers.{layer}.attention.indexer.k_norm": "index_k_norm",
            "layers.{layer}.attention.indexer.weights_proj": "index_weights",
            "layers.{layer}.ffn_norm": "mlp_norm",
            "layers.{layer}.feed_forward.w1": "gate",
            "layers.{layer}.feed_forward.w3": "up",
            "layers.{layer}.feed_forward.w2": "down",
            "layers.{layer}.gate": "router",
            "layers.{layer}.shared_experts.w1": "shared_gate",
            "layers.{layer}.shared_experts.w3": "shared_up",
            "layers.{layer}.shared_experts.w2": "shared_down",
            "norm": "final_norm",
            "output": "head",
        },
        forms={
            "split": {
                "layers.{layer}.experts.{expert}.w1": "expert_gate",
                "layers.{layer}.experts.{expert}.w3": "expert_up",
                "layers.{layer}.experts.{expert}.w2": "expert_down",
            }
        },
        respell=with_rope_parameters,
    ),
    gguf=Spelling(
        name="mistral-large4",
        engine="src/models/mistral-large4.cpp",
        # Its converter writes this 1 in place of an attention factor of 1.
        claims=lambda keys: keys.get(_LOG_MULTIPLIER, 1) == 1,
        rows=gguf.DECODER
        | gguf.EXPERTS
        | latent.GGUF_ROWS
        | latent.GGUF_INDEXER
        | {
            "rope_freqs": mapped("rope_rates", _DIVISORS),
            "blk.{layer}.attn_kv_a_mqa": "kv_down",
            "blk.{layer}.attn_ssmax": "q_growth",
            "blk.{layer}.indexer.q_norm": "index_q_norm",
            "blk.{layer}.indexer.ssmax": "index_q_growth",
        },
        keys={
            **latent.GGUF_KEYS,
            **latent.GGUF_INDEXER_KEYS,
            **gguf.EXPERT_SIZES,
            **gguf.ROUTING,
            **gguf.LISTED_DENSE,
            _LOG_MULTIPLIER: only_read(written(1.0)),
            "expert_gating_func": computed(gguf.SOFTMAX),
            "expert_weights_norm": computed(True, bool),
            "attention.layer_norm_epsilon": computed(1e-06, float),
            "attention.indexer.types": KINDS_KEY,
            "attention.rope_pattern": ConfigKey(
                _ROTATES,
                list,
                required=True,
                encode=lambda facts: list(map(bool, facts[_ROTATES])),
                decode=lambda flags, _: {_ROTATES: list(map(int, flags))},
            ),
            "attention.kv_source_map": ConfigKey(_SOURCES, list),
            "final_logit_softcapping": zero_is(None, float_key("final_logit_softcapping")),
        },
        assumes={**gguf.SOME_GROUPS, **gguf.A_SHARED_EXPERT},
        head="stored",
        biases="",
    ),
)

FAMILIES = [MISTRAL_LARGE4]
