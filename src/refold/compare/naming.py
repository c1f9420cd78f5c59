"""The names under which a report lists roles: those of transformers."""

from collections.abc import Mapping
from functools import cache

from refold.model.family import Family
from refold.model.model import Model
from refold.model.roles import Key
from refold.model.rows import as_row, fill, for_layer
from refold.spellings.hf import expert_forms, hf_table
from refold.tensors.tensor import Tensor

Named = Mapping[str, tuple[Tensor, Key | None]]  # with the role, where that helps a diagnosis


def name_of(target: Key | str, model: Model) -> str:
    """Experts have a name each. A role that transformers fuses with others follows in brackets."""
    if isinstance(target, str):
        return target
    templates, layers = _templates(model.known_family)[target.role], model.layers
    template = for_layer(list(templates), target.layer, layers)[0]
    return model.stored_name(fill(template, target, layers)) + templates[template]


@cache
def _templates(family: Family) -> dict[str, dict[str, str]]:
    templates: dict[str, dict[str, str]] = {}
    for name, row in hf_table(family, "split" if "split" in expert_forms(family) else None).items():
        roles = as_row(row).roles
        for role in roles:
            templates.setdefault(role, {})[name] = f" ({role})" if len(roles) > 1 else ""
    return templates
