"""Llama 4: attention in chunks, layers without rotary positions, and experts every few layers."""

from refold.families.cohere import HF_PAIRS
from refold.families.common.defaults import defaults
from refold.families.common.gguf import PAIRS, InGguf
from refold.families.common.gguf_keys import EXPERT_COUNTS, Keys
from refold.families.common.hf import ATTENTION_BIAS, LAYER, InHf
from refold.families.common.mixtures import projections
from refold.model import part
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, computed, whole
from refold.model.mapping.table import join, stack, transposed, under
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import experts, mlp, shared_expert
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.parts.positions import FULL, rotary_where

_STEP, _ROTATES, _CHUNK = "interleave_moe_layer_step", "no_rope_layers", "attention_chunk_size"
_CHUNKED, _TUNING = "chunked_attention", "attn_temperature_tuning"
_FIXED_IN_LLAMA_CPP = {_CHUNK: 8192, _TUNING: True, "floor_scale": 8192, "attn_scale": 0.1}


def _derived(facts: Config) -> Config:
    layers, step = range(facts["num_hidden_layers"]), facts[_STEP]
    usual = [int((i + 1) % facts["no_rope_layer_interval"] != 0) for i in layers]
    rotates, chunk = facts[_ROTATES] or usual, facts[_CHUNK]  # in that list, 1 means that it does
    return {
        _ROTATES: rotates,
        _CHUNK: chunk,
        _TUNING: bool(facts[_TUNING]),
        "layer_types": facts["layer_types"] or [_CHUNKED if r and chunk else FULL for r in rotates],
        "moe_layers": list(layers[step - 1 :: step])
        if facts["moe_layers"] is None
        else facts["moe_layers"],
    }


_CHUNKS = part.Part(restate=lambda facts: {"chunked": part.of_kind(_CHUNKED)(facts)})
_MIXTURE = (experts(scoring_func="sigmoid of the input"), shared_expert("intermediate_size"))
_TOWER = decoder(
    (ATTN_NORM, attention(positions=rotary_where(lambda f: f[_ROTATES][f[part.LAYER]], _ROTATES))),
    (_CHUNKS, MLP_NORM),
    part.When(lambda f: f[part.LAYER] in f["moe_layers"], _MIXTURE, mlp("intermediate_size_mlp")),
)


_MODULE = f"{LAYER}feed_forward."
_FUSED = {
    "gate_up_proj{|}": stack(transposed(join("expert_gate expert_up"))),
    "down_proj{|}": stack(transposed("expert_down")),
}
_HF = InHf(
    {**HF_PAIRS, f"{_MODULE}router": "router"}
    | {**projections(_MODULE), **projections(f"{_MODULE}shared_expert.", "shared_")},
    {
        "fused": under(f"{_MODULE}experts.", _FUSED),
        "split": projections(
            _MODULE + "experts.{expert}.", "expert_"
        ),  # as in its quantized releases
    },
    loadable_forms=("fused",),
)
_KEYS: Keys = {
    **EXPERT_COUNTS,
    "feed_forward_length": whole("intermediate_size_mlp", required=True),
    "expert_feed_forward_length": whole("intermediate_size", required=True),
    _STEP: ConfigKey(_STEP, int, encode=lambda facts: [*facts["moe_layers"], -1][0] + 1),
    "attention.sliding_window_pattern": computed(4),
}
_GGUF = InGguf(
    "llama4",
    PAIRS,
    _KEYS,
    {**_FIXED_IN_LLAMA_CPP, "use_qk_norm": lambda facts: facts["num_local_experts"] != 128},
    rope_factors=("llama3",),
    tolerated=tuple(_FIXED_IN_LLAMA_CPP),
    pre_tokenizer="llama4",
    claims=lambda keys: keys.get("attention.sliding_window") != 0,
)

LLAMA4 = Family(
    "llama4_text",
    "Llama4ForCausalLM",
    _TOWER,
    defaults(vocab=202048, hidden=5120, ff=8192, layers=48, heads=40, kv_heads=8, head_dim=128)
    | defaults(_FIXED_IN_LLAMA_CPP, context=131072, experts=16, top_k=1, rms_norm_eps=1e-5)
    | {"rope_theta": 5e5, "intermediate_size_mlp": 16384, "use_qk_norm": True, "layer_types": None}
    | {_STEP: 1, "moe_layers": None, _ROTATES: None, "no_rope_layer_interval": 4},
    (_HF, _GGUF),
    biases=ATTENTION_BIAS,
    derive=_derived,
)

FAMILIES = [LLAMA4]
