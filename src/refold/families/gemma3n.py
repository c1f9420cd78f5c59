"""Gemma 3n: several streams (AltUp), a low-rank residual (LAuReL), and per-layer embeddings."""

from dataclasses import replace
from statistics import NormalDist

from refold.families.common.defaults import defaults
from refold.families.common.gguf import Constant, InGguf, Limit
from refold.families.common.gguf_keys import Keys, windows
from refold.families.common.gguf_layers import by_layer
from refold.families.common.gguf_limits import NEEDS_WINDOW
from refold.families.common.hf import ATTENTION_BIAS, OUTPUT_NORMS, InHf
from refold.families.common.per_layer import PER_LAYER_GGUF, PER_LAYER_HF, SHARES_LAST_TWO
from refold.model.config import Config, with_local_scaling
from refold.model.family import Family
from refold.model.mapping.config_map import Facts, computed, real, written
from refold.model.mapping.table import Table, stack
from refold.model.part import EXPERT_AXIS, LAYER, Part, Varying, roles
from refold.model.parts.decoder import SCALED_EMBEDDING, decoder
from refold.model.parts.feed_forward import mlp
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
from refold.model.parts.positions import full_every
from refold.model.traits import Trait

_DEPTH, _FF, _STREAMS = "num_hidden_layers", "intermediate_size", "altup_num_inputs"
_SPARSITY = "activation_sparsity_pattern"
_AXES = {"hidden": "hidden_size", "stream": _STREAMS, "from": _STREAMS, "rank": "laurel_rank"}
_MORE_STREAMS = Part(
    roles(Trait.NUMBERED, stream_in="hidden | channel", stream_out="hidden | channel"),
    {"hidden": "hidden_size", "channel": "hidden_size", EXPERT_AXIS: lambda f: f[_STREAMS] - 1},
)
_ALTUP = Part(
    roles(altup_router="stream | hidden", altup_scale="hidden")
    | roles(altup_predict="stream from | mode", altup_correct="stream | mode"),
    {**_AXES, "mode": _STREAMS},
)
_LAUREL = Part(roles(laurel_down="rank | hidden", laurel_up="hidden | rank"), _AXES)
_TOWER = decoder(
    (norm("altup_norm"), _ALTUP, ATTN_NORM, _LAUREL, norm("laurel_norm")),
    (sharing_attention(), ATTN_OUT_NORM, MLP_NORM),
    (Varying(mlp(), {_FF: lambda facts: facts[_FF][facts[LAYER]]}), MLP_OUT_NORM, PER_LAYER_INPUT),
    embedding=(SCALED_EMBEDDING, PER_LAYER_EMBEDDING, _MORE_STREAMS),
)
_HF_ROWS: Table = {
    "model.altup_projections.{expert}": "stream_in",
    "model.altup_unembed_projections.{expert}": "stream_out",
    "model.layers.{layer}.altup.router_norm": "altup_norm",
    "model.layers.{layer}.altup.modality_router": "altup_router",
    "model.layers.{layer}.altup.correct_output_scale{|}": "altup_scale",
    "model.layers.{layer}.altup.prediction_coefs": "altup_predict",
    "model.layers.{layer}.altup.correction_coefs": "altup_correct",
    "model.layers.{layer}.laurel.linear_left": "laurel_down",
    "model.layers.{layer}.laurel.linear_right": "laurel_up",
    "model.layers.{layer}.laurel.post_laurel_norm": "laurel_norm",
}
_GGUF_ROWS: Table = {
    "altup_proj": stack("stream_in"),
    "altup_unembd_proj": stack("stream_out"),
    "blk.{layer}.altup_router_norm": "altup_norm",
    "blk.{layer}.altup_router": "altup_router",
    "blk.{layer}.altup_correct_scale": "altup_scale",
    "blk.{layer}.altup_predict_coef": "altup_predict",
    "blk.{layer}.altup_correct_coef": "altup_correct",
    "blk.{layer}.laurel_l": "laurel_down",
    "blk.{layer}.laurel_r": "laurel_up",
    "blk.{layer}.laurel_post_norm": "laurel_norm",
}


