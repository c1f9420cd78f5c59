"""Qwen3.5: gated delta nets, whose value heads llama.cpp holds in another order."""

from refold.families.common import delta_net
from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.gguf_keys import rope_sections
from refold.families.common.hf import InHf
from refold.families.common.multimodal import with_sections
from refold.model.config import Config
from refold.model.family import Family
from refold.model.parts.feed_forward import mlp


def derived(facts: Config) -> Config:
    return delta_net.layer_types(facts) | with_sections(facts, 11, 11, 10)


HF = InHf(delta_net.HF_ROWS, prediction_prefix=delta_net.PREDICTION_PREFIX)
GGUF = InGguf(
    "qwen35",
    delta_net.gguf_rows(delta_net.tiled),
    {**delta_net.GGUF_KEYS, "rope.dimension_sections": rope_sections(interleaved=True)},
    older=(delta_net.TILED_AND_JOINED,),
    limits=(delta_net.EQUAL_HEAD_SIZES,),
)

QWEN3_5 = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    delta_net.tower(mlp()),
    defaults(vocab=248320, ff=12288, heads=16, kv_heads=4, context=32768, **delta_net.DEFAULTS),
    (HF, GGUF),
    biases=delta_net.BIASES,
    derive=derived,
)

FAMILIES = [QWEN3_5]
