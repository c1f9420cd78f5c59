"""A torch file that should hold a whole model, and why one does not."""

from contextlib import suppress
from typing import Any

from refold.basics.errors import RefoldError
from refold.containers.state_dict import is_lightning, unpack_state, values_in
from refold.containers.torch_reader import Wrapper, read_torch
from refold.containers.unpickler import ForeignClassError, Instance
from refold.storage.blob import Blob


def read_whole_state(blob: Blob) -> Any:
    """Return the saved value, unless it is pickled code or one rank's share of a model."""
    try:
        value, refusal = read_torch(blob), None
    except ForeignClassError as error:
        value, refusal = None, error
        with suppress(RefoldError):  # then the first cause stands
            value = read_torch(blob, any_class=True)
    if _is_deepspeed_rank(value, blob.name):
        raise RefoldError(
            f"{blob.name}: is one rank's file of DeepSpeed, and not a whole model. "
            "Give the folder that has the files of all ranks under their own names."
        )
    if refusal is None:
        return value
    if any(isinstance(v, Wrapper) and v.is_distributed for v in values_in(value, blob.name)):
        raise RefoldError(
            f"{blob.name}: holds one rank's share of sharded tensors, and not a whole model. "
            "Give a folder with the files of all ranks, as model_world_size_N_rank_R.pt."
        )
    # Lightning pickles hyperparameters of any class. They stay inert, and no weight is among them.
    weights = values_in(value.get("state_dict"), blob.name) if is_lightning(value) else None
    if weights is None or any(isinstance(item, Wrapper | Instance) for item in weights):
        raise refusal
    return value


def _is_deepspeed_rank(value: Any, origin: str) -> bool:
    if not isinstance(value, dict) or "ds_version" not in value:
        return False
    weights = unpack_state(value, origin).weights
    is_cut = value.get("mp_world_size", 1) != 1 or any(t.shape == (0,) for t in weights.values())
    return is_cut or "module" not in value
