"""Gemma 4: heads by kind of layer, shared keys, per-layer embeddings, experts beside the MLP."""

from collections.abc import Collection
from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import JOINED_EXPERTS, USUAL_ROWS, InGguf, Limit
from refold.families.common.gguf_keys import Keys
from refold.families.common.gguf_layers import SLIDING_LAYERS, by_layer
from refold.families.common.gguf_limits import NEEDS_WINDOW
from refold.families.common.hf import ATTENTION_BIAS, LAYER, OUTPUT_NORMS, InHf
from refold.families.common.per_layer import PER_LAYER_GGUF, PER_LAYER_HF, SHARES_LAST_TWO
from refold.model import part
from refold.model.config import ABSENT, Config, rope_type, with_rope_by_layer_type
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, Facts, computed, real, whole
from refold.model.mapping.table import Table, join, only, stack, under
from refold.model.part import EXPERT_AXIS, Formula, Part, Varying, When, of_kind, roles
from refold.model.parts.decoder import SCALED_EMBEDDING, decoder
from refold.model.parts.feed_forward import experts, mlp
from refold.model.parts.norms import ATTN_NORM, ATTN_OUT_NORM, MLP_NORM, MLP_OUT_NORM, norm
from refold.model.parts.per_layer import (
    PER_LAYER_EMBEDDING,
    PER_LAYER_INPUT,
    PER_LAYER_SIZE,
    PER_LAYER_VOCAB,
    SHARED_LAYERS,
    reuses_keys,
    sharing_attention,
)
from refold.model.parts.positions import FULL, full_every

_GROUPS, _FULL_GROUPS = "num_key_value_heads", "num_global_key_value_heads"
_K_AS_V, _MIXTURE, _DOUBLE = "attention_k_eq_v", "enable_moe_block", "use_double_wide_mlp"
_CAP, _BOTH_WAYS = "final_logit_softcapping", "use_bidirectional_attention"


def _derived(facts: Config) -> Config:
    """Releases give the sizes of full attention, and transformers saves those of each layer."""
    kinds = [*full_every(6, facts)[:-1], FULL]
    groups = facts[_FULL_GROUPS] or facts[_GROUPS]
    full = {"head_dim": facts["global_head_dim"], _GROUPS: groups}
    full |= {} if facts[_K_AS_V] else {_GROUPS: facts[_GROUPS]}
    stated = facts["per_layer_config"]
    if stated is None:
        stated = {layer: full for layer, kind in enumerate(kinds) if kind == FULL}
    own = {int(layer): sizes for layer, sizes in stated.items()}
    usual = {key: facts[key] for key in full}
    sizes = {layer: usual | own.get(layer, {}) for layer in range(len(kinds))}
    return {
        "layer_types": kinds,
        "per_layer_config": sizes,
        "hidden_act": facts["hidden_activation"],
        _DOUBLE: bool(facts[_DOUBLE] and facts[SHARED_LAYERS]),
    }


def _in_layer(key: str, layer: int | None = None) -> Formula:
    def size(facts: Config) -> int:
        number = facts[part.LAYER] if layer is None else layer % facts["num_hidden_layers"]
        return int(facts["per_layer_config"][number][key])

    return size


def _mlp_size(facts: Config) -> int:
    return int(facts["intermediate_size"] * (2 if facts[_DOUBLE] and reuses_keys(facts) else 1))


_ATTENTION = When(
    lambda facts: facts[_K_AS_V] and of_kind(FULL)(facts),
    sharing_attention(values=False),
    sharing_attention(),
)
_EXPERTS = (
    (norm("dense_out_norm"), norm("experts_norm"), experts(norm_topk_prob=True)),
    Part(
        roles(router_scale="hidden", expert_scales=EXPERT_AXIS),
        {"hidden": "hidden_size", EXPERT_AXIS: "num_local_experts"},
    ),
    norm("experts_out_norm"),
)
_TOWER = decoder(
    (ATTN_NORM, Varying(_ATTENTION, {k: _in_layer(k) for k in ("head_dim", _GROUPS)})),
    (ATTN_OUT_NORM, MLP_NORM, mlp(_mlp_size), When(_MIXTURE, _EXPERTS), MLP_OUT_NORM),
    (When(PER_LAYER_SIZE, PER_LAYER_INPUT), Part(roles(layer_scale="one"), {"one": 1})),
    embedding=(SCALED_EMBEDDING, When(PER_LAYER_SIZE, PER_LAYER_EMBEDDING)),
)

_HF_ROWS: Table = {
    "model.layers.{layer}.post_feedforward_layernorm_1": "dense_out_norm",
    "model.layers.{layer}.pre_feedforward_layernorm_2": "experts_norm",
    "model.layers.{layer}.post_feedforward_layernorm_2": "experts_out_norm",
    "model.layers.{layer}.router.proj": "router",
    "model.layers.{layer}.router.scale{|}": "router_scale",
    "model.layers.{layer}.router.per_expert_scale{|}": "expert_scales",
    "model.layers.{layer}.layer_scalar{|}": "layer_scale",
}
_FUSED: Table = {
    "model.layers.{layer}.experts.gate_up_proj{|}": stack(join("expert_gate expert_up")),
    "model.layers.{layer}.experts.down_proj{|}": stack("expert_down"),
}
_SPLIT = under(
    LAYER + "experts.{expert}.", {f"{r}_proj": f"expert_{r}" for r in ("gate", "up", "down")}
)
_GGUF_ROWS: Table = {
    "blk.{layer}.post_ffw_norm_1": "dense_out_norm",
    "blk.{layer}.pre_ffw_norm_2": "experts_norm",
    "blk.{layer}.post_ffw_norm_2": "experts_out_norm",
    "blk.{layer}.ffn_gate_inp.scale{|}": "router_scale",
    "blk.{layer}.ffn_down_exps.scale{|}": "expert_scales",
    "blk.{layer}.layer_output_scale": "layer_scale",
}