def _sparsity(facts: Facts) -> list[float]:
    return [0.95 if layer < 10 else 0.0 for layer in range(facts[_DEPTH])]


def _derived(facts: Config) -> Config:
    depth, sizes = facts[_DEPTH], facts[_FF] or 16384
    return {
        _FF: sizes if isinstance(sizes, list) else [sizes] * depth,
        _SPARSITY: facts[_SPARSITY] or (_sparsity(facts) if depth > 10 else [0.0] * depth),
        "layer_types": full_every(5, facts),
        "hidden_act": facts["hidden_activation"],
    }


def _cutoffs(facts: Facts) -> list[float]:
    return [NormalDist().inv_cdf(share) if share else float("-inf") for share in facts[_SPARSITY]]


# llama.cpp reads none of the computed keys: its code has the values of the releases.
_KEYS: Keys = {
    "feed_forward_length": by_layer(lambda f: f[_FF][f[LAYER]], lambda sizes, _: {_FF: sizes}),
    **windows(5),
    "rope.freq_base_swa": real("rope_local_base_freq", 10000.0),
    "altup.active_idx": computed(lambda facts: facts["altup_active_idx"]),
    "altup.num_inputs": computed(lambda facts: facts[_STREAMS]),
    "embedding_length_per_layer_input": computed(lambda facts: facts[PER_LAYER_SIZE]),
    "attention.shared_kv_layers": computed(lambda facts: facts[SHARED_LAYERS]),
    "activation_sparsity_scale": written(_cutoffs),
    "final_logit_softcapping": computed(30.0, float),
}
_UNUSED = Constant(
    lambda f: (f["num_key_value_heads"] * f["head_dim"], f["hidden_size"]), 0.0, reuses_keys
)
_GGUF = InGguf(
    "gemma3n",
    {**PER_LAYER_GGUF, **_GGUF_ROWS},
    _KEYS,
    implied={
        SHARED_LAYERS: lambda facts: max(facts[_DEPTH] - 20, 0),
        PER_LAYER_VOCAB: lambda facts: min(facts["vocab_size"], 262144),
        _SPARSITY: _sparsity,
    },
    biases="",
    limits=(
        NEEDS_WINDOW,
        SHARES_LAST_TWO,
        Limit(lambda facts: len(set(facts[_FF])) > 1, "needs MLPs of one size, and these are not"),
    ),
    kept=(PER_LAYER_VOCAB,),
    constants={
        "blk.{layer}.attn_k.weight": _UNUSED,
        "blk.{layer}.attn_v.weight": _UNUSED,
        "blk.{layer}.attn_k_norm.weight": replace(_UNUSED, shape=lambda f: (f["head_dim"],)),
    },
    padded={"per_layer_token_embd.weight": PER_LAYER_VOCAB},
)

GEMMA3N = Family(
    "gemma3n_text",
    "Gemma3nForCausalLM",
    _TOWER,
    defaults(without="hidden_act", vocab=262400, hidden=2048, ff=None, layers=35, tied=True)
    | defaults({}, heads=8, kv_heads=2, head_dim=256, context=32768, rope_theta=1e6)
    | {"rope_local_base_freq": 1e4, "rope_local_scaling": None, "sliding_window": 512}
    | {"layer_types": None, "hidden_activation": "gelu_pytorch_tanh", _SPARSITY: None}
    | {PER_LAYER_VOCAB: 262144, PER_LAYER_SIZE: 256, SHARED_LAYERS: 15, "laurel_rank": 64}
    | {_STREAMS: 4, "altup_active_idx": 0, "altup_correct_scale": True}
    | {"final_logit_softcapping": 30.0},
    (InHf({**OUTPUT_NORMS, **PER_LAYER_HF, **_HF_ROWS}, saved=with_local_scaling), _GGUF),
    biases=ATTENTION_BIAS,
    derive=_derived,
)

FAMILIES = [GEMMA3N]
