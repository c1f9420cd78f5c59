"""Mamba and Mamba2: selective state spaces behind a short convolution."""

import math
from collections.abc import Mapping
from typing import Any

from refold.basics.errors import RefoldError
from refold.model.config import Config
from refold.model.part import Part, Size, count, roles
from refold.model.traits import Trait

INNER, RANK = "mamba_d_ssm", "mamba_dt_rank"
HEADS, HEAD_SIZE, GROUPS = "mamba_n_heads", "mamba_d_head", "mamba_n_groups"
STATE, KERNEL, CONV_BIAS = "mamba_d_state", "mamba_d_conv", "mamba_conv_bias"
UNLIMITED = 1e30  # writers of strict JSON put this, or 1e308, in place of an infinity
_EXPAND, _STEP_LIMIT = "mamba_expand", "time_step_limit"
_AXES: Mapping[str, Size] = {"hidden": "hidden_size", "state": STATE, "kernel": KERNEL}


def _unless_auto(facts: Config, key: str) -> Any:
    return None if facts.get(key) == "auto" else facts.get(key)


def _inner(facts: Config) -> int:
    return facts.get(INNER) or int(facts[_EXPAND] * facts["hidden_size"])


def _widths(facts: Config) -> Config:
    return {
        INNER: _inner(facts),
        RANK: _unless_auto(facts, RANK) or math.ceil(facts["hidden_size"] / 16),
    }


MAMBA = Part(
    roles(ssm_x="inner* | hidden", ssm_gate="inner* | hidden")
    | roles(Trait.FLOAT32, conv_x="inner* | kernel")
    | roles(Trait.SENSITIVE, ssm_dt="rank | inner*", ssm_b="state | inner*", ssm_c="state | inner*")
    | roles(Trait.SENSITIVE, ssm_dt_up="inner* | rank")
    | roles(Trait.FLOAT32, a_log="inner* | state", ssm_skip="inner*")
    | roles(ssm_o="hidden | inner*"),
    {**_AXES, "inner": INNER, "rank": RANK},
    derive=_widths,
    restated=(_EXPAND,),
)
# Norms on the three things that depend on the input: the step, B and C.
SELECTION_NORMS = Part(
    roles(Trait.NORM, ssm_dt_norm="rank", ssm_b_norm="state", ssm_c_norm="state"),
    {"rank": RANK, "state": STATE},
)


def _heads_of_a_group(facts: Config) -> int:
    heads, groups = count(facts, HEADS), count(facts, GROUPS)
    if heads % groups:
        raise RefoldError(
            f"The config cannot be right: {groups} Mamba groups cannot share {heads} heads. "
            "Correct it, or use --set."
        )
    return heads // groups


def _head_size(facts: Config) -> Config:
    return {HEAD_SIZE: _unless_auto(facts, HEAD_SIZE) or _inner(facts) // count(facts, HEADS)}


def step_bounds(facts: Config) -> list[float]:
    """Return the bounds on a step. transformers 5 saves an infinity as an object."""
    stated = facts.get(_STEP_LIMIT) or (0, math.inf)
    low, high = (float(x["__float__"] if isinstance(x, dict) else x) for x in stated)
    return [low, high if high < UNLIMITED else math.inf]


def _step_limit(facts: Config) -> Config:
    bounds = step_bounds(facts)
    return {} if bounds == [0, math.inf] else {_STEP_LIMIT: bounds}


# The heads of a group share B and C, and are normalised together.
_HEADS, _STATES = "ssm_group* ssm_head", "ssm_group* state"
_CHANNELS = f"{_HEADS} ssm_dim"
MAMBA2 = Part(
    roles(ssm_gate=f"{_CHANNELS} | hidden", ssm_x=f"{_CHANNELS} | hidden")
    | roles(ssm_b=f"{_STATES} | hidden", ssm_c=f"{_STATES} | hidden", ssm_dt=f"{_HEADS} | hidden")
    | roles(Trait.FLOAT32, conv_x=f"{_CHANNELS} | kernel")
    | roles(Trait.FLOAT32, conv_b=f"{_STATES} | kernel", conv_c=f"{_STATES} | kernel")
    | roles(dt_bias=_HEADS, a_log=_HEADS, ssm_skip=_HEADS)
    | roles(Trait.NORM, ssm_norm=_CHANNELS)
    | roles(ssm_o=f"hidden | {_CHANNELS}"),
    {**_AXES, "ssm_group": GROUPS, "ssm_head": _heads_of_a_group, "ssm_dim": HEAD_SIZE},
    (HEADS,),
    derive=_head_size,
    restate=_step_limit,
    restated=(_EXPAND, INNER, _STEP_LIMIT),
)
