"""DeepSeek-V4: compressed attention, hyper-connections, and first layers that route by token."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import BLOCK, InGguf, Limit
from refold.families.common.gguf_keys import Keys
from refold.families.common.gguf_layers import by_layer
from refold.families.common.hf import FUSED_EXPERTS, LAYER, USUAL_ROWS, InHf
from refold.families.common.latent import GGUF_INDEXER, INDEXER_KEYS
from refold.families.common.mixtures import N_ROUTED, NO_MLP, PLAIN_SIGMOID_ROUTING
from refold.families.common.sinkhorn import CONNECTION_KEYS, SWIGLU_LIMIT, clamp_keys
from refold.model import part
from refold.model.config import Config, rope_type
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, Facts, coded, computed, real, whole
from refold.model.mapping.table import Rows, Table, mapped, overlay, under
from refold.model.mapping.value_maps import INT32
from refold.model.part import Part, When, of_kind, roles
from refold.model.parts.compressed_attention import (
    HEAVY,
    RATES,
    SHARED_KEY_ATTENTION,
    SPARSE,
    SUMMARY_INDEXER,
    compressor,
)
from refold.model.parts.decoder import HEAD, decoder
from refold.model.parts.feed_forward import MLP_KINDS, experts, shared_expert
from refold.model.parts.hyper_connections import LAST_CONNECTION, sinkhorn_connection
from refold.model.parts.norms import ATTN_NORM, FINAL_NORM, MLP_NORM
from refold.model.parts.positions import ROTARY, SLIDING
from refold.model.traits import Trait

_LAYERS, _FRACTION = "num_hidden_layers", "partial_rotary_factor"
_BASE, _ATTENTION_FACTOR = "compress_rope_theta", "attention_factor"
_KINDS, _RATES = {0: SLIDING, 4: SPARSE, 128: HEAVY}, {SPARSE: 4, HEAVY: 128}
_BY_TOKEN = Part(
    roles(Trait.INDICES, token_experts="vocab | choice"),
    {"vocab": "vocab_size", "choice": "num_experts_per_tok"},
)
_TOWER = decoder(
    tuple(sinkhorn_connection(name, Trait.SENSITIVE) for name in ("hc_attn", "hc_mlp")),
    (ATTN_NORM, SHARED_KEY_ATTENTION, ROTARY),
    When(of_kind(SPARSE), (compressor("summary", SPARSE, "head_dim"), SUMMARY_INDEXER)),
    When(of_kind(HEAVY), compressor("summary", HEAVY, "head_dim")),
    MLP_NORM,
    When(of_kind("hash_moe", MLP_KINDS), (experts(), _BY_TOKEN), experts(selection_bias=True)),
    shared_expert("moe_intermediate_size"),
    head=(LAST_CONNECTION, FINAL_NORM, HEAD),
)


def _hashed(count: int, facts: Facts) -> Config:
    return {MLP_KINDS: ["hash_moe" if i < count else "moe" for i in range(facts[_LAYERS])]}


def _rope(facts: Config) -> Config:
    """The scaling is that of the compressed layers. In a release's, YaRN scales no attention."""
    rotated = facts.get("qk_rope_head_dim")
    flat = {_FRACTION: facts[_FRACTION] or (rotated / facts["head_dim"] if rotated else 0.125)}
    scaling = {_ATTENTION_FACTOR: 1.0, **(facts["rope_scaling"] or {})}
    flat |= {key: facts[key] for key in ("rope_theta", _BASE)}
    if sets := facts["rope_parameters"]:
        scaling = {_ATTENTION_FACTOR: None, **sets["compress"]}
        flat |= {"rope_theta": sets["main"]["rope_theta"], _BASE: scaling.pop("rope_theta")}
        flat[_FRACTION] = scaling.pop(_FRACTION, flat[_FRACTION])
    own = {k: v for k, v in scaling.items() if (k, v) != (_ATTENTION_FACTOR, 1)}
    return flat | {"rope_scaling": None if rope_type(own) == "default" else own}


