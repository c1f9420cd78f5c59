"""Phi-3 and Phi-4: a Llama with fused projections."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import FUSED_GATE_UP, FUSED_QKV, HEADS_FILL_HIDDEN, InGguf
from refold.families.common.gguf_keys import WINDOW
from refold.families.common.hf import ATTENTION, MLP, InHf
from refold.families.llama import LLAMA
from refold.mapping.config_map import whole, zero_is
from refold.mapping.table import join
from refold.model.family import Family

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

PHI3 = Family(
    "phi3",
    "Phi3ForCausalLM",
    LLAMA.tower,
    defaults(vocab=32064, hidden=3072, ff=8192, context=4096, rms_norm_eps=1e-5)
    | {_ORIGINAL: 4096, "partial_rotary_factor": 1.0, "sliding_window": None},
    (InHf({ATTENTION + "qkv_proj": join("q k v"), MLP + "gate_up_proj": join("gate up")}), GGUF),
    aliases=LLAMA.aliases,
)

FAMILIES = [PHI3]
