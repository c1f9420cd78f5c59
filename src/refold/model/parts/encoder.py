"""The parts of encoders, in which every token attends to those after it too."""

from refold.model.config import Config
from refold.model.part import Part, Parts, roles
from refold.model.parts.decoder import CAUSAL
from refold.model.parts.norms import norm
from refold.model.traits import Trait

_TABLE = Trait.LOOKUP | Trait.FLOAT32
_CONTEXT, _PAD = "max_position_embeddings", "pad_token_id"

BIDIRECTIONAL = Part(code={CAUSAL: False}, derive=lambda _: {CAUSAL: False})
EMBED_NORM = norm("embed_norm")
# These normalise the sum of a sublayer's input and its output.
ATTN_SUM_NORM, MLP_SUM_NORM = norm("attn_sum_norm"), norm("mlp_sum_norm")
TOKEN_TYPES = Part(
    roles(_TABLE, token_types="token_type | hidden"),
    {"token_type": "type_vocab_size", "hidden": "hidden_size"},
)


def _count_skipped(facts: Config) -> int:
    return int(facts[_PAD] + 1)


def usable_positions(facts: Config) -> int:
    return int(facts[_CONTEXT] - _count_skipped(facts))


# The first token's position follows the id of the padding token, so no text reads the rows before.
POSITIONS_AFTER_PADDING: Parts = Part(
    roles(_TABLE | Trait.AUXILIARY, skipped_positions="skipped | hidden")
    | roles(_TABLE, positions="position | hidden"),
    {"skipped": _count_skipped, "position": usable_positions, "hidden": "hidden_size"},
    restate=lambda facts: {_CONTEXT: usable_positions(facts)},
    restated=(_CONTEXT, _PAD),
)
