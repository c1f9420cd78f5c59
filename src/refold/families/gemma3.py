"""Gemma 3 and EmbeddingGemma: Gemma 2 with norms on q and k, and a base for the sliding layers."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.gguf_keys import windows
from refold.families.common.gguf_limits import NEEDS_WINDOW
from refold.families.common.hf import ATTENTION_BIAS, OUTPUT_NORMS, InHf
from refold.families.gemma import tower
from refold.families.gemma2 import CAPS, FINAL_CAP, GEMMA2, SCALAR, derived, query_scale
from refold.model.config import with_local_scaling
from refold.model.family import Family
from refold.model.mapping.config_map import computed, real, zero_is
from refold.model.parts.attention import attention
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, ATTN_OUT_NORM, MLP_NORM, MLP_OUT_NORM

_KEYS = {  # the older names are Ollama's
    "rope.freq_base": real("rope_theta", 10000.0, older=("rope.global.freq_base",)),
    **windows(6),
    "rope.freq_base_swa": real("rope_local_base_freq", 10000.0, older=("rope.local.freq_base",)),
    FINAL_CAP: zero_is(None, real(FINAL_CAP)),
}
_BOTH_WAYS = "use_bidirectional_attention"
_GGUF = InGguf(
    "gemma3", {}, _KEYS, query_scale(62), tolerated=(SCALAR,), when=lambda f: not f[_BOTH_WAYS]
)
_EMBEDDER = InGguf(
    "gemma-embedding",
    keys={**_KEYS, "attention.causal": computed(False, bool)},
    implied={_BOTH_WAYS: True, SCALAR: lambda facts: facts["head_dim"]},
    head="none",
    dense_modules=True,
    limits=(NEEDS_WINDOW,),
    tolerated=(SCALAR,),
)
GEMMA3 = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    tower(ATTN_NORM, attention(qk_norm="shared"), ATTN_OUT_NORM, MLP_NORM, mlp(), MLP_OUT_NORM),
    defaults(GEMMA2.defaults, vocab=262208, context=131072, rope_theta=1e6)
    | {"rope_local_base_freq": 10000.0, "sliding_window_pattern": 6, **dict.fromkeys(CAPS)}
    | {_BOTH_WAYS: False, "rope_local_scaling": None},
    (InHf(OUTPUT_NORMS, saved=with_local_scaling), _GGUF, _EMBEDDER),
    biases=ATTENTION_BIAS,
    derive=derived,
)

FAMILIES = [GEMMA3]
