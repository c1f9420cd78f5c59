"""Which roles each stored tensor holds."""

from collections.abc import Iterable

from refold.model.mapping.slots import slots
from refold.model.model import Model


def find_roles(model: Model, names: Iterable[str]) -> dict[str, list[str]]:
    """Return the roles in each of the tensors that a model was read from; none for an extra."""
    found = slots(model.table, model.possible_keys(), model.geometry, model.layers)
    by_name = {name: s.row.roles for s in found for name in (s.name, model.stored_name(s.name))}

    def roles_of(name: str) -> list[str]:
        module = name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]
        # Codes and scales lie beside their weight, and a rank or a trainer adds a prefix.
        for whole in () if name in model.extras else (name, f"{module}.weight"):
            rest = whole
            while rest and rest not in by_name:
                rest = rest.partition(".")[2]
            if rest:
                return list(by_name[rest])
        return []

    return {name: roles_of(name) for name in names}
