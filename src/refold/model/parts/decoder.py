"""The two ends of a language model, its MTP layers, and the tower that joins them."""

from refold.model.config import TIED
from refold.model.part import Part, Parts, Tower, roles
from refold.model.parts.norms import FINAL_NORM, RMS_NORMS, norm
from refold.model.traits import Trait

NORMALIZED_HEAD = "normalize_head"  # each row of the head is divided by its length at run time
NORMALIZED_COLUMNS = "norm_head"  # the same, of each column
CAUSAL = "is_causal"  # if it is false, every token attends to those after it too
_TOKENS = {"hidden": "hidden_size", "vocab": "vocab_size"}

EMBEDDING = Part(roles(Trait.LOOKUP, embed="vocab* | hidden"), _TOKENS)
SCALED_EMBEDDING = (EMBEDDING, Part(code={"embedding_scale": "sqrt(hidden_size)"}))
POSITIONS = Part(
    roles(Trait.LOOKUP | Trait.FLOAT32, positions="position | hidden"),
    {"position": "max_position_embeddings", "hidden": "hidden_size"},
)
HEAD = Part(
    roles(Trait.HEAD, head="vocab* | hidden"),
    _TOKENS,
    restate=lambda facts: {NORMALIZED_HEAD: True} if facts.get(NORMALIZED_HEAD) else {},
    restated=(NORMALIZED_HEAD, TIED),  # a tie shows in the tensors
)
DIRECTION = Part(
    restate=lambda facts: {CAUSAL: False} if facts.get(CAUSAL) is False else {}, restated=(CAUSAL,)
)
ALWAYS_CAUSAL = Part(neutral={CAUSAL: None})  # its code never reads that key
PARALLEL = Part(code={"parallel_block": True})  # attention and the MLP both take the layer's input
# Older code shares the hidden size out among the heads, and reads no other word of a config on it.
EVEN_HEADS = Part(neutral={"num_key_value_heads": None, "head_dim": None})

# An MTP layer joins the last hidden state to the next token's embedding.
MTP_INPUT = (
    Part(roles(Trait.LOOKUP | Trait.OPTIONAL, next_embed="vocab* | hidden"), _TOKENS),
    norm("next_embed_norm"),
    norm("next_hidden_norm"),
    Part(
        roles(Trait.SENSITIVE, next_join="hidden* | source channel"),
        {"hidden": "hidden_size", "source": 2, "channel": "hidden_size"},
    ),
)
MTP_OUTPUT = (
    norm("next_final_norm"),
    Part(roles(Trait.HEAD | Trait.OPTIONAL, next_head="vocab* | hidden"), _TOKENS),
)


def decoder(
    *layer: Parts,
    norms: Parts = RMS_NORMS,
    embedding: Parts = EMBEDDING,
    head: Parts = (FINAL_NORM, HEAD),
    mtp: tuple[str, Parts] | None = None,
) -> Tower:
    """Return a language model. `mtp` is the fact that counts such layers, and their block."""
    depth, block = mtp or (None, ())
    mtp_parts = (MTP_INPUT, block, MTP_OUTPUT) if depth else ()
    first = (embedding, norms, DIRECTION)
    return Tower(first, layer, head, mtp=mtp_parts, mtp_depth=depth)
