"""The families that mlx-lm runs. One that is not listed here is neither read nor written as one."""

from functools import cache

from refold.families.mlx import dense, hybrids, mixtures
from refold.families.mlx.spelling import InMlx
from refold.model.family import Family
from refold.model.mapping.table import Table

SPELLINGS = dense.SPELLINGS | mixtures.SPELLINGS | hybrids.SPELLINGS
REASONS = {
    "bitnet": "mlx-lm runs it only from the packed ternary release",
    "falcon_h1": "mlx-lm folds its multipliers into the weights, and leaves out that of the keys",
    "ernie4_5_moe": "mlx-lm leaves out the bias by which its router chooses experts",
    "olmo": "mlx-lm knows only its original form, with other names",
}


def in_mlx(family: Family | None) -> InMlx | None:
    return SPELLINGS.get(family.name) if family else None


def why_not(family: Family) -> str:
    """Return the reason why a family has no spelling."""
    return REASONS.get(family.name, "refold knows of no code for it in mlx-lm")


def family_name(model_type: object) -> object:
    """Return transformers' name for what mlx-lm calls this."""
    named = (name for name, own in SPELLINGS.items() if own.model_type == model_type is not None)
    return next(named, model_type)


@cache
def mlx_table(family: Family) -> Table:
    return SPELLINGS[family.name].table(family)
