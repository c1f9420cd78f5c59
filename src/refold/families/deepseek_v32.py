"""DeepSeek-V3.2: V3 with an indexer, which picks the tokens that attention sees."""

from dataclasses import replace

from refold.families.common import latent
from refold.families.common.defaults import defaults
from refold.families.common.hf import InHf
from refold.families.common.mixtures import LISTED_DENSE, N_ROUTED
from refold.families.deepseek_v3 import DEEPSEEK_V3
from refold.model.family import Family
from refold.model.part import Parts, Tower
from refold.model.parts import feed_forward
from refold.model.parts.decoder import decoder
from refold.model.parts.indexer import indexer

GGUF = replace(
    latent.LATENT_MIXTURE,
    name="deepseek32",
    rows=latent.GGUF_INDEXER,
    keys={**latent.LATENT_MIXTURE.keys, **LISTED_DENSE, **latent.INDEXER_KEYS},
    limits=(*latent.LATENT_MIXTURE.limits[1:], latent.UNIT_MSCALE),
    predicts=True,
)


def tower(in_layers: Parts, in_prediction: Parts) -> Tower:
    """Return the tower that has these indexers."""
    block, mixture = latent.LATENT_BLOCK, feed_forward.SIGMOID_MIXTURE
    return decoder(
        (block, in_layers, feed_forward.dense_where_listed(mixture)),
        prediction=("num_nextn_predict_layers", (block, in_prediction, mixture)),
    )


_INDEXER = indexer(interleaved=False)
DEEPSEEK_V32 = Family(
    "deepseek_v32",
    "DeepseekV32ForCausalLM",
    tower(_INDEXER, _INDEXER),
    defaults(DEEPSEEK_V3.defaults, without="rope_interleave", context=163840, mlp_layer_types=None)
    | {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64},
    (InHf(latent.HF_INDEXER), GGUF),
    biases={
        **latent.LATENT_BIASES,
        "index_k_norm": True,
        "gate up down shared_gate shared_up shared_down": "mlp_bias",
    },
    renamed=N_ROUTED,
    aliases={"num_experts": "num_local_experts"},
    derive=lambda facts: feed_forward.mlp_kinds(facts, facts["first_k_dense_replace"]),
)

FAMILIES = [DEEPSEEK_V32]
