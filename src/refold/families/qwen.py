"""Qwen2 (biases on q, k and v), Qwen3 (norms on q and k) and Qwen3-MoE."""

from refold.families.common import mlc
from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN, InGguf
from refold.families.common.gguf_keys import EXPERTS
from refold.families.common.hf import ATTENTION_BIAS
from refold.families.common.rerankers import QWEN3_RANKING
from refold.families.common.rtp_llm import UNSCALED, InRtpLlm
from refold.families.llama import LLAMA
from refold.model.config import Config
from refold.model.family import Family
from refold.model.part import LAYER, When
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import experts, mlp
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.parts.positions import FULL, SLIDING

NUM_EXPERTS = {"num_local_experts": "num_local_experts", "num_experts": "num_local_experts"}


def windows(facts: Config, first: int | None = None) -> Config:
    window = facts["sliding_window"] if facts["use_sliding_window"] else None
    first = facts["max_window_layers"] or 0 if first is None else first
    kinds = [SLIDING if window and i >= first else FULL for i in range(facts["num_hidden_layers"])]
    return {"sliding_window": window, "layer_types": facts["layer_types"] or kinds}


def has_experts(facts: Config) -> bool:
    step, dense = facts["decoder_sparse_step"] or 1, facts["mlp_only_layers"] or ()
    return facts[LAYER] not in dense and (facts[LAYER] + 1) % step == 0


_DEFAULTS = defaults(vocab=151936, ff=22016, kv_heads=32, context=32768)
_DEFAULTS |= {"use_sliding_window": False, "sliding_window": 4096}
_MLC_FIELDS = "num_key_value_heads rms_norm_eps rope_theta hidden_act tie_word_embeddings"
_MLC_2 = mlc.InMlc("qwen2", mlc.fused("c_attn"), mlc.keys(_MLC_FIELDS), {"dtype": "float32"})
_MLC_3 = mlc.InMlc(
    "qwen3",
    _MLC_2.rows,
    mlc.keys(f"{_MLC_FIELDS} head_dim attention_bias"),
    {"dtype": "float32", "attention_bias": False},
    prefill_chunk=2048,
)

QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    LLAMA.tower,
    defaults(_DEFAULTS, max_window_layers=28, layer_types=None),
    (InGguf("qwen2", limits=(HEADS_FILL_HIDDEN,)), _MLC_2, InRtpLlm("qwen_2", keys=UNSCALED)),
    biases={"q k v": True},
    derive=windows,
)
QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    decoder(ATTN_NORM, attention(qk_norm="shared"), MLP_NORM, mlp()),
    defaults(QWEN2.defaults, head_dim=128),
    (InGguf("qwen3", ranking=QWEN3_RANKING), _MLC_3, InRtpLlm("qwen_3", keys=UNSCALED)),
    biases=ATTENTION_BIAS,
    derive=windows,
)
QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    decoder(ATTN_NORM, attention(qk_norm="shared"), MLP_NORM, When(has_experts, experts(), mlp())),
    defaults(_DEFAULTS, hidden=2048, ff=6144, layers=24, kv_heads=4, expert_ff=768, experts=128)
    | defaults({}, top_k=8, norm_topk_prob=False, decoder_sparse_step=1, mlp_only_layers=[]),
    (InGguf("qwen3moe", {}, EXPERTS, {"norm_topk_prob": True}, tolerated=("norm_topk_prob",)),),
    biases=ATTENTION_BIAS,
    renamed=NUM_EXPERTS,
    derive=lambda facts: windows(facts, first=0),
)

FAMILIES = [QWEN2, QWEN3, QWEN3_MOE]
