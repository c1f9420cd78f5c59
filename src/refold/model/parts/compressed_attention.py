"""Attention to a window of tokens, and beyond it to summaries of runs of tokens."""

from collections.abc import Mapping

from refold.model.part import Part, Size, roles
from refold.model.parts.indexer import INDEXER_AXES
from refold.model.traits import Trait

RATES = "compress_rates"
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"

# One head is both the key and the value. The output passes a low rank for each group of heads.
SHARED_KEY_ATTENTION = Part(
    roles(q_down="q_rank | hidden")
    | roles(Trait.NORM, q_down_norm="q_rank")
    | roles(q_up="head* dim | q_rank", kv="dim | hidden")
    | roles(Trait.NORM, kv_norm="dim")
    | roles(sinks="head*", o_down="group* o_rank | share", o_up="hidden | group* o_rank"),
    {
        "hidden": "hidden_size",
        "q_rank": "q_lora_rank",
        "head": "num_attention_heads",
        "dim": "head_dim",
        "group": "o_groups",
        "o_rank": "o_lora_rank",
        "share": lambda f: f["num_attention_heads"] * f["head_dim"] // f["o_groups"],
    },
    ("sliding_window",),
)


def compressor(name: str, kind: str, size: str) -> Part:
    """Return a gated mean of each run of tokens.

    In the sparse kind, each token lies in two runs.
    """
    axes: Mapping[str, Size] = {
        "hidden": "hidden_size",
        "dim": size,
        "run": 2 if kind == SPARSE else 1,
        "place": lambda facts: facts[RATES][kind],
    }
    return Part(
        roles(Trait.SENSITIVE, **{f"{name}_{n}": "run dim | hidden" for n in ("kv", "gate")})
        | roles(Trait.SENSITIVE, **{f"{name}_positions": "place | run dim"})
        | roles(Trait.NORM, **{f"{name}_norm": "dim"}),
        axes,
        ("compress_rope_theta",),
        restated=(RATES,),
    )


# It picks the summaries that each query attends to.
SUMMARY_INDEXER = (
    Part(
        roles(index_q="index_head index_dim | q_rank")
        | roles(Trait.SENSITIVE, index_weights="index_head | hidden"),
        INDEXER_AXES,
        ("index_topk",),
    ),
    compressor("index_summary", SPARSE, "index_head_dim"),
)
