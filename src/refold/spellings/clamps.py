"""Linear layers whose inputs and outputs are clamped, each bound being a tensor of one value."""

from refold.model.part import Part, Parts, When, roles
from refold.model.rows import Rows, Table, scalar

CLAMPED = "use_clipped_linears"
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def clamps(linears: Table) -> Parts:
    """Return the bounds of the roles of these rows, in a model that has them."""
    names = (f"{role}_{bound}" for role in linears.values() for bound in _BOUNDS)
    return When(CLAMPED, Part(roles(**dict.fromkeys(names, "bound")), {"bound": 1}))


def with_bounds(linears: Table) -> Rows:
    """Return these rows, and beside each its bounds, as an mmproj file has them."""
    return Rows({**linears, **_bounds(linears)})


def inside_modules(linears: Table) -> Rows:
    """Return them as transformers has them: the weight lies one level below its bounds."""
    weights = {f"{name}.linear": role for name, role in linears.items()}
    return Rows({**weights, **{name: scalar(role) for name, role in _bounds(linears).items()}})


def _bounds(linears: Table) -> dict[str, str]:
    return {f"{name}.{b}{{|}}": f"{role}_{b}" for name, role in linears.items() for b in _BOUNDS}
