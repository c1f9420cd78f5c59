"""Hunyuan with experts, and a shared one of their size. Its config counts them for each layer."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.gguf_keys import EXPERT_COUNTS
from refold.families.common.hf import ATTENTION_BIAS, MLP, InHf
from refold.families.common.mixtures import NUM_EXPERTS, SHARED_SIZE, projections
from refold.families.hunyuan_dense import ATTENTION, HF_ROWS, HUNYUAN_DENSE, stretched_base
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.config_map import computed
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import experts, shared_expert
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

_SIZE, _COUNTS = "intermediate_size", ("num_local_experts", "num_experts_per_tok")
_ROWS = {**HF_ROWS, f"{MLP}gate.wg": "router", **projections(f"{MLP}shared_mlp.", "shared_")}
_SIZES = dict.fromkeys(("expert_feed_forward_length", SHARED_SIZE), computed(lambda f: f[_SIZE]))
_KEYS = {**EXPERT_COUNTS, **_SIZES, "expert_shared_count": computed(1)}


def _derived(facts: Config) -> Config:
    """A list of equal counts is one count. Any other list is refused as no number."""
    counts = {key: facts[key] or 1 for key in _COUNTS}
    same = {key: n[0] for key, n in counts.items() if isinstance(n, list) and len(set(n)) == 1}
    return counts | same | stretched_base(facts) | {"moe_intermediate_size": facts[_SIZE]}


HUNYUAN_MOE = Family(
    "hunyuan_v1_moe",
    "HunYuanMoEV1ForCausalLM",
    decoder(ATTN_NORM, ATTENTION, MLP_NORM, experts(norm_topk_prob=True), shared_expert(_SIZE)),
    defaults(HUNYUAN_DENSE.defaults, experts=None, top_k=None),
    (InHf(_ROWS), InGguf("hunyuan-moe", {}, _KEYS)),
    biases=ATTENTION_BIAS,
    renamed={**NUM_EXPERTS, "moe_topk": "num_experts_per_tok"},
    derive=_derived,
)

FAMILIES = [HUNYUAN_MOE]