def _derived(facts: Config) -> Config:
    layers, ratios = facts[_LAYERS], facts.get("compress_ratios") or ()
    usual = [SPARSE if layer > 2 and layer % 2 else HEAVY for layer in range(layers)]
    kinds = facts["layer_types"] or [_KINDS[ratio] for ratio in ratios] or usual
    mixtures = facts[MLP_KINDS] or _hashed(facts.get("num_hash_layers", 3), facts)[MLP_KINDS]
    older = {SPARSE: facts.get("compress_rate_csa"), HEAVY: facts.get("compress_rate_hca")}
    rates = (facts[RATES] or _RATES) | {kind: rate for kind, rate in older.items() if rate}
    lists = {"layer_types": kinds[:layers], MLP_KINDS: mixtures[:layers]}
    return {**_rope(facts), **lists, RATES: rates, "rope_parameters": None}


def _three(template: str, role: str) -> Rows:
    """Return the rows of a hyper-connection."""
    pairs = (("fn", "mix"), ("base", "base"), ("scale", "scale"))
    return {template.replace("*", name): f"{role}_{leaf}" for name, leaf in pairs}


def _compressor(prefix: str, role: str, names: str) -> Rows:
    pairs = zip(names.split(), ("kv", "gate", "positions", "norm"), strict=True)
    return {prefix + name: f"{role}_{leaf}" for name, leaf in pairs}


_WEIGHTS = {"w1": "gate", "w3": "up", "w2": "down"}
_SPLIT = {f"ffn.experts.{{expert}}.{name}": f"expert_{role}" for name, role in _WEIGHTS.items()}
_FUSED = {name.replace(f"{LAYER}mlp", "ffn"): row for name, row in FUSED_EXPERTS.items()}
_ROUTING = {"gate": "router", "gate.bias{|}": "selection_bias", "gate.tid2eid{|}": "token_experts"}
_RELEASED_LAYER: Table = {
    **_three("hc_attn_*{|}", "hc_attn"),
    **_three("hc_ffn_*{|}", "hc_mlp"),
    "attn_norm": "attn_norm",
    "ffn_norm": "mlp_norm",
    "attn.attn_sink{|}": "sinks",
    **under("attn.", {"wq_a": "q_down", "q_norm": "q_down_norm", "wq_b": "q_up", "wkv": "kv"}),
    **under("attn.", {"kv_norm": "kv_norm", "wo_a": "o_down", "wo_b": "o_up"}),
    **under("attn.indexer.", {"wq_b": "index_q", "weights_proj": "index_weights"}),
    **_compressor("attn.compressor.", "summary", "wkv wgate ape{|} norm"),
    **_compressor("attn.indexer.compressor.", "index_summary", "wkv wgate ape{|} norm"),
    **under("ffn.", _ROUTING),
    **{f"ffn.shared_experts.{name}": f"shared_{role}" for name, role in _WEIGHTS.items()},
}
_RELEASED = {"embed": "embed", "norm": "final_norm", "head": "head"}
_ENDS = {"model.embed_tokens": "embed", "model.norm": "final_norm"} | _three(
    "model.hc_head.hc_*{|}", "hc_last"
)
# transformers saves the release's names only in part.
_SAVED = _ENDS | under(LAYER, _RELEASED_LAYER) | under(LAYER, _SPLIT)
_SELF, _COMPRESSING = "self_attn.", "kv_proj gate_proj position_bias{|} kv_norm"
_LAYER_IN_MEMORY: Table = {
    **_three("attn_hc.*{|}", "hc_attn"),
    **_three("ffn_hc.*{|}", "hc_mlp"),
    **under(_SELF, {"q_a_norm": "q_down_norm", "kv_proj": "kv", "kv_norm": "kv_norm"}),
    **under(_SELF, {"o_a_proj": "o_down", "o_b_proj": "o_up", "sinks{|}": "sinks"}),
    **_compressor(f"{_SELF}compressor.", "summary", _COMPRESSING),
    **_compressor(f"{_SELF}compressor.indexer.", "index_summary", _COMPRESSING),
    f"{_SELF}compressor.indexer.q_b_proj": "index_q",
    f"{_SELF}compressor.indexer.scorer.weights_proj": "index_weights",
    "mlp.gate.tid2eid{|}": "token_experts",
}
_PLACE = "layers.{layer}."
_HF = InHf(
    {**_RELEASED, **_three("hc_head_*{|}", "hc_last"), **under(_PLACE, _RELEASED_LAYER)},
    {"split": under(_PLACE, _SPLIT), "fused": under(_PLACE, _FUSED)},
    older=(
        overlay(_SAVED, {f"{LAYER}attn.norm": "kv_norm"}),
        _SAVED,
        overlay(USUAL_ROWS, {**_ENDS, **FUSED_EXPERTS, **under(LAYER, _LAYER_IN_MEMORY)}),
    ),
)


