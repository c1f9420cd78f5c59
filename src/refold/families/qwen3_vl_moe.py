"""Qwen3-VL's language model with experts, which are released as [inputs, outputs]."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.gguf_keys import EXPERTS
from refold.families.common.hf import FUSED_EXPERTS, InHf
from refold.families.common.multimodal import Alone
from refold.families.qwen3_moe import QWEN3_MOE
from refold.families.qwen3_vl import DEFAULTS, KEYS, NO_WINDOW, QWEN3_VL, TAP_AT_THE_END
from refold.model.mapping.table import transposed

_SQUARE_EXPERTS = {
    "transformers 5 takes square experts to be [outputs, inputs], and these are stored the other "
    "way round, as released. It would load them wrongly without failing.": lambda facts: (
        facts["hidden_size"] / facts["moe_intermediate_size"] in (1, 2)
    )
}

QWEN3_VL_MOE = replace(
    QWEN3_MOE,
    name="qwen3_vl_moe_text",
    architecture="Qwen3VLMoeTextModel",
    defaults=defaults(DEFAULTS, hidden=2048, ff=5632, layers=24, heads=16, kv_heads=16)
    | defaults({}, tied=True, expert_ff=1408, experts=60, top_k=4)
    | {"decoder_sparse_step": 1, "mlp_only_layers": []},
    spellings=(
        InHf(
            experts={"fused": {name: transposed(row) for name, row in FUSED_EXPERTS.items()}},
            older=(FUSED_EXPERTS,),
            warnings=_SQUARE_EXPERTS,
        ),
        InGguf("qwen3vlmoe", {}, {**EXPERTS, **KEYS}, limits=(TAP_AT_THE_END,)),
        Alone(QWEN3_MOE, NO_WINDOW | {"norm_topk_prob": True}),
    ),
    derive=QWEN3_VL.derive,
)

FAMILIES = [QWEN3_VL_MOE]
