"""The language models of Qwen-VL: Qwen's own, with rotary sections for time, height and width."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN, InGguf, Limit
from refold.families.common.gguf_keys import EXPERTS, rope_sections
from refold.families.common.hf import FUSED_EXPERTS, InHf
from refold.families.common.multimodal import Alone, with_sections
from refold.families.qwen import QWEN2, QWEN3, QWEN3_MOE, windows
from refold.mapping.config_map import whole
from refold.mapping.table import transposed

TAPS = "num_deepstack_layers"  # so many of the first layers add features of the vision tower
_KEYS_2 = {"rope.dimension_sections": rope_sections(interleaved=False)}
_KEYS_3 = {"rope.dimension_sections": rope_sections(interleaved=True)}
_KEYS_3 |= {"n_deepstack_layers": whole(TAPS, 0)}
_GGUF_2 = InGguf("qwen2vl", {}, _KEYS_2, limits=(HEADS_FILL_HIDDEN,))
_DEFAULTS_3 = defaults(vocab=151936, context=128000, rope_theta=5e5) | {TAPS: 0}
_TAP_AT_THE_END = Limit(
    lambda facts: facts[TAPS] >= facts["num_hidden_layers"],
    "fails where the last layer takes features of the vision tower, as it does here",
)
_NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}
_SQUARE_EXPERTS = {
    "transformers 5 takes square experts to be [outputs, inputs], and these are stored the other "
    "way round, as released. It would load them wrongly without failing.": lambda facts: (
        facts["hidden_size"] / facts["moe_intermediate_size"] in (1, 2)
    )
}

QWEN2_VL = replace(
    QWEN2,
    name="qwen2_vl_text",
    architecture="Qwen2VLTextModel",
    defaults=defaults(QWEN2.defaults, vocab=152064, hidden=8192, ff=29568, layers=80, heads=64)
    | defaults({}, kv_heads=8, rms_norm_eps=1e-5, rope_theta=1e6, max_window_layers=80),
    spellings=(_GGUF_2, Alone(QWEN2)),
    derive=lambda facts: windows(facts) | with_sections(facts, 16, 24, 24),
)
QWEN2_5_VL = replace(
    QWEN2_VL,
    name="qwen2_5_vl_text",
    architecture="Qwen2_5_VLTextModel",
    spellings=(_GGUF_2.for_kin(), Alone(QWEN2)),
)
QWEN3_VL = replace(
    QWEN3,
    name="qwen3_vl_text",
    architecture="Qwen3VLTextModel",
    defaults=defaults(_DEFAULTS_3, ff=22016, kv_heads=32, head_dim=128),
    spellings=(InGguf("qwen3vl", {}, _KEYS_3, limits=(_TAP_AT_THE_END,)), Alone(QWEN3, _NO_WINDOW)),
    derive=lambda facts: with_sections(facts, 24, 20, 20),
)
QWEN3_VL_MOE = replace(
    QWEN3_MOE,
    name="qwen3_vl_moe_text",
    architecture="Qwen3VLMoeTextModel",
    defaults=defaults(_DEFAULTS_3, hidden=2048, ff=5632, layers=24, heads=16, kv_heads=16)
    | defaults({}, tied=True, expert_ff=1408, experts=60, top_k=4)
    | {"decoder_sparse_step": 1, "mlp_only_layers": []},
    spellings=(
        InHf(
            experts={"fused": {name: transposed(row) for name, row in FUSED_EXPERTS.items()}},
            older=(FUSED_EXPERTS,),
            warnings=_SQUARE_EXPERTS,
        ),
        InGguf("qwen3vlmoe", {}, {**EXPERTS, **_KEYS_3}, limits=(_TAP_AT_THE_END,)),
        Alone(QWEN3_MOE, _NO_WINDOW | {"norm_topk_prob": True}),
    ),
    derive=QWEN3_VL.derive,
)

FAMILIES = [QWEN2_VL, QWEN2_5_VL, QWEN3_VL, QWEN3_VL_MOE]