_KEYS: Keys = {
    **PLAIN_SIGMOID_ROUTING,
    **NO_MLP,
    **INDEXER_KEYS,
    "embedding_length_out": computed(lambda facts: facts["hidden_size"] * facts["hc_mult"]),
    "expert_gating_func": coded("scoring_func", {4: "sqrtsoftplus"}),
    "expert_shared_count": computed(1),
    "hash_layer_count": ConfigKey(
        MLP_KINDS, int, 0, encode=lambda f: [*f[MLP_KINDS], "moe"].index("moe"), decode=_hashed
    ),
    "attention.q_lora_rank": whole("q_lora_rank", required=True),
    "attention.output_group_count": whole("o_groups", required=True),
    "attention.output_lora_rank": whole("o_lora_rank", required=True),
    "attention.sliding_window": whole("sliding_window", required=True),
    "attention.compress_rope_freq_base": real(_BASE),
    "attention.compress_ratios": by_layer(
        lambda f: _RATES.get(f["layer_types"][f[part.LAYER]], 0),
        lambda ratios, _: {"layer_types": [_KINDS[ratio] for ratio in ratios]},
    ),
    **CONNECTION_KEYS,
    **clamp_keys(lambda facts: facts[_LAYERS]),
}
_GGUF_LAYER: Table = {
    **_three("hc_attn_*", "hc_attn"),
    **_three("hc_ffn_*", "hc_mlp"),
    **under("attn_", {"kv": "kv", "kv_a_norm": "kv_norm"}),
    **under("attn_output_", {"a": "o_down", "b": "o_up"}),
    **_compressor("attn_compressor_", "summary", "kv gate ape norm"),
    **_compressor("indexer_compressor_", "index_summary", "kv gate ape norm"),
    "ffn_gate_tid2eid": mapped("token_experts", INT32),
}
_GGUF = InGguf(
    "deepseek4",
    {**GGUF_INDEXER, **_three("output_hc_*", "hc_last"), **under(BLOCK, _GGUF_LAYER)},
    _KEYS,
    {"num_nextn_predict_layers": 0},
    biases="",
    head="required",
    limits=(
        Limit(lambda f: f["hc_mult"] != 4, "needs four residual streams, and these are not"),
        Limit(
            lambda f: _ATTENTION_FACTOR in (f["rope_scaling"] or {}),
            "needs a rope scaling whose attention_factor is 1",
        ),
    ),
)

DEEPSEEK_V4 = Family(
    "deepseek_v4",
    "DeepseekV4ForCausalLM",
    _TOWER,
    defaults(without="intermediate_size", vocab=129280, layers=43, heads=64, kv_heads=1)
    | defaults({}, head_dim=512, context=2**20, expert_ff=2048, experts=256, top_k=6)
    | {"q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128}
    | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, _BASE: 160000.0}
    | {
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        SWIGLU_LIMIT: 10.0,
        "n_shared_experts": 1,
    }
    | {"scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5, "norm_topk_prob": True}
    | dict.fromkeys(("layer_types", MLP_KINDS, RATES, _FRACTION, "rope_parameters")),
    (_HF, _GGUF),
    biases={"shared_gate shared_up shared_down": "mlp_bias"},
    renamed=N_ROUTED,
    derive=_derived,
)

FAMILIES = [DEEPSEEK_V4]
