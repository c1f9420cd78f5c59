"""What the user asked for, parsed once, with a sink for notes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Protocol

from refold.basics.errors import RefoldError, TransientError
from refold.containers.shards import find_weights
from refold.model.config import Config
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.options import Options
from refold.storage.folder import Source
from refold.tensors.codec import Codec
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensor

if TYPE_CHECKING:
    from refold.containers.imatrix import Imatrix


def is_among(key: str, globs: Iterable[str]) -> bool:
    """Return whether a `--set` key matches one of these globs, and none that starts with `!`."""
    signs = {glob.startswith("!") for glob in globs if fnmatchcase(key, glob.removeprefix("!"))}
    return signs == {False}


@dataclass(frozen=True)
class Base:
    """What `--base` offers."""

    source: Source
    described: Model | None  # its config and side files, without tensors; None if it has no config
    load: Callable[[], Model]  # with tensors
    own_class: Config | None = None  # its config.json, if it runs stock names with its own class

    @property
    def has_weights(self) -> bool:
        return bool(self.source.once(find_weights))


class TypeRules(Protocol):
    """What a job needs of a precision map."""

    def choose(self, entry: Entry) -> Codec | None: ...

    def choose_fixed(self, entry: Entry, usual: Codec) -> Codec:
        """Return the type of a tensor that its engine wants in `usual`, such as a GGUF's norm."""

    def estimates_importance(self, entry: Entry) -> bool: ...

    def require_all_used(self, notes: Notes) -> None: ...

    def document(self) -> dict[str, Any]: ...


class Rounding(Protocol):
    """What a job needs of `--calibrate`."""

    @property
    def has_claims(self) -> bool: ...

    def claim(self, entry: Entry, codec: Codec, importance: Tensor | None) -> Tensor | None:
        """Return the tensor as it will be once it is rounded, or None if the type is not for it."""

    def blank(self) -> Rounding:
        """Return one that has claimed nothing, for a trial."""

    def measure(self, model: Model, target: Any, job: Job) -> Mapping[str, Tensor]:
        """Return, by name, the KL divergence that an error of 1 in each column would add."""


@dataclass(frozen=True)
class Job:
    options: Options = field(default_factory=Options)
    reads_values: bool = True  # false for a dry run and for `inspect`
    output_name: str = "model"  # the last part of DST
    base: Base | None = None
    precision: TypeRules | None = None
    imatrix: Imatrix | None = None
    rounding: Rounding | None = None
    towers_apart: bool = False  # a set has one file of them, which is an output of its own
    threads: int = 1  # for what is worked out before there is a plan
    notes: Notes = field(default_factory=Notes)
    # Globs of the `--set` keys that belong to the job's layouts. The rest are facts of the model.
    layout_keys: tuple[str, ...] = ()

    def claiming(self, layout_keys: Iterable[str]) -> Job:
        """Return this job, with more `--set` keys taken to be a layout's own."""
        return replace(self, layout_keys=(*self.layout_keys, *layout_keys))

    @property
    def has_importance(self) -> bool:
        """Whether the inputs of the matrices will be known when they are encoded."""
        return self.imatrix is not None or self.rounding is not None

    @property
    def is_calibrated(self) -> bool:
        """Whether calibration rounds any of the tensors that have their types so far."""
        return self.rounding is not None and self.rounding.has_claims

    @property
    def fact_overrides(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in self.options.set.items()
            if not is_among(key, self.layout_keys)
        }

    def base_with_weights(self) -> Model | None:
        """Return the base with its tensors. It need not have any."""
        try:
            return self.base.load() if self.base else None
        except TransientError:
            raise
        except RefoldError as error:
            if self.base and self.base.has_weights:
                self.notes.add("warning", f"--base gives no tensors: {str(error).splitlines()[0]}")
            return None

    def setting(self, key: str, default: Any, choices: tuple[Any, ...] | None = None) -> Any:
        """Return a `--set` key of a layout's own."""
        value = self.options.set.get(key, default)
        if choices is not None and value not in choices:
            allowed = ", ".join(str(choice).lower() for choice in choices)
            raise RefoldError(f"--set {key}={value} is not possible. Choose from: {allowed}.")
        return value
