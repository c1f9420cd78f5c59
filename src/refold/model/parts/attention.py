"""Attention, plain and latent.

`group` counts key/value heads, and `head` the query heads of one group. `dim` is the size of a
head, and `half` and `freq` are its rotary factors: a pair lies half a head apart.
"""

from collections.abc import Mapping
from typing import Literal

from refold.basics.errors import RefoldError
from refold.model.config import Config
from refold.model.part import Part, Parts, Size, When, count, roles
from refold.model.parts.positions import ROTARY, WINDOW
from refold.model.traits import Trait

_MOST_HEADS = 2**16
_AXES: Mapping[str, Size] = {
    "hidden": "hidden_size",
    "group": "num_key_value_heads",
    "head": lambda facts: facts["num_attention_heads"] // facts["num_key_value_heads"],
    "dim": "head_dim",
    "half": 2,
    "freq": lambda facts: facts["head_dim"] // 2,
}
_QUERIES, _KEYS = "group* head* half freq", "group* half freq"


def _heads(facts: Config) -> Config:
    heads = count(facts, "num_attention_heads", _MOST_HEADS)
    derived = {
        "num_key_value_heads": facts.get("num_key_value_heads") or heads,
        "head_dim": facts.get("head_dim") or count(facts, "hidden_size") // heads,
    }
    groups, size = (count(derived, key, _MOST_HEADS) for key in derived)
    if heads % groups or size % 2:
        raise RefoldError(
            f"The config cannot be right: {heads} heads of size {size} with {groups} key/value "
            "heads. Correct it, or use --set."
        )
    return derived


def attention(
    *,
    qk_norm: Literal["shared", "each head", "all heads"] | None = None,
    gate: bool = False,
    sinks: bool = False,
    positions: Parts = ROTARY,
    value_size: Size = "head_dim",
) -> Parts:
    """Grouped-query attention.

    Norms on q and k have one weight that heads share, or one for each head, or normalise all heads
    together. `gate` multiplies each head's output by a sigmoid of its own.
    """
    held = roles(Trait.ROTARY, q=f"{_QUERIES} | hidden")
    held |= roles(q_gate="group* head* dim | hidden") if gate else {}
    held |= roles(Trait.ROTARY, k=f"{_KEYS} | hidden") | roles(v="group* dim | hidden")
    if qk_norm:
        queries, keys = ("half freq",) * 2 if qk_norm == "shared" else (_QUERIES, _KEYS)
        held |= roles(Trait.NORM | Trait.ROTARY, q_norm=queries, k_norm=keys)
    held |= roles(sinks="group* head*") if sinks else {}
    held |= roles(o="hidden | group* head* dim")
    code = {"qk_norm": qk_norm} if qk_norm == "all heads" else {}
    axes = {**_AXES, "dim": value_size}
    return Part(held, axes, ("num_attention_heads",), code, derive=_heads), WINDOW, positions


def head_gate(function: str, size: Size = 1, *restated: str) -> Part:
    """Multiplies each head's output by a function of `size` numbers that come from the input."""
    held = roles(Trait.SENSITIVE, head_gate="group* head* gate_dim | hidden")
    return Part(held, {**_AXES, "gate_dim": size}, code={"head_gate": function}, restated=restated)


_LATENT_AXES: Mapping[str, Size] = {
    "hidden": "hidden_size",
    "head": "num_attention_heads",
    "kv_rank": "kv_lora_rank",
    "nope": "qk_nope_head_dim",
    "rope": "qk_rope_head_dim",
    "qk_dim": lambda facts: facts["qk_nope_head_dim"] + facts["qk_rope_head_dim"],
    "dim": "v_head_dim",
}
_LOW_RANK_QUERY = Part(
    roles(q_down="q_rank | hidden")
    | roles(Trait.NORM, q_down_norm="q_rank")
    | roles(q_up="head* qk_dim | q_rank"),
    {**_LATENT_AXES, "q_rank": "q_lora_rank"},
)
_LATENT = Part(
    roles(kv_down="kv_rank | hidden", k_rope="rope | hidden")
    | roles(Trait.NORM, kv_down_norm="kv_rank")
    | roles(k_up="head* nope | kv_rank", v_up="head* dim | kv_rank", o="hidden | head* dim"),
    _LATENT_AXES,
    # Configs disagree on what `head_dim` means here. transformers takes it to be what rotates.
    derive=lambda facts: {"head_dim": count(facts, "qk_rope_head_dim")},
    restated=("head_dim", "num_key_value_heads"),
)


# What some families add to latent attention: a sigmoid gate on each output or head, and sinks.
LATENT_GATE = Part(roles(q_gate="head* dim | hidden"), _LATENT_AXES)
LATENT_HEAD_GATE = Part(roles(head_gate="head* | hidden"), _LATENT_AXES)
LATENT_SINKS = Part(roles(sinks="head*"), _LATENT_AXES)


def latent_attention(positions: Parts = ROTARY) -> Parts:
    """Attention whose keys and values, and perhaps queries, pass through a low rank."""
    whole_query = Part(roles(q="head* qk_dim | hidden"), _LATENT_AXES)
    return When("q_lora_rank", _LOW_RANK_QUERY, whole_query), _LATENT, WINDOW, positions
