"""What every layout provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, Generic, Literal, TypeVar

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.containers.output import OutputFile
from refold.containers.weight_set import WeightSet
from refold.model.adapter import Adapter
from refold.model.cache import IN_LLAMA_CPP, Cache, find_cache
from refold.model.family import Family
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.options import Options
from refold.model.spelling import Spelling
from refold.storage.folder import Source
from refold.tensors.codec import Codec, Scalar
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors

Content = TypeVar("Content", Model, Adapter)


@dataclass
class Checkpoint:
    """Files opened and headers read, with nothing interpreted yet."""

    source: Source
    ranks: list[Tensors]  # stored names; one entry unless the layout has ranks
    config: Document | None = None  # in the layout's own keys
    weights: WeightSet | None = None  # where the tensors came from one set of shards
    details: Any = None  # whatever else the layout needs to read it


@dataclass
class Draft:
    """A result that is not written yet. `refold.open` takes the tensors and asks for no files."""

    ranks: list[Tensors]
    files: Callable[[], list[OutputFile]]
    in_folder: bool = True  # otherwise the files, named after `job.output_name`, lie beside DST
    # Tensors by their type before packing, where that differs from `ranks`; for the dry run.
    typed: Tensors = field(default_factory=dict)
    content: Model | Adapter | None = None  # what it holds, if a named rule left something out
    read_with: Mapping[str, Any] = field(default_factory=dict)  # the `--set` that reading it needs
    towers_type: str | None = None  # of the towers that it leaves to another output
    # Reads the written files, if they are only a part of a model.
    read_back: Callable[[Source, Job], Model] | None = None


class Layout(ABC, Generic[Content]):
    name: str
    summary: str
    kind: Literal["model", "adapter"] = "model"
    writable: bool = True
    flags: Collection[str] = ()  # which of tp, pp, ep, experts, container, max_shard_size it obeys
    containers: Collection[str] = ("safetensors", "torch")  # its names for `--container`
    quants: Collection[str] = ()  # its names for `--quant`
    refused_quants: Mapping[str, str] = MappingProxyType({})  # names that it has, with why not
    quant_settings: Mapping[str, Collection[str]] = MappingProxyType({})  # `--set` keys, by type
    settings: Collection[str] = ()  # globs of its own `--set` keys
    companion_files: Collection[str] = ()  # its own files that `open` does not need
    library: str = ""  # the hub's tag for it, if that is not transformers
    holds_towers: bool = False  # those of a multimodal model
    normalizes_head: bool = False  # whether it can state that a head is normalised at run time
    has_stock_names: bool = False  # it is `hf` but for its `model_type` and some extra tensors

    @abstractmethod
    def detect(self, source: Source) -> str | None:
        """Return the evidence that the source is in this layout.

        It must be cheap when there is none.
        """

    @abstractmethod
    def open(self, source: Source, job: Job) -> Checkpoint: ...

    @abstractmethod
    def read(self, checkpoint: Checkpoint, job: Job) -> Content:
        """Read the model or adapter, from headers alone unless `job.reads_values`."""

    def write(self, content: Content, job: Job) -> Draft:
        raise RefoldError(f"refold reads the {self.name} layout but does not write it.")

    def holds(self, family: Family) -> bool:
        """Return whether some model of this family can be stored in this layout."""
        return False

    def spellings(self, family: Family) -> list[Spelling]:
        """Return how it stores a family, with every row and key that applies, for `explain`."""
        return []

    def auxiliary_roles(self, family: Family) -> Collection[str]:
        """Return the roles that it has a place for, among those that change no logit."""
        return ()

    def why_no_mtp(self, model: Model) -> str:
        """Return why it holds a model's MTP layers only on request, if that is so."""
        return ""

    def placed_extras(self, model: Model, job: Job) -> Collection[str]:
        """Return those of a model's tensors without a role that some code of this layout reads."""
        return ()

    def as_held(self, model: Model, notes: Notes) -> Model:
        """Return a model of a known family with the head that this layout stores it with."""
        return model

    @property
    def names(self) -> str:
        """The layout whose names its tensors have."""
        return self.name

    def fit_candidates(self, entry: Entry, has_importance: bool) -> Sequence[Codec]:
        """Return the types among which `--fit` may choose for a tensor, the widest last."""
        return ()

    def find_cache(self, model: Model, dtype: Scalar | None = None) -> Cache | None:
        """Return the model's cache in this layout's engine, or else as llama.cpp would keep it."""
        return find_cache(model, None, IN_LLAMA_CPP)

    def quant_in_names(self, quant: str) -> str:
        """Return what `{quant}` in DST becomes."""
        return quant

    def describe(self, source: Source, job: Job) -> Content:
        """Describe a source for `--base`.

        A layout whose config stands alone needs no weights for it.
        """
        return self.read(self.open(source, job), job)

    def joined(self, checkpoint: Checkpoint, job: Job) -> Tensors:
        """Return the stored tensors, as they would be on a single rank."""
        if len(checkpoint.ranks) == 1:
            return checkpoint.ranks[0]
        plain = replace(job, options=Options(set=job.options.set), precision=None)
        return self.write(self.read(checkpoint, job), plain).ranks[0]

    def packed(self, checkpoint: Checkpoint, job: Job) -> Tensors:
        """Return what `diff --bytes` compares with a checkpoint in another layout."""
        return self.joined(checkpoint, job)

    def checksum_problems(self, checkpoint: Checkpoint, threads: int) -> list[str]:
        """Return the files that differ from a stored checksum, for `inspect --check`."""
        return []
