"""Chameleon's language model: LayerNorms on each head of q and k. Its images are tokens too."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import BLOCK, HEADS_FILL_HIDDEN, PAIRS, InGguf, Limit
from refold.families.common.hf import ATTENTION, LLAMA_BIASES, InHf
from refold.families.common.multimodal import Alone, Multimodal
from refold.model.family import Family
from refold.model.mapping.config_map import flag
from refold.model.mapping.table import stored
from refold.model.part import Part
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

_NORMS = ("q_norm", "k_norm")
_LAYER_NORMS = Part(code={"qk_norm": "layer_norm"}, restated=("model_parallel_size", "vq_config"))
_GGUF = InGguf(
    "chameleon",
    {**PAIRS, **{f"{BLOCK}attn_{role}": stored(role, "... | freq half") for role in _NORMS}},
    {"swin_norm": flag("swin_norm", False)},  # the norms come after each sublayer
    limits=(
        HEADS_FILL_HIDDEN,
        Limit(lambda f: f["vocab_size"] < 8196, "takes the tokens from 4 to 8195 to be images"),
        Limit(
            lambda facts: facts["swin_norm"],
            "leaves the residual out of the MLP's input under swin_norm, so its logits will differ",
            refuses=False,
        ),
    ),
    pre_tokenizer="chameleon",
)

CHAMELEON = Family(
    "chameleon",
    "ChameleonForConditionalGeneration",
    decoder(ATTN_NORM, attention(qk_norm="each head"), _LAYER_NORMS, MLP_NORM, mlp()),
    defaults(vocab=65536, kv_heads=32, context=4096, rms_norm_eps=1e-5, swin_norm=False),
    (InHf({ATTENTION + r: stored(r, "... | half freq") for r in _NORMS}), _GGUF, Alone(None)),
    biases={**LLAMA_BIASES, "q_norm k_norm": True},
)

FAMILIES = [CHAMELEON]
WRAPPERS = [Multimodal("chameleon", CHAMELEON.architecture, CHAMELEON.name, ())]
