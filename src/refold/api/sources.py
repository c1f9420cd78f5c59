"""What a caller may give as a source: a location, or a mapping from stored names to arrays."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from refold.api.borrowed import Borrowed, Lender
from refold.api.weights import Resolved, Weights
from refold.basics.errors import RefoldError
from refold.containers.selection import Selection
from refold.containers.weight_set import WeightSet, WeightSource
from refold.model.options import OF_THE_SOURCE, Options
from refold.storage.blob import Blob
from refold.storage.folder import MemoryFolder, Source
from refold.storage.locate import Location
from refold.tensors.tensor import Tensors

AnySource = Location | Mapping[str, Any]
_NO_WEIGHT = "_extra_state"  # what a module keeps in a state dict beside its tensors


def resolve_source(source: AnySource, options: Options) -> Resolved:
    """Return a source as the pipeline takes it, and the options with which to read it."""
    if isinstance(source, Weights):
        return source._resolve(options)
    if not isinstance(source, Mapping):
        return source, options
    if strange := [name for name in source if not isinstance(name, str)]:
        raise RefoldError(f"The mapping has the key {strange[0]!r:.60}, which is no stored name.")
    lender, names = Lender(source), (name for name in source if not name.endswith(_NO_WEIGHT))
    return in_memory({name: Borrowed(lender, name) for name in names}, {}), options


def in_memory(tensors: Tensors, files: Mapping[str, Blob]) -> Source:
    """Return a source that reads as a folder with these tensors and side files would."""
    return WeightSource(MemoryFolder("the mapping", files), gathered=WeightSet(tensors))


def reopen(source: Location | Source, opened_with: Options, options: Options) -> Resolved:
    """Return what `refold.open` was given, with its options where the new ones are silent."""
    if Selection() not in (opened_with.selection, options.selection):
        raise RefoldError("Give entry, drop and rename all at once, to refold.open.")
    given = {name: getattr(options, name) or getattr(opened_with, name) for name in OF_THE_SOURCE}
    given["set"] = {**opened_with.set, **options.set}
    return source, replace(options, **given)
