"""The names and assumptions that mlx-lm's models share.

It keeps transformers' names, except that experts are stacked, no matrix is transposed, and a
convolution has its kernel before its one input channel.
"""

from dataclasses import replace
from functools import cache
from typing import Any

from refold.model.assumptions import Assumptions, wrong_if
from refold.model.config import Config, rope_type
from refold.model.family import Family
from refold.model.multimodal import OUTSIDE, TEXT
from refold.model.parts.feed_forward import MLP_KINDS, count_leading_dense, mlp_kinds
from refold.model.parts.mamba import UNLIMITED, step_bounds
from refold.model.parts.positions import FULL, SLIDING, full_every
from refold.model.rows import Table, only, plus, shared, stack
from refold.model.spelling import Spelling
from refold.spellings import assumptions
from refold.spellings.gguf.keys import even_head_size

EXPERTS = shared(
    {
        "model.layers.{layer}.mlp.switch_mlp.gate_proj": stack("expert_gate"),
        "model.layers.{layer}.mlp.switch_mlp.up_proj": stack("expert_up"),
        "model.layers.{layer}.mlp.switch_mlp.down_proj": stack("expert_down"),
    }
)
# Where a family's code adds 1 to its norms and mlx-lm's does not.
SHIFTED_NORMS = shared(
    {
        "model.layers.{layer}.input_layernorm": plus("attn_norm", 1.0),
        "model.layers.{layer}.self_attn.q_norm": plus("q_norm", 1.0),
        "model.layers.{layer}.self_attn.k_norm": plus("k_norm", 1.0),
        "model.layers.{layer}.post_attention_layernorm": plus("mlp_norm", 1.0),
        "model.norm": plus("final_norm", 1.0),
    }
)
ANY_SCALING = ("linear", "dynamic", "llama3", "yarn", "longrope")
FLOAT, EIGHT_BITS = "float", "q8"  # it cannot quantize the role; its converter gives it 8 bits

EVEN_HEADS: Assumptions = {"head_dim": even_head_size}
NO_WINDOW: Assumptions = {"sliding_window": None}
BOTH_KINDS_OF_LAYER: Assumptions = {
    "kinds_of_layer": wrong_if(
        lambda facts: not {SLIDING, FULL} <= set(facts["layer_types"]),
        "needs a layer with a sliding window and one without",
    )
}
ALL_SPARSE = assumptions.ALL_SPARSE
A_FULL_LAYER, SMALL_EPS = assumptions.A_FULL_LAYER, assumptions.SMALL_EPS
ONE_MAMBA_GROUP: Assumptions = {
    "mamba_n_groups": wrong_if(
        lambda facts: facts["mamba_n_groups"] > 1,
        "normalises all groups of a Mamba layer together, and this model each on its own",
    )
}


def rope_parameters(facts: Config) -> Config:
    """Return the rotary facts as transformers 5 spells them."""
    scaling, fraction = facts["rope_scaling"] or {}, facts["partial_rotary_factor"]
    stated = {"rope_type": rope_type(scaling), "rope_theta": facts["rope_theta"]}
    return scaling | stated | ({} if fraction == 1 else {"partial_rotary_factor": fraction})


def count_period(facts: Config) -> int:
    """Return how many layers there are up to the first with full attention."""
    return [*facts["layer_types"], FULL].index(FULL) + 1


def periodic_layers(others: str = SLIDING) -> Assumptions:
    """Return the assumption that the first period of layers repeats."""

    def repeat(facts: Config) -> list[str]:
        return full_every(count_period(facts), facts | {"layer_types": None}, others)

    return {"layer_types": repeat}


def time_step_limit(facts: Config) -> list[float]:
    """Return the bounds on a Mamba2 layer's step, with a finite number for none."""
    return [min(bound, UNLIMITED) for bound in step_bounds(facts)]


DENSE_LAYERS_FIRST: Assumptions = {
    MLP_KINDS: lambda f: mlp_kinds(f | {MLP_KINDS: None}, count_leading_dense(f))[MLP_KINDS]
}


def in_mlx(family: Family) -> Spelling | None:
    return next(iter(family.spellings("mlx")), None)


@cache
def mlx_table(family: Family) -> Table:
    return only(family.spelling("mlx").rows, family.roles)


def is_module(family: Family, role: str) -> bool:
    """Return whether a role is the weight of a module that mlx-lm can quantize and adapt."""
    inputs = family.roles[role].inputs
    return (
        bool(inputs) and "kernel" not in inputs and family.spelling("mlx").types.get(role) != FLOAT
    )


def in_vlm(family: Family, engine: str, **changes: Any) -> Spelling:
    """Return mlx-lm's spelling of a language model, as a wrapper of mlx-vlm has it.

    `keys` and `assumes` are added to mlx-lm's, which can then run the same folder on text.
    """
    usual = family.spelling("mlx")
    for name in ("keys", "assumes"):
        changes[name] = {**getattr(usual, name), **changes.get(name, {})}
    changes.setdefault("prefixes", OUTSIDE)
    return replace(usual, engine=engine, **changes)


def flatten_config(config: Config, _: Config) -> Config:
    """Return a wrapper's config with the keys of its language model at the top."""
    return dict(config[TEXT]) | {key: value for key, value in config.items() if key != TEXT}


def rope_sections(facts: Config) -> Config:
    """Return a `rope_scaling` with sections, whose kind mlx-vlm looks for under `type`."""
    return {"type": "default", **facts["rope_scaling"], "rope_type": "default"}


def find_stray_keys(config: Config, family: Family, spelling: Spelling) -> list[str]:
    """Return the keys by which mlx-lm would run another model than transformers."""
    known = {*family.known_facts, *spelling.keys}
    usual = {"rope_traditional": False, **spelling.engine_keys}.items()
    return [key for key, v in usual if key not in known and config.get(key) not in (None, v)]
