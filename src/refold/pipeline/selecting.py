"""`--entry`, `--drop` and `--rename` in any layout, and the advice to use them."""

import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import takewhile

from refold.basics.errors import RefoldError, listed
from refold.catalog.wrappers import is_wrapper
from refold.containers.selection import Selection
from refold.containers.weight_set import WeightSet
from refold.containers.wrapper_names import rename_state
from refold.layouts.common.layout import Checkpoint
from refold.model.mapping.assembly import DERIVED_BUFFERS, MisfitError
from refold.model.model import Model
from refold.spellings.hf import left_off
from refold.tensors.computed import same_values
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors


def apply_selection(checkpoint: Checkpoint, selection: Selection, notes: Notes) -> Tensors:
    """Edit the stored names, unless that was done before detection. Return what is dropped."""
    weights, origin = checkpoint.weights, checkpoint.source.name
    if weights and weights.selection == selection:
        dropped = weights.dropped
        for name in weights.other_entries:
            notes.add("info", "Left out by --entry", name)
    elif selection.entry:
        raise RefoldError(f"--entry {selection.entry}: {origin} holds only one state dict.")
    elif selection != Selection():
        stored = {name: tensor for rank in checkpoint.ranks for name, tensor in rank.items()}
        names = selection.edited_names(stored, origin)
        dropped = {name: tensor for name, tensor in stored.items() if name not in names}
        for rank in checkpoint.ranks:  # in place, since a layout's details may share it
            edited = rename_state({n: t for n, t in rank.items() if n in names}, names, origin)
            rank.clear()
            rank |= edited
    else:
        return {}
    for name in dropped:
        notes.add("lossy", "Dropped by --drop", name)
    return dropped


def refuse_ambiguous(weights: WeightSet, notes: Notes, *, reads_values: bool) -> None:
    """Refuse a set that offers two models, or two different tensors under one name."""
    if others := weights.other_models():
        choices = " or ".join(_flag("entry", key) for key in (weights.key, *others[:3]) if key)
        notes.refuse(
            "entry",
            f"The checkpoint holds more than one model: {listed(others)} beside "
            f"{weights.key or 'the one at its top level'}. Choose one with {choices}",
        )
    for name, copy in weights.twice.items() if reads_values else ():
        if name in weights.tensors and not same_values(copy, weights.tensors[name]):
            text = "Two shards hold different values under one name, and engines differ in which"
            notes.refuse("duplicates", f"{text} they load. Download or save them again", name)


def explain_collision(first: str, second: str, entry: str | None) -> str:
    """Say which flags choose between two stored names that stand for one tensor."""
    shared, outer = _shared_ending(first, second), f"{entry}." if entry else ""
    keys = [name.removesuffix(shared).rstrip(".") for name in (first, second)]
    choices = [_flag("entry", outer + key) for key in keys if key]
    if not all(keys):
        choices.append(_flag("drop", f"{max(keys)}.*"))
    return (
        f"{first:.200} and {second:.200} both stand for the same tensor of the base, so the "
        f"checkpoint holds more than one model. Choose one with {' or '.join(choices)}"
    )


@contextmanager
def advising_flags(selection: Selection) -> Iterator[None]:
    """Add to an error about stored names the flag that would solve it."""
    try:
        yield
    except MisfitError as misfit:
        expected = dict.fromkeys(slot.name for slot in misfit.found)
        stored = [name for name in misfit.ranks[0] if not name.endswith(DERIVED_BUFFERS)]
        if advice := _flag_advice(dict.fromkeys(stored), expected, selection.entry):
            raise RefoldError(f"{misfit}\n{advice}") from None
        raise


def require_loadable_prefix(model: Model, entry: str | None) -> None:
    """Refuse to keep a prefix of which the config knows nothing, since no weight would load."""
    wrapper = model.wrapper
    if (
        not wrapper
        or not model.family
        or is_wrapper(wrapper.config)
        or "auto_map" in wrapper.config
    ):
        return
    stock = [model.family.architecture]
    prefix = next((new for old, new in wrapper.prefixes if not old), None)
    if prefix == left_off(model.family):  # a base model loads from under its usual name
        return
    if prefix and (wrapper.config.get("architectures") or stock) == stock:
        outer = f"{entry}." if entry else ""
        flag = (
            _flag("entry", outer + prefix[:-1]) if model.extras else _flag("rename", f"{prefix}=")
        )
        raise RefoldError(
            f"The model's tensors lie under {prefix[:-1]:.200}, where {stock[0]} does not look "
            f"for them. Give {flag}"
        )


def _flag_advice(
    stored: Collection[str], expected: Collection[str], entry: str | None
) -> str | None:
    """Return a sentence with the flag that would make the stored names the expected ones."""
    missing = [name for name in expected if name not in stored]
    unknown = [name for name in stored if name not in expected]
    if not unknown:
        return None
    if not missing:
        return f"To leave the unknown tensors out, give {_drop_flags(unknown, expected)}"
    probe = max(missing, key=len)
    prefixes = [name.removesuffix(probe) for name in unknown if name.endswith(f".{probe}")]
    if len(prefixes) > 1 or (prefixes and not all(n.startswith(prefixes[0]) for n in stored)):
        outer = f"{entry}." if entry else ""
        choices = " or ".join(_flag("entry", outer + prefix[:-1]) for prefix in prefixes[:4])
        return f"The model lies under a key of its own. Choose it with {choices}"
    for name in unknown:
        shared = _shared_ending(name, probe)
        old, new = name.removesuffix(shared), probe.removesuffix(shared)
        moved = {new + other.removeprefix(old) for other in unknown if other.startswith(old)}
        if shared and len(moved.intersection(missing)) >= max(1, len(missing) - 1):
            return f"The names differ by a prefix. Give {_flag('rename', f'{old}={new}')}"
    return None


def _drop_flags(unknown: Collection[str], expected: Collection[str]) -> str:
    """Return flags with the shortest prefixes that no expected name has."""
    taken = {name[: at + 1] for name in expected for at, mark in enumerate(name) if mark == "."}
    globs: dict[str, None] = {}
    for name in unknown:
        prefixes = (name[: at + 1] for at, mark in enumerate(name) if mark == ".")
        glob = next((f"{prefix}*" for prefix in prefixes if prefix not in taken), name)
        globs[".".join("*" if part.isdecimal() else part for part in glob.split("."))] = None
    return " ".join(_flag("drop", glob) for glob in list(globs)[:4]) + " ..." * (len(globs) > 4)


def _shared_ending(name: str, other: str) -> str:
    pairs = zip(reversed(name.split(".")), reversed(other.split(".")), strict=False)
    shared = [part for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    return ".".join(reversed(shared))


def _flag(name: str, value: str) -> str:
    return f"--{name} {shlex.quote(value[:200])}"
