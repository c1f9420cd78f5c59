"""Qwen4-Exp: Qwen3.5-MoE with hyper-connections in place of norms, an indexer, and n-grams."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from refold.families import qwen2_moe, qwen3_5, qwen3_5_moe
from refold.families.common import delta_net
from refold.families.common.defaults import defaults
from refold.families.common.gguf import BLOCK, JOINED_EXPERTS, Limit
from refold.families.common.gguf_keys import Keys
from refold.families.common.hf import ATTENTION, LAYER
from refold.families.common.mixtures import by_block
from refold.model import part
from refold.model.config import ABSENT, Config
from refold.model.mapping.config_map import ConfigKey, Facts, computed, only_read, whole, written
from refold.model.mapping.table import Rows, join, overlay, shaped, under
from refold.model.part import Part, Tower, When, roles
from refold.model.parts import ngrams
from refold.model.parts.attention import attention
from refold.model.parts.decoder import DIRECTION, EMBEDDING, HEAD
from refold.model.parts.feed_forward import experts
from refold.model.parts.hyper_connections import gated_connection
from refold.model.parts.norms import norm, rms_norms
from refold.model.parts.positions import FULL
from refold.model.parts.recurrent import GATED_DELTA_NET, LINEAR, recurs
from refold.model.traits import Trait

_PREDICTING, _RATIO, _GATE = "mtp_num_hidden_layers", "indexer_compress_ratio", "output_gate_type"
_INDEX_AXES = {"index_head": "indexer_n_heads", "index_dim": "indexer_head_dim"}
_INDEXER = Part(
    roles(Trait.SENSITIVE, index_q="index_head index_dim | hidden", index_k="index_dim | hidden")
    | roles(Trait.NORM, index_q_norm="index_dim", index_k_norm="index_dim"),
    {"hidden": "hidden_size", **_INDEX_AXES},
    ("indexer_kv_heads", "indexer_budget", _RATIO),
)
_ATTENTION = (attention(qk_norm="shared", gate=True), When("indexer_n_heads", _INDEXER))
_MIXTURE = (experts(), qwen2_moe.SHARED_EXPERT)
_AROUND = (gated_connection("hc_attn"), gated_connection("hc_mlp"), _MIXTURE)
# The prediction layer adds a projection of the next token's embedding to one of each stream.
_JOINING = Part(
    roles(Trait.NORM, next_hidden_norm="stream hidden")
    | roles(Trait.SENSITIVE, next_of_embed="channel | hidden", next_of_hidden="channel | hidden"),
    {"hidden": "hidden_size", "channel": "hidden_size", "stream": "hc_count"},
)
_NEXT = (norm("next_embed_norm"), _JOINING, gated_connection("next_hc", writes=False))
TOWER = Tower(
    (EMBEDDING, rms_norms(offset=1.0), DIRECTION),
    (When(ngrams.has_ngrams, ngrams.NGRAMS), When(recurs, GATED_DELTA_NET, _ATTENTION), _AROUND),
    (gated_connection("hc_final", writes=False), HEAD),
    prediction=(_NEXT, _ATTENTION, _AROUND),
    prediction_depth=_PREDICTING,
)

_NORMS = {f"norm_{name}": f"ngram_{name}_norm" for name in ("key", "query", "conv")}
_HASHING = f"{LAYER}ple.ple_embedding."


def _hf_connection(module: str, role: str) -> Rows:
    leaves = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
    leaves |= {"block_inject_weight": "inject"}
    return {f"{module}.{leaf}": f"{role}_{kind}" for leaf, kind in leaves.items()}


def _hash_buffers(facts: Config) -> dict[str, list[int]]:
    if not ngrams.has_ngrams(facts):
        return {}
    return {
        f"{_HASHING}layer_multipliers": ngrams.multipliers(facts),
        f"{_HASHING}ngram_heads_vocab_sizes": ngrams.head_sizes(facts),
        f"{_HASHING}ngram_heads_offsets": ngrams.head_offsets(facts),
    }


_HF = replace(
    qwen3_5_moe.HF,
    rows={
        **qwen3_5_moe.HF.rows,
        **_hf_connection(f"{LAYER}attn_hyper_connection", "hc_attn"),
        **_hf_connection(f"{LAYER}mlp_hyper_connection", "hc_mlp"),
        **_hf_connection("model.hyper_connection_mixer", "hc_final"),
        **_hf_connection("mtp.hyper_connection_mixer", "next_hc"),
        f"{ATTENTION}indexer.index_qk_proj": join("index_q index_k"),
        f"{ATTENTION}indexer.q_layernorm": "index_q_norm",
        f"{ATTENTION}indexer.k_layernorm": "index_k_norm",
        f"{_HASHING}ngram_embedding": "ngram_embed",
        **under(f"{LAYER}ple.", {"key_proj": "ngram_key", "value_proj": "ngram_value", **_NORMS}),
        f"{LAYER}ple.conv1d": shaped("ngram_conv", "... | 1 | kernel"),
        "mtp.fc_embedding": "next_of_embed",
        "mtp.fc_hidden": "next_of_hidden",
    },
    chunked={"ngram_embedding": "split_ngram_parts"},
    numbers=_hash_buffers,
)


def _gguf_connection(prefix: str, role: str, kinds: str = "norm down up") -> Rows:
    return {f"{prefix}_{kind}": f"{role}_{kind}" for kind in kinds.split()}


def _of_ngrams(formula: Callable[[Config], Any]) -> Callable[[Facts], Any]:
    """Make a formula for the one layer that has n-grams. Without one, its key is left out."""
    return lambda f: (
        formula({**f, part.LAYER: f[ngrams.LAYERS][0] - 1}) if f[ngrams.LAYERS] else ABSENT
    )


def _ngram_key(fact: str) -> ConfigKey:
    return replace(whole(fact), encode=_of_ngrams(lambda facts: facts[fact]))


def _ratios(facts: Facts) -> list[int]:
    kinds = [*facts["layer_types"], *[FULL] * facts[_PREDICTING]]
    return [0 if kind == LINEAR else facts[_RATIO] for kind in kinds]


_KEYS: Keys = {
    "feed_forward_length": None,
    "hyper_connection.count": whole("hc_count", required=True),
    "hyper_connection.low_rank": whole("hc_lowrank", required=True),
    "attention.indexer.head_count": whole("indexer_n_heads", required=True),
    "attention.indexer.key_length": whole("indexer_head_dim", required=True),
    "attention.indexer.top_k": whole("indexer_budget", required=True),
    "attention.compress_ratios": by_block(_ratios, lambda ratios, _: {_RATIO: max(ratios)}),
    "ple.layers": ConfigKey(
        ngrams.LAYERS,
        list,
        encode=_of_ngrams(lambda facts: [facts[part.LAYER]]),
        decode=lambda layers, _: {ngrams.LAYERS: [layer + 1 for layer in layers]},
    ),
    "ple.ngram_size": _ngram_key("ngram_size"),
    "ple.heads_per_ngram": _ngram_key("heads_per_ngram"),
    "ple.conv_kernel": _ngram_key("ple_conv_kernel_size"),
    "ple.eos_token_id": ConfigKey(
        kind=int,
        encode=_of_ngrams(ngrams.boundary_token),
        decode=lambda token, _: {"eos_token_id": token},
    ),
    "ple.image_token_id": only_read(written(0)),
    "embedding_length_per_layer_input": computed(
        _of_ngrams(lambda facts: facts["hidden_size"] // ngrams.heads(facts))
    ),
    "ple.head_vocab_sizes": ConfigKey(
        ngrams.BASE,
        list,
        encode=_of_ngrams(ngrams.head_sizes),
        decode=lambda sizes, _: {ngrams.BASE: sizes[0]},
    ),
    "ple.head_offsets": computed(_of_ngrams(ngrams.head_offsets), list),
    "ple.layer_multipliers": computed(_of_ngrams(ngrams.multipliers), list),
}
_APART = {
    **_gguf_connection(f"{BLOCK}hc_attn", "hc_attn", "down inject"),
    **_gguf_connection(f"{BLOCK}hc_ffn", "hc_mlp", "down inject"),
}
_ROWS: Rows = {
    **delta_net.TILED_AND_JOINED,
    **_gguf_connection(f"{BLOCK}hc_attn", "hc_attn", "norm up"),
    **_gguf_connection(f"{BLOCK}hc_ffn", "hc_mlp", "norm up"),
    f"{BLOCK}hc_attn_down_inject": join("hc_attn_down hc_attn_inject"),
    f"{BLOCK}hc_ffn_down_inject": join("hc_mlp_down hc_mlp_inject"),
    **_gguf_connection("output_hc", "hc_final"),
    **_gguf_connection(f"{BLOCK}nextn.hc_head", "next_hc"),
    f"{BLOCK}nextn.eh_proj": join("next_of_embed next_of_hidden", inputs=True),
    **under(f"{BLOCK}indexer.", {"q_proj": "index_q", "q_norm": "index_q_norm"}),
    **under(f"{BLOCK}indexer.", {"k_proj": "index_k", "k_norm": "index_k_norm"}),
    **under(f"{BLOCK}ple_", {"key": "ngram_key", "value": "ngram_value", **_NORMS}),
    f"{BLOCK}ple_conv1d": "ngram_conv",
    f"{BLOCK}ffn_gate_inp_shexp": "shared_router",
    "per_layer_token_embd": "ngram_embed",
}
_LIMITS = (
    Limit(lambda f: (f[_RATIO] or 0) < 2, "needs an indexer that pools several tokens"),
    Limit(lambda f: len(f[ngrams.LAYERS] or ()) > 1, "has n-grams in one layer at most"),
)
_GGUF = replace(
    qwen3_5_moe.GGUF,
    name="qwen4exp",
    rows=overlay(qwen3_5_moe.GGUF.rows, _ROWS),
    keys={**qwen3_5_moe.GGUF.keys, **_KEYS},
    implied={_GATE: "sigmoid", "indexer_kv_heads": 1},
    older=(_APART, delta_net.gguf_rows(delta_net.tiled), qwen2_moe.GGUF_ROWS, JOINED_EXPERTS),
    limits=(*qwen3_5_moe.GGUF.limits, *_LIMITS),
    predicts=True,
    kept=("seed", ngrams.MULTIPLE, "split_ngram_parts"),
)


def _derived(facts: Config) -> Config:
    derived = qwen3_5.derived(facts)
    kinds = [LINEAR if kind == LINEAR else FULL for kind in derived["layer_types"]]
    return derived | {"layer_types": kinds, _GATE: facts[_GATE] or facts["hidden_act"]}


QWEN4_EXP = replace(
    qwen3_5_moe.QWEN3_5_MOE,
    name="qwen4_exp_text",
    architecture="Qwen4ExpForCausalLM",
    tower=TOWER,
    defaults=defaults(qwen3_5_moe.QWEN3_5_MOE.defaults, experts=512, top_k=10, norm_topk_prob=True)
    | {"partial_rotary_factor": 1.0, "hc_count": 4, "hc_lowrank": 320, _GATE: None}
    | dict.fromkeys((*_INDEXER.compared[1:], "ple_embed_dim"))
    | {ngrams.LAYERS: []}
    | {"ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8, "seed": 1234}
    | {ngrams.BASE: 20_000_000, ngrams.MULTIPLE: 128, "split_ngram_parts": 512},
    spellings=(_HF, _GGUF),
    derive=_derived,
)

FAMILIES = [QWEN4_EXP]
