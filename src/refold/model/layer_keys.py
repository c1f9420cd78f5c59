"""Config keys that speak of layers, by how `--layers` must change them.

A list or a pattern with an item for each layer needs no declaration: it is always cut.
"""

from collections.abc import Callable, Sequence
from typing import Any

from refold.basics.errors import RefoldError
from refold.model.config import Config

# Given a key, its config and the layers that are kept, returns the key's new value. A family
# names the key of a section with a dot.
LayerKey = Callable[[str, Config, Sequence[int]], Any]


def leading(key: str, config: Config, kept: Sequence[int]) -> Any:
    """Cut a count of the first few layers."""
    count = config[key]
    return sum(layer < count for layer in kept) if type(count) is int else count


def numbers(key: str, config: Config, kept: Sequence[int], first: int = 0) -> Any:
    """Renumber a list of some layers."""
    if not isinstance(config[key], list):
        return config[key]
    return [new for new, old in enumerate(kept, first) if old + first in config[key]]


def numbers_from_1(key: str, config: Config, kept: Sequence[int]) -> Any:
    return numbers(key, config, kept, 1)


def by_number(key: str, config: Config, kept: Sequence[int]) -> Any:
    """Renumber a mapping whose keys are the numbers of layers."""
    if not isinstance(config[key], dict):
        return config[key]
    own = {str(layer).lstrip("0") or "0": value for layer, value in config[key].items()}
    return {str(new): own[str(old)] for new, old in enumerate(kept) if str(old) in own}


def period(key: str, config: Config, kept: Sequence[int]) -> Any:
    """Refuse a cut that moves a layer to a place of another kind in a cycle."""
    step = config[key]
    if type(step) is int and step > 1 and any((old - new) % step for new, old in enumerate(kept)):
        raise RefoldError(
            f"--layers: the kinds of layers repeat every {step} ({key}), so each must keep its "
            f"place in that cycle. Choose whole cycles, such as 0-{step - 1}."
        )
    return step


def period_unless(listed: str) -> LayerKey:
    """Return the rule for a period that counts only where the list `listed` is not stated."""
    return lambda key, config, kept: (
        config[key] if config.get(listed) else period(key, config, kept)
    )


def entangling(key: str, config: Config, kept: Sequence[int]) -> Any:
    """Refuse any cut, since with this key layers depend on each other or on their own number."""
    if config[key]:
        raise RefoldError(f"--layers: with {key}, this model's layers do not stand alone.")
    return config[key]
