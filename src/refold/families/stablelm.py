"""StableLM: LayerNorm and partial rotary. The largest has a parallel block and a norm per head."""

from collections.abc import Collection

from refold.families.common.defaults import defaults
from refold.families.common.gguf import BLOCK, HEADS_FILL_HIDDEN, InGguf
from refold.families.common.hf import ATTENTION, InHf
from refold.model.family import Family
from refold.model.mapping.config_map import Facts
from refold.model.mapping.table import stack
from refold.model.part import EXPERT_AXIS, Part, When, roles
from refold.model.parts.attention import attention
from refold.model.parts.decoder import EVEN_HEADS, PARALLEL, decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, LAYER_NORMS, MLP_NORM
from refold.model.traits import Trait

_PARALLEL = "use_parallel_residual"
_HEAD_NORMS = tuple(
    Part(roles(Trait.NORM | Trait.NUMBERED, **{role: "dim"}), {"dim": "head_dim", EXPERT_AXIS: n})
    for role, n in (("q_head_norm", "num_attention_heads"), ("k_head_norm", "num_key_value_heads"))
)
_HF_ROWS = {f"{ATTENTION}{x}_layernorm.norms.{{expert}}": f"{x}_head_norm" for x in "qk"}
_GGUF_ROWS = {f"{BLOCK}attn_{x}_norm": stack(f"{x}_head_norm") for x in "qk"}
_LAYER = (
    ATTN_NORM,
    attention(),
    EVEN_HEADS,
    _HEAD_NORMS,
    When(_PARALLEL, PARALLEL, MLP_NORM),
    mlp(),
)


def _shown(names: Collection[str]) -> Facts:
    return {_PARALLEL: "blk.0.ffn_norm.weight" not in names}


STABLELM = Family(
    "stablelm",
    "StableLmForCausalLM",
    decoder(_LAYER, norms=LAYER_NORMS),
    defaults(without="rms_norm_eps", vocab=50304, hidden=2560, ff=6912, kv_heads=32, context=4096)
    | {"layer_norm_eps": 1e-5, "partial_rotary_factor": 0.25, _PARALLEL: False},
    (
        InHf(_HF_ROWS),
        InGguf("stablelm", _GGUF_ROWS, head="required", limits=(HEADS_FILL_HIDDEN,), shown=_shown),
    ),
    biases={"attn_norm mlp_norm final_norm": True, "q k v": "use_qkv_bias"},
    optional={"q_head_norm k_head_norm": "qk_layernorm"},
)

FAMILIES = [STABLELM]
