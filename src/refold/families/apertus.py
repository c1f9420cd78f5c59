"""Apertus: norms on q and k, and an MLP with no gate whose activation, xIELU, is learned."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import IN_KEY, InGguf
from refold.families.common.hf import ATTENTION_BIAS, LAYER, InHf
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.table import Table, scalar, under
from refold.model.part import Part, When, roles
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

_NUMBERS = ("alpha_p", "alpha_n", "beta", "eps")
_XIELU = Part(roles(**{f"xielu_{name}": "one" for name in _NUMBERS}), {"one": 1})
_MLP = (mlp(gated=False), When(lambda facts: facts["hidden_act"] == "xielu", _XIELU))
_HF_ROWS: Table = {
    "attention_layernorm": "attn_norm",
    "feedforward_layernorm": "mlp_norm",
    "mlp.act_fn.alpha_p{|}": "xielu_alpha_p",
    "mlp.act_fn.alpha_n{|}": "xielu_alpha_n",
    "mlp.act_fn.beta{|}": scalar("xielu_beta"),
    "mlp.act_fn.eps{|}": scalar("xielu_eps"),
}
_GGUF_ROWS = {f"xielu.{name}{IN_KEY}": f"xielu_{name}" for name in _NUMBERS}
_SCALING = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}


def _saved(config: Config, facts: Config) -> Config:
    """transformers takes a null scaling for the release's."""
    return config | {"rope_scaling": facts["rope_scaling"] or {"rope_type": "default"}}


APERTUS = Family(
    "apertus",
    "ApertusForCausalLM",
    decoder(ATTN_NORM, attention(qk_norm="shared"), MLP_NORM, _MLP),
    defaults(vocab=131072, ff=14336, context=65536, hidden_act="xielu", rms_norm_eps=1e-5)
    | {"rope_scaling": _SCALING | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}
    | {"rope_theta": 12e6},
    (
        InHf(under(LAYER, _HF_ROWS), saved=_saved),
        InGguf("apertus", _GGUF_ROWS, biases="q k v o", head="required", rope_factors=("llama3",)),
    ),
    biases=ATTENTION_BIAS,
)

FAMILIES = [APERTUS]
