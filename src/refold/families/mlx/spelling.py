"""A family's spelling in `mlx`, which follows by rule from its spelling in `hf`.

Experts are stacked, no matrix is transposed, a convolution has its kernel before its one input
channel, and latent attention has a matrix for each head's keys and for each head's values.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from refold.families.common.hf import ATTENTION, hf_table
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping import table
from refold.model.mapping.table import Rows, Table, as_row, norms_plus, only, overlay, stack
from refold.model.model import Prefixes
from refold.model.part import Formula
from refold.model.roles import Pattern
from refold.model.traits import Trait

KERNEL = "kernel"
ANY_SCALING = ("linear", "dynamic", "llama3", "yarn", "longrope")
USUAL: Any = object()  # a fact that mlx-lm's code fixes at transformers' default
EVEN_HEADS = {"head_dim": lambda facts: facts["hidden_size"] // facts["num_attention_heads"]}
_LATENT: Table = {
    ATTENTION + "embed_q": table.stored("k_up", "head | kv_rank | nope"),
    ATTENTION + "unembed_out": table.shaped("v_up", "head | dim | kv_rank"),
}
_EXPERTS = re.compile(r"\.(experts\..*|(in|out)put_linear.*)$")


@dataclass(frozen=True, eq=False)
class InMlx:
    """What mlx-lm's code for a family does differently. A value may be a formula of the facts."""

    # Facts that it does not read, with the values that it assumes. It never reads the activation.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    keys: Mapping[str, Any] = field(default_factory=dict)  # its own; ABSENT leaves one out
    read_as: Mapping[str, str] = field(default_factory=dict)  # its keys that replace a fact
    scalings: tuple[str, ...] = ()  # the types of `rope_scaling` that it obeys
    windows: bool = False  # whether it obeys `sliding_window`
    head: Literal["either", "tied", "stored"] = "either"
    experts: str = "switch_mlp"  # the module that holds them, beside the router
    renamed: Mapping[str, str] = field(default_factory=dict)  # pieces of names
    rows: Table = field(default_factory=dict)  # where the rules do not give them
    splits_latent: bool = True
    shifts_norms: bool = False  # whether a norm's weights hold its +1
    floats: str = ""  # roles of matrices that it cannot quantize
    eight_bits: str = ""  # roles that its converter gives 8 bits
    model_type: str | None = None  # if it is not transformers'
    wrapped: Prefixes = ()  # its place, if it is known only inside a multimodal model
    needs_unused: bool = False  # whether it loads the optional roles, which nothing runs
    limits: Mapping[str, Formula] = field(default_factory=dict)  # each with its test of the facts
    warnings: Mapping[str, Formula] = field(default_factory=dict)  # the same

    def fixed_facts(self, family: Family, facts: Config) -> Config:
        activations = (key for key in family.defaults if re.search(r"hidden_act", key))
        fixed = evaluated({**dict.fromkeys(activations, USUAL), **self.fixed}, facts)
        return {k: family.defaults.get(k) if v is USUAL else v for k, v in fixed.items()}

    def is_module(self, role: str, pattern: Pattern) -> bool:
        """Return whether a role is the weight of a module that mlx-lm can quantize and adapt."""
        is_matrix = bool(pattern.inputs) and KERNEL not in pattern.inputs
        return is_matrix and role not in self.floats.split()

    def table(self, family: Family) -> Rows:
        rows = only(hf_table(family), family.roles.keys() - family.prediction_roles)
        rows = {name: row for name, row in rows.items() if "{prediction" not in name}
        rows = overlay(rows, self._stacked(rows, family))
        if self.splits_latent:
            rows = overlay(rows, only(_LATENT, family.roles))
        rows = {self._renamed(name): _reshaped(row) for name, row in rows.items()}
        rows = overlay(rows, self.rows)
        return norms_plus(rows, family) if self.shifts_norms else rows

    def _stacked(self, rows: Table, family: Family) -> Rows:
        routed = only(rows, family.roles_with(Trait.EXPERT))
        return {
            f"{_EXPERTS.sub('', name)}.{self.experts}.{role.removeprefix('expert_')}_proj": stack(
                role
            )
            for name, row in routed.items()
            for role in as_row(row).roles
        }

    def _renamed(self, name: str) -> str:
        for old, new in self.renamed.items():
            name = name.replace(old, new)
        return name


def usual(facts: str) -> dict[str, Any]:
    return dict.fromkeys(facts.split(), USUAL)


def evaluated(values: Mapping[str, Any], facts: Config) -> Config:
    return {key: value(facts) if callable(value) else value for key, value in values.items()}


def _reshaped(row: table.Row | str) -> table.Row:
    row = replace(as_row(row), transposed=False)
    if row.shape[1:] == (("1",), (KERNEL,)):
        return replace(row, shape=(row.shape[0], (KERNEL,), ("1",)))
    return row
