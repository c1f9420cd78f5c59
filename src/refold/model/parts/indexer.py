"""The indexer of sparse attention, which picks the tokens that each query attends to."""

from refold.model.part import Part, roles
from refold.model.parts.decoder import CAUSAL
from refold.model.traits import Trait

INDEXER_AXES = {
    "hidden": "hidden_size",
    "q_rank": "q_lora_rank",
    "index_head": "index_n_heads",
    "index_dim": "index_head_dim",
}


def indexer(*, interleaved: bool) -> Part:
    """Return an indexer whose queries come from latent attention's low rank."""
    return Part(
        roles(index_q="index_head index_dim | q_rank")
        | roles(Trait.ONLY_BLOCK_FP8, index_k="index_dim | hidden")
        | roles(Trait.NORM, index_k_norm="index_dim")
        | roles(Trait.SENSITIVE, index_weights="index_head | hidden"),
        INDEXER_AXES,
        ("index_topk",),
        {"indexer_rope_interleave": interleaved},
        neutral={CAUSAL: None},  # it picks only earlier tokens
    )
