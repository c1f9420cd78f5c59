"""Phi-3 and Phi-4: a Llama with fused projections."""

from refold.families.common import mlc
from refold.families.common.defaults import defaults
from refold.families.common.gguf import FUSED_GATE_UP, FUSED_QKV, HEADS_FILL_HIDDEN, InGguf
from refold.families.common.gguf_keys import WINDOW
from refold.families.common.hf import ATTENTION, MLP, InHf
from refold.families.common.rtp_llm import InRtpLlm, has_window
from refold.families.llama import LLAMA
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, whole, zero_is
from refold.model.mapping.table import join

_ORIGINAL = "original_max_position_embeddings"
GGUF = InGguf(
    "phi3",
    {**FUSED_QKV, **FUSED_GATE_UP},
    {
        "attention.sliding_window": WINDOW,
        "rope.scaling.original_context_length": zero_is(4096, whole(_ORIGINAL)),
    },
    rope_factors=("longrope",),
    limits=(HEADS_FILL_HIDDEN,),
    pre_tokenizer="dbrx",
)
_MLC = mlc.InMlc(
    "phi3",
    {
        "transformer.embd": "embed",
        "transformer.h.{layer}.ln": "attn_norm",
        "transformer.h.{layer}.mixer.qkv_proj": join("q k v"),
        "transformer.h.{layer}.mixer.out_proj": "o",
        "transformer.h.{layer}.post_attention_layernorm": "mlp_norm",
        "transformer.h.{layer}.mlp.gate_up_proj": join("gate up"),
        "transformer.h.{layer}.mlp.down_proj": "down",
        "transformer.norm": "final_norm",
    },
    mlc.keys("num_key_value_heads rms_norm_eps partial_rotary_factor tie_word_embeddings")
    | {
        "max_position_embeddings": "max_position_embeddings",
        _ORIGINAL: ConfigKey(_ORIGINAL, decode=lambda size, _: {_ORIGINAL: size} if size else {}),
        **mlc.BASE,
        **mlc.one_scaling("longrope", "type", "short_factor", "long_factor"),
    },
    {"model_type": "phi3"},
)

PHI3 = Family(
    "phi3",
    "Phi3ForCausalLM",
    LLAMA.tower,
    defaults(vocab=32064, hidden=3072, ff=8192, context=4096, rms_norm_eps=1e-5)
    | {_ORIGINAL: 4096, "partial_rotary_factor": 1.0, "sliding_window": None},
    (
        InHf({ATTENTION + "qkv_proj": join("q k v"), MLP + "gate_up_proj": join("gate up")}),
        GGUF,
        _MLC,
        InRtpLlm("mistral", "mistral", when=has_window),
        InRtpLlm("llama", "llama"),
    ),
    aliases=LLAMA.aliases,
)

FAMILIES = [PHI3]
