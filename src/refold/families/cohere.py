"""Command-R: one LayerNorm for attention and MLP together, and interleaved rotary pairs."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import BLOCK, HEADS_FILL_HIDDEN, PAIRS, InGguf, Limit
from refold.families.common.hf import ATTENTION, ATTENTION_BIAS, InHf
from refold.families.common.rtp_llm import SCALED, InRtpLlm
from refold.model.config import ABSENT, rope_type
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, real, written, zero_is
from refold.model.mapping.table import interleaved, join, stored, under
from refold.model.parts.attention import attention
from refold.model.parts.decoder import PARALLEL, decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, LAYER_NORMS

_QK_NORMS = {role: stored(role, "... | freq half") for role in ("q_norm", "k_norm")}
HF_PAIRS = under(ATTENTION, {"q_proj": interleaved("q"), "k_proj": interleaved("k")})
KEYS = {
    "context_length": ConfigKey(  # the real one stands under another key
        "max_position_embeddings",
        int,
        encode=lambda f: f.get("model_max_length") or f["max_position_embeddings"] or 2048,
    ),
    "logit_scale": zero_is(1.0, real("logit_scale")),
    "rope.scaling.type": written(
        lambda facts: "none" if rope_type(facts["rope_scaling"]) == "default" else ABSENT
    ),
}
_NORMS_BY_DEPTH = Limit(
    lambda facts: (facts["num_hidden_layers"] >= 64) != bool(facts.get("use_qk_norm")),
    "has norms on q and k if, and only if, there are 64 layers or more, so llama.cpp will not load "
    "this file",
    refuses=False,
)
_RTP_WARNING = (
    "RTP-LLM's Cohere class turns rotary positions off and ignores logit_scale, so it needs "
    "correcting before it computes this model."
)
_RTP_LLM = InRtpLlm(
    "cohere",
    rows={"layers.{layer}.self_attention_weights.qk_layernorm.{gamma|beta}": join("q_norm k_norm")},
    keys={**SCALED, "use_qk_norm": "use_qk_norm", "logit_scale": "logit_scale"},
    warnings={_RTP_WARNING: lambda _: True},
)
_SIZES = defaults(vocab=256000, hidden=8192, ff=22528, layers=40, heads=64, context=8192, tied=True)

COHERE = Family(
    "cohere",
    "CohereForCausalLM",
    decoder(ATTN_NORM, attention(qk_norm="each head"), mlp(), PARALLEL, norms=LAYER_NORMS),
    defaults(
        _SIZES, without="rms_norm_eps", layer_norm_eps=1e-5, rope_theta=500000.0, logit_scale=0.0625
    ),
    (
        InHf(HF_PAIRS | under(ATTENTION, _QK_NORMS)),
        InGguf(
            "command-r",
            {**PAIRS, **under(f"{BLOCK}attn_", _QK_NORMS)},
            KEYS,
            head="tied",
            limits=(HEADS_FILL_HIDDEN, _NORMS_BY_DEPTH),
            pre_tokenizer="command-r",
        ),
        _RTP_LLM,
    ),
    biases=ATTENTION_BIAS,
    optional={"q_norm k_norm": "use_qk_norm"},
)

FAMILIES = [COHERE]
