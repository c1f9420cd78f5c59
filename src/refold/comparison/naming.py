"""The names under which a report lists roles: those of transformers."""

from collections.abc import Mapping
from functools import cache

from refold.families.common.wrappers import wrapped_name
from refold.lazy.tensor import Tensor
from refold.mapping.table import as_row, fill
from refold.model.family import Family
from refold.model.model import Model
from refold.model.roles import Key

Named = Mapping[str, tuple[Tensor, Key | None]]  # with the role, where that helps a diagnosis


def name_of(target: Key | str, model: Model) -> str:
    """Experts have a name each. A role that transformers fuses with others follows in brackets."""
    if isinstance(target, str):
        return target
    template, role = _templates(model.known_family)[target.role]
    name = fill(template, target.part, target.layer, target.expert, 0)
    return wrapped_name(name, model.wrapper) + role


@cache
def _templates(family: Family) -> dict[str, tuple[str, str]]:
    table = family.table("split" if "split" in family.expert_forms else None)
    rows = {template: as_row(row).roles for template, row in table.items()}
    return {
        role: (template, f" ({role})" if len(roles) > 1 else "")
        for template, roles in rows.items()
        for role in roles
    }
