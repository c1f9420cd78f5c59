"""From the nested value of a torch file to flat tensor names."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from refold.basics import limits
from refold.basics.errors import RefoldError
from refold.containers.wrapper_names import without_wrapper_names
from refold.tensors.tensor import Tensor

WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "module", "model_state")
# A key, among those that lead to a tensor, under which a trainer keeps state of its own.
_TRAINING_STATE = re.compile(
    r"(chained_\d+\.)*(optim|optimizers?|optimizer_states|\w*schedulers?|scaler|rng|rng_state"
    r"|rerun_state\w*|train_state|dataloader)(_state_dict|_state|_\d+)?($|[./])"
)
_REPEATS = 0  # no object has this id


class State(NamedTuple):
    weights: dict[str, Tensor]
    rest: dict[str, Tensor]  # the tensors that were beside them
    key: str = ""  # the one that they were under


def is_training_state(key: str) -> bool:
    return bool(_TRAINING_STATE.match(key))


def is_lightning(value: Any) -> bool:
    return isinstance(value, dict) and "pytorch-lightning_version" in value


def out_of_lightning_module(state: dict[str, Tensor], origin: str) -> dict[str, Tensor]:
    """Return the state dict of the model that a LightningModule holds as its only attribute."""
    state = without_wrapper_names(state, origin)
    if len({name.partition(".")[0] for name in state}) > 1 or not all("." in n for n in state):
        return state
    return {name.partition(".")[2]: tensor for name, tensor in state.items()}


def values_in(value: Any, origin: str) -> Iterator[Any]:
    """Yield `value` and everything in its dicts and lists."""
    return (item for _, item in _walk(value, (), origin, Counter()))


def flatten(value: Any, origin: str) -> dict[str, Tensor]:
    """Return every tensor in `value`, under its keys joined by dots.

    A lone tensor is named `tensor`.
    """
    tensors: dict[str, Tensor] = {}
    for path, item in _walk(value, (), origin, Counter()):
        if isinstance(item, Tensor):
            name = ".".join(path) or "tensor"
            if tensors.setdefault(name, item) is not item:
                raise RefoldError(f"{origin}: two tensors would both be named {name}.")
    return tensors


def unpack_state(value: Any, origin: str) -> State:
    """Take the weights out of a trainer's wrapping."""
    if isinstance(value, dict) and not any(_is_weight(*item) for item in value.items()):
        for key in WEIGHT_KEYS:
            if isinstance(value.get(key), dict) and (weights := flatten(value[key], origin)):
                if is_lightning(value):
                    weights = out_of_lightning_module(weights, origin)
                rest = flatten({k: v for k, v in value.items() if k != key}, origin)
                return State(weights, rest, key)
    return State(flatten(value, origin), {})


def _is_weight(key: object, item: object) -> bool:
    return isinstance(item, Tensor) and isinstance(key, str) and "." in key


def _walk(
    value: Any, path: tuple[str, ...], origin: str, visits: Counter[int]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    if len(path) > limits.NESTING:
        raise RefoldError(f"{origin}: nested deeper than the limit of {limits.NESTING} levels.")
    yield path, value
    if isinstance(value, dict | list | tuple) and value:
        visits[id(value)] += 1
        if visits[id(value)] > 1:  # a few bytes of pickle can repeat one list billions of times
            visits[_REPEATS] += len(value)
            if visits[_REPEATS] > limits.REPEATED_VALUES:
                raise RefoldError(f"{origin}: its repeated values are over the limit.")
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            plain = isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**63)
            name = str(key) if plain else type(key).__name__
            yield from _walk(item, (*path, name), origin, visits)