def _groups(sizes: list[int], _: Facts) -> Config:
    """The last layer always has full attention."""
    return {_GROUPS: next((n for n in sizes if n != sizes[-1]), sizes[-1]), _FULL_GROUPS: sizes[-1]}


def _of_experts(fact: str) -> ConfigKey:
    return replace(whole(fact), encode=lambda facts: facts[fact] if facts[_MIXTURE] else ABSENT)


_FULL_SIZE = computed(lambda facts: _in_layer("head_dim", -1)(dict(facts)))
_KEYS: Keys = {
    "feed_forward_length": by_layer(
        _mlp_size, lambda sizes, _: {"intermediate_size": sizes[0], _DOUBLE: sizes[-1] != sizes[0]}
    ),
    "attention.head_count_kv": by_layer(_in_layer(_GROUPS), _groups),
    "attention.key_length": replace(_FULL_SIZE, fact="global_head_dim", required=True),
    **dict.fromkeys(("attention.value_length", "rope.dimension_count"), _FULL_SIZE),
    "attention.key_length_swa": whole("head_dim", required=True),
    "attention.value_length_swa": computed(lambda facts: facts["head_dim"]),
    "rope.dimension_count_swa": computed(lambda facts: facts["head_dim"]),
    "rope.freq_base_swa": real("rope_local_base_freq", 10000.0),
    "attention.sliding_window": whole("sliding_window", required=True),
    "attention.sliding_window_pattern": SLIDING_LAYERS,
    "attention.shared_kv_layers": whole(SHARED_LAYERS, 0),
    "embedding_length_per_layer_input": replace(
        whole(PER_LAYER_SIZE, 0), encode=lambda facts: facts[PER_LAYER_SIZE] or 0
    ),
    _CAP: replace(
        real(_CAP, 30.0), encode=lambda f: f[_CAP] or 0, decode=lambda cap, _: {_CAP: cap or None}
    ),
    "expert_count": _of_experts("num_local_experts"),
    "expert_used_count": _of_experts("num_experts_per_tok"),
    "expert_feed_forward_length": _of_experts("moe_intermediate_size"),
}


def _shown(names: Collection[str]) -> Facts:
    keys = (name for name in names if name.endswith(".attn_k.weight"))
    return {
        _K_AS_V: any(name.replace("attn_k", "attn_v") not in names for name in keys),
        _MIXTURE: "blk.0.ffn_gate_inp.weight" in names,
    }


_GGUF = InGguf(
    "gemma4",
    {**PER_LAYER_GGUF, **JOINED_EXPERTS, **_GGUF_ROWS},
    _KEYS,
    implied={
        PER_LAYER_VOCAB: lambda facts: facts["vocab_size"],
        # No key says how images attend. This is how the releases have it.
        _BOTH_WAYS: lambda facts: None if facts[PER_LAYER_SIZE] else "vision",
    },
    older=(only(USUAL_ROWS, ("expert_gate", "expert_up")),),
    biases="",
    rope_factors=("proportional",),
    limits=(
        Limit(lambda facts: facts[_BOTH_WAYS] == "all", "is causal, and this model is not"),
        NEEDS_WINDOW,
        Limit(
            lambda facts: rope_type(facts["rope_scaling"]) != "proportional",
            "needs the rope type proportional in the layers with full attention",
        ),
        SHARES_LAST_TWO,
    ),
    claims=lambda _: True,
    shown=_shown,
    kept=(_BOTH_WAYS,),
)

GEMMA4 = Family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    _TOWER,
    defaults(without="hidden_act", vocab=262144, hidden=2304, ff=9216, layers=30, tied=True)
    | defaults({}, heads=8, kv_heads=4, head_dim=256, context=131072, rope_theta=1e6)
    | defaults({}, experts=None, top_k=None, expert_ff=None, sliding_window=512, layer_types=None)
    | {"rope_scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
    | {"rope_local_base_freq": 1e4, "rope_local_scaling": None, "rope_local_rotary_factor": None}
    | {"global_head_dim": 512, _FULL_GROUPS: None, "per_layer_config": None, _K_AS_V: False}
    | {PER_LAYER_VOCAB: 262144, PER_LAYER_SIZE: 256, SHARED_LAYERS: 0, _DOUBLE: False}
    | {"hidden_activation": "gelu_pytorch_tanh", _MIXTURE: False, _CAP: None, _BOTH_WAYS: None},
    (
        InHf(
            {**OUTPUT_NORMS, **PER_LAYER_HF, **_HF_ROWS},
            {"fused": _FUSED, "split": _SPLIT},
            loadable_forms=("fused",),
            saved=with_rope_by_layer_type,
        ),
        _GGUF,
    ),
    biases=ATTENTION_BIAS,
    renamed={"num_experts": "num_local_experts", "top_k_experts": "num_experts_per_tok"},
    aliases={"expert_intermediate_size": "moe_intermediate_size"},
    derive=_derived,
)

FAMILIES = [GEMMA4]
