"""The model's own state dict, among all that a trainer put in a distributed checkpoint."""

import re
from collections import defaultdict

from refold.containers.distcp import DistributedCheckpoint
from refold.errors import RefoldError, listed
from refold.lazy.tensor import Tensor

# A key, among those that lead to a tensor, under which a trainer keeps state of its own.
_TRAINING_STATE = re.compile(
    r"(chained_\d+\.)*(optim|optimizers?|optimizer_states|\w*schedulers?|scaler|rng|rng_state"
    r"|rerun_state\w*|train_state|dataloader)(_state_dict|_state|_\d+)?($|[./])"
)
_MODEL_KEYS = ("model", "module", "state_dict", "model_state_dict", "model_state")


def is_training_state(key: str) -> bool:
    return bool(_TRAINING_STATE.match(key))


def model_state(saved: DistributedCheckpoint) -> tuple[dict[str, Tensor], list[str]]:
    """The weights under the model's own names, and the names of the tensors beside them."""
    dicts: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in saved.names:
        path = saved.path(name)
        if not any(map(is_training_state, path)):
            dicts[path[:-1]][name] = path[-1]
    # A module's state dict has dotted keys. Where several do, the model's is known by its own key.
    found = [keys for keys, names in dicts.items() if any("." in key for key in names.values())]
    if len(found) > 1:
        found = [keys for keys in found if not keys or keys[-1] in _MODEL_KEYS] or found
    if len(found) > 1:
        raise RefoldError(
            f"{saved.folder.name}: holds several models "
            f"({listed('.'.join(keys) or 'the top level' for keys in found)}). Save one alone."
        )
    names = dicts[found[0]] if found else {name: name for held in dicts.values() for name in held}
    weights = {key: saved.tensor(name) for name, key in names.items()}
    return weights, [name for name in saved.names if name not in names]
