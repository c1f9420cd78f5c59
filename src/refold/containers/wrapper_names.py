"""The names that torch.compile, DDP, FSDP and activation checkpointing add to a state dict."""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

from refold.basics.errors import RefoldError

_Value = TypeVar("_Value")

# These wrap any submodule, and no model calls a module of its own by one of their names.
_WRAPPER = re.compile(
    r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_fpw_module"
    r"|_forward_module|_original_module)\."
)
# DDP and DeepSpeed wrap a whole model. Only a prefix of every name can be told from a submodule.
_WHOLE_MODEL = "module."


def plain_names(names: Collection[str]) -> dict[str, str]:
    """Map each name of one whole state dict to the name that the unwrapped model gives it."""
    # Every wrapper has `_mod` in its name, and looking for that spares most names the search.
    plain = {name: _WRAPPER.sub("", name) if "_mod" in name else name for name in names}
    while plain and all(name.startswith(_WHOLE_MODEL) for name in plain.values()):
        plain = {stored: name.removeprefix(_WHOLE_MODEL) for stored, name in plain.items()}
    return plain


def without_wrapper_names(state: Mapping[str, _Value], origin: str) -> dict[str, _Value]:
    """Return one whole state dict under the names of the unwrapped model."""
    return rename_state(state, plain_names(state), origin)


def rename_state(
    state: Mapping[str, _Value], names: Mapping[str, str], origin: str
) -> dict[str, _Value]:
    """Return `state` under its new `names`, of which no two may be the same."""
    stored_as: dict[str, str] = {}
    for stored in state:
        name = names.get(stored, stored)
        if (other := stored_as.setdefault(name, stored)) != stored:
            raise RefoldError(
                f"{origin}: {other:.200} and {stored:.200} would both be named {name:.200}."
            )
    return {name: state[stored] for name, stored in stored_as.items()}
