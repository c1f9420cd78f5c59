"""ERNIE 4.5 with experts: a softmax with a selection bias, and interleaved rotary pairs."""

from refold.families.cohere import HF_PAIRS
from refold.families.common.defaults import defaults
from refold.families.common.gguf import PAIRS, InGguf
from refold.families.common.gguf_keys import EXPERTS, Keys
from refold.families.common.hf import MLP, InHf
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, computed, whole, written
from refold.model.mapping.table import shaped
from refold.model.part import LAYER, When
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import experts, mlp, shared_experts
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

_SHARED, _SIZE = "moe_num_shared_experts", "moe_intermediate_size"
_START, _END, _STEP = "moe_layer_start_index", "moe_layer_end_index", "moe_layer_interval"
_BIAS, _AS_ROW = "moe_statics.e_score_correction_bias{|}", shaped("selection_bias", "1 | expert")
_HF = InHf({**HF_PAIRS, MLP + _BIAS: _AS_ROW}, older=({f"{MLP}gate.{_BIAS}": _AS_ROW},))
_KEYS: Keys = {
    **EXPERTS,
    "leading_dense_block_count": whole(_START, 0),
    "interleave_moe_layer_step": computed(1),  # llama.cpp loads no dense layer among the others
    "expert_shared_count": written(lambda facts: facts[_SHARED]),
    "expert_shared_feed_forward_length": ConfigKey(
        _SHARED,
        int,
        0,
        encode=lambda facts: facts[_SHARED] * facts[_SIZE],
        decode=lambda size, facts: {_SHARED: size // facts[_SIZE]},
    ),
}
_GGUF = InGguf("ernie4_5-moe", PAIRS, _KEYS, older=({"blk.{layer}.exp_probs_b.bias{|}": _AS_ROW},))


def _has_experts(facts: Config) -> bool:
    layer, start, end, step = (facts[key] for key in (LAYER, _START, _END, _STEP))
    return bool(start <= layer <= end and (layer + 1) % step == 0)


_MIXTURE = (experts(selection_bias=True, norm_topk_prob=True), shared_experts(_SHARED))
ERNIE4_5_MOE = Family(
    "ernie4_5_moe",
    "Ernie4_5_MoeForCausalLM",
    decoder(ATTN_NORM, attention(), MLP_NORM, When(_has_experts, _MIXTURE, mlp())),
    defaults(vocab=103424, hidden=2560, ff=12288, layers=28, heads=20, kv_heads=4, context=131072)
    | defaults({}, rms_norm_eps=1e-5, rope_theta=5e5, tied=True, experts=64, top_k=6)
    | {_SIZE: 1536, _SHARED: 2, _START: 1, _END: -1, _STEP: 1},
    (_HF, _GGUF),
    biases={"q k v o gate up down shared_gate shared_up shared_down": "use_bias"},
    renamed={"moe_num_experts": "num_local_experts", "moe_k": "num_experts_per_tok"},
    derive=lambda facts: {_END: facts["num_hidden_layers"] - 1} if facts[_END] == -1 else {},
)

FAMILIES = [ERNIE4_5_MOE]
