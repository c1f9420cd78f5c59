"""The model's own state dict, among all that a trainer put in a distributed checkpoint."""

from collections import defaultdict

from refold.basics.errors import RefoldError, listed
from refold.containers.distcp import DistributedCheckpoint
from refold.containers.selection import entry_names
from refold.containers.state_dict import (
    WEIGHT_KEYS,
    is_lightning,
    is_training_state,
    out_of_lightning_module,
)
from refold.containers.torch_reader import read_torch
from refold.containers.weight_set import WeightSet

_LIGHTNING_STATE = "meta.pt"  # all of a checkpoint but its tensors


def model_state(saved: DistributedCheckpoint, entry: str | None) -> WeightSet:
    """Return the weights under the model's own names. No other tensor's files need exist."""
    folder = saved.folder
    names = entry_names(saved.names, entry, folder.name) if entry else _model_names(saved)
    tensors = {key: saved.tensor(name) for name, key in names.items()}
    others = [name for name in saved.names if name not in names]
    if entry:
        return WeightSet(tensors, other_entries=others).unwrapped(folder.name)
    if folder.has(_LIGHTNING_STATE) and is_lightning(
        read_torch(folder.open(_LIGHTNING_STATE), any_class=True)
    ):
        tensors = out_of_lightning_module(tensors, folder.name)
    key = next((name.removesuffix(own).rstrip(".") for name, own in names.items()), "")
    return WeightSet(tensors, set(others) - tensors.keys(), key=key).unwrapped(folder.name)


def _model_names(saved: DistributedCheckpoint) -> dict[str, str]:
    dicts: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in saved.names:
        path = saved.path(name)
        if not any(map(is_training_state, path)):
            dicts[path[:-1]][name] = path[-1]
    # A module's state dict has dotted keys. Where several do, the model's is known by its own key.
    found = [keys for keys, names in dicts.items() if any("." in key for key in names.values())]
    if len(found) > 1:
        found = [keys for keys in found if not keys or keys[-1] in WEIGHT_KEYS] or found
    if len(found) > 1:
        raise RefoldError(
            f"{saved.folder.name}: holds several models "
            f"({listed('.'.join(keys) or 'the top level' for keys in found)}). "
            f"Choose one, as in --entry {'.'.join(max(found))}"
        )
    return dicts[found[0]] if found else {name: name for held in dicts.values() for name in held}
