"""Qwen2: a Llama with biases on q, k and v."""

from refold.families.common import mlc
from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN, InGguf
from refold.families.common.rtp_llm import UNSCALED, InRtpLlm
from refold.families.llama import TOWER
from refold.model.family import Family
from refold.model.parts.positions import windows_from

DEFAULTS = defaults(vocab=151936, ff=22016, kv_heads=32, context=32768)
DEFAULTS |= {"use_sliding_window": False, "sliding_window": 4096}
MLC_FIELDS = "num_key_value_heads rms_norm_eps rope_theta hidden_act tie_word_embeddings"
_MLC = mlc.InMlc("qwen2", mlc.fused("c_attn"), mlc.keys(MLC_FIELDS), {"dtype": "float32"})

QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    TOWER,
    defaults(DEFAULTS, max_window_layers=28, layer_types=None),
    (InGguf("qwen2", limits=(HEADS_FILL_HIDDEN,)), _MLC, InRtpLlm("qwen_2", keys=UNSCALED)),
    biases={"q k v": True},
    derive=windows_from,
)

FAMILIES = [QWEN2]
