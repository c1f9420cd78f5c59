"""Hunyuan: norms on q and k after they rotate, and a rope base that `alpha` stretches."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.hf import ATTENTION as ATTENTION_NAME
from refold.families.common.hf import ATTENTION_BIAS, InHf
from refold.model.config import Config, rope_type
from refold.model.family import Family
from refold.model.mapping.table import under
from refold.model.part import Part
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

ATTENTION = (attention(qk_norm="shared"), Part(code={"qk_norm": "after rotary"}))
HF_ROWS = under(ATTENTION_NAME, {"query_layernorm": "q_norm", "key_layernorm": "k_norm"})


def stretched_base(facts: Config) -> Config:
    """Fold `alpha` into the base. With it, `dynamic` scaling is the same at every length."""
    scaling = facts["rope_scaling"]
    if rope_type(scaling) != "dynamic" or not scaling.get("alpha"):
        return {}
    size = facts.get("head_dim") or facts["hidden_size"] // facts["num_attention_heads"]
    base = facts["rope_theta"] * scaling["alpha"] ** (size / (size - 2))
    return {"rope_theta": base, "rope_scaling": None}


HUNYUAN_DENSE = Family(
    "hunyuan_v1_dense",
    "HunYuanDenseV1ForCausalLM",
    decoder(ATTN_NORM, ATTENTION, MLP_NORM, mlp()),
    defaults(vocab=290943, head_dim=None, rms_norm_eps=1e-5),
    (InHf(HF_ROWS), InGguf("hunyuan-dense")),
    biases=ATTENTION_BIAS,
    derive=stretched_base,
)

FAMILIES = [HUNYUAN_DENSE]
