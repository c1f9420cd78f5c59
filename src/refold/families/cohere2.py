"""Command R7B and Command A: Command-R with windows, and with positions only inside them."""

from refold.families.cohere import COHERE, HF_PAIRS, KEYS
from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN, PAIRS, InGguf
from refold.families.common.gguf_keys import windows
from refold.families.common.gguf_limits import NEEDS_WINDOW
from refold.families.common.hf import ATTENTION_BIAS, InHf
from refold.model.family import Family
from refold.model.part import of_kind
from refold.model.parts.attention import attention
from refold.model.parts.decoder import PARALLEL, decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, LAYER_NORMS
from refold.model.parts.positions import SLIDING, full_every, rotary_where

_PERIOD = "sliding_window_pattern"
_ATTENTION = attention(positions=rotary_where(of_kind(SLIDING), _PERIOD))
_GGUF = InGguf(
    "cohere2",
    PAIRS,
    {**KEYS, **windows(4)},
    head="tied",
    limits=(HEADS_FILL_HIDDEN, NEEDS_WINDOW),
    pre_tokenizer="command-r",
)

COHERE2 = Family(
    "cohere2",
    "Cohere2ForCausalLM",
    decoder(ATTN_NORM, _ATTENTION, mlp(), PARALLEL, norms=LAYER_NORMS),
    defaults(COHERE.defaults, rope_theta=10000.0, sliding_window=4096, layer_types=None),
    (InHf(HF_PAIRS), _GGUF),
    biases=ATTENTION_BIAS,
    derive=lambda facts: {"layer_types": full_every(facts.get(_PERIOD) or 4, facts)},
)

FAMILIES = [COHERE2]
