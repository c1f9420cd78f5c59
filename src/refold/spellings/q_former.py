"""A layer of BLIP-2's Q-Former, in which a few queries attend to each other and then to a tower."""

from typing import NamedTuple

from refold.model.part import Part, Size
from refold.model.parts.vision import linear, norm_over

MLP_SIZE = "query_mlp_size"


class Module(NamedTuple):
    hf: str  # the end of its name there
    gguf: str
    inputs: Size | None  # None for a norm
    outputs: Size

    def part(self, role: str) -> Part:
        if self.inputs is None:
            return norm_over(role, self.outputs)
        return linear(role, self.inputs, self.outputs)


def layer(width: Size, attended: Size) -> dict[str, Module]:
    """Return its modules by role, given the sizes of a query and of what that attends to."""
    return {
        "self_q": Module("attention.attention.query", "self_attn_q", width, width),
        "self_k": Module("attention.attention.key", "self_attn_k", width, width),
        "self_v": Module("attention.attention.value", "self_attn_v", width, width),
        "self_o": Module("attention.output.dense", "self_attn_out", width, width),
        "self_norm": Module("attention.output.LayerNorm", "self_attn_norm", None, width),
        "cross_q": Module("crossattention.attention.query", "cross_attn_q", width, width),
        "cross_k": Module("crossattention.attention.key", "cross_attn_k", attended, width),
        "cross_v": Module("crossattention.attention.value", "cross_attn_v", attended, width),
        "cross_o": Module("crossattention.output.dense", "cross_attn_out", width, width),
        "cross_norm": Module("crossattention.output.LayerNorm", "cross_attn_norm", None, width),
        "query_up": Module("intermediate_query.dense", "ffn_up", width, MLP_SIZE),
        "query_down": Module("output_query.dense", "ffn_down", MLP_SIZE, width),
        "query_norm": Module("output_query.LayerNorm", "ffn_norm", None, width),
    }
