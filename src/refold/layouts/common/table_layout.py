"""A layout that is one dialect, in a folder like `hf`'s unless it says otherwise."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

from refold.basics.errors import RefoldError
from refold.catalog import family_named, wrappers
from refold.containers.documents import Document, json_file, read_json
from refold.containers.output import OutputFile
from refold.layouts.common import hf_folder
from refold.layouts.common.hf_folder import restate_types
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.common.reconcile import Engine, reconcile
from refold.layouts.common.resolve_config import describe, describe_stated
from refold.model.assumptions import as_assumptions
from refold.model.facts import same_code
from refold.model.family import Family
from refold.model.job import Job
from refold.model.mapping.assembly import (
    USUAL_SPLIT,
    Entry,
    assemble,
    disassemble,
    require_roles_only,
    with_the_rest,
)
from refold.model.mapping.config_map import ConfigMap
from refold.model.mapping.ranks import Split
from refold.model.model import Model, Origin
from refold.model.rows import only, overlay, roles_in
from refold.model.spelling import Spelling
from refold.quantize.policy import TypePolicy
from refold.quantize.releases.reading import decode_release
from refold.spellings.dialects.dialect import Dialect
from refold.spellings.hf import hf_table
from refold.storage.folder import Source
from refold.tensors.codec import BF16
from refold.tensors.tensor import Tensors
from refold.tokenizers.side_files import carried_files, side_files, special_tokens

_STOCK_SIGNS = ("self_attn.q_proj.weight", "self_attn.q_proj.qweight")


@dataclass(eq=False)
class TableLayout(Layout[Model]):
    dialect: Dialect
    config_file: str = hf_folder.CONFIG
    flags: Collection[str] = hf_folder.FLAGS
    in_house: bool = False  # it comes from a layout file, which no family can list

    def __post_init__(self) -> None:
        self.name, self.summary = self.dialect.name, self.dialect.summary
        self.normalizes_head = self.dialect.normalizes_head
        self.table, self.config = self.dialect.table, self.dialect.config

    @property
    def family(self) -> Family:
        family = family_named(self.dialect.family)
        assert family
        return family

    def holds(self, family: Family) -> bool:
        if not self.in_house:
            return self.name in family.dialects
        return (
            roles_in(self.table) >= family.required_roles
            and family.roles.keys() >= self.family.required_roles
            and family.required_biases == self.family.required_biases
            and same_code(family, self.family)
        )

    def spellings(self, family: Family) -> list[Spelling]:
        own = replace(self.dialect.spelling, name="", rows=only(self.table, family.roles))
        return [own] if self.holds(family) else []

    @property
    def carries_strays(self) -> bool:
        return "tp" not in self.flags  # nothing says how ranks would share one

    def detect(self, source: Source) -> str | None:
        config = hf_folder.config_of(source)
        kind = wrappers.language_config(config or {}).get("model_type")
        if kind in self.dialect.model_types:
            return f"config.json has the model_type {kind!r}"
        # Some uploads are relabelled as the stock family and keep their old names.
        if self.dialect.telltale and kind == self.dialect.family:
            name = next(
                (n for n in hf_folder.stored_names(source) if n.endswith(self.dialect.telltale)),
                None,
            )
            return name and f"it has the tensor {name}"
        return None

    def open(self, source: Source, job: Job) -> Checkpoint:
        return replace(hf_folder.open_folder(source, job.notes), config=self.native_config(source))

    def describe(self, source: Source, job: Job) -> Model:
        checkpoint = Checkpoint(source, [], self.native_config(source))
        return self._as_found(checkpoint)._describe_model(checkpoint, job)

    def read(self, checkpoint: Checkpoint, job: Job) -> Model:
        return self._as_found(checkpoint)._read(checkpoint, job)

    def _as_found(self, checkpoint: Checkpoint) -> Self:
        """Return this layout, or for an upload that has transformers' names or keys, a mix."""
        if not self.dialect.telltale:
            return self
        native = wrappers.language_config(checkpoint.config or {})
        if native.get("model_type") == self.dialect.family and native.keys().isdisjoint(
            key for key, row in self.config.rows.items() if row.required and row.fact != key
        ):
            if self.config.carries_others:
                return self
            return self._with_spelling(ConfigMap(carries_others=True), keys={}, assumes={})
        names = [name for stored in checkpoint.ranks for name in stored]
        for older in self.dialect.spelling.older:
            if any(
                name.endswith(f"{next(iter(older)).rpartition('}')[2]}.weight") for name in names
            ):
                return self._with_spelling(self.dialect.reading, rows=overlay(self.table, older))
        if any(name.endswith(self.dialect.telltale) for name in names):
            return self
        stock_names = any(name.endswith(_STOCK_SIGNS) for name in names)
        return (
            self._with_spelling(self.dialect.reading, rows=hf_table(self.family))
            if stock_names
            else self
        )

    def _with_spelling(self, reading: ConfigMap, **changes: Any) -> Self:
        spelling = replace(self.dialect.spelling, **changes)
        return replace(self, dialect=replace(self.dialect, spelling=spelling, reading=reading))

    def _read(self, checkpoint: Checkpoint, job: Job) -> Model:
        model = self._describe_model(checkpoint, job)
        ranks = [
            self.unpacked(stored, model, checkpoint.source, job)
            for stored in hf_folder.without_training_state(checkpoint, job.notes)
        ]
        if len(ranks) == 1:
            model, ranks[0] = wrappers.unwrap(model, self.table, ranks[0], checkpoint.config)
        return assemble(
            model, self.table, ranks, self.split(model, job, checkpoint), carry=self.carries_strays
        )

    def write(self, content: Model, job: Job) -> Draft:
        # A wrapper's config is copied as it is, so it cannot take changed facts.
        copying = content.origin.layout == self.name and not (
            content.wrapper and job.fact_overrides
        )
        family = content.known_family if copying else require_roles_only(content, self.name)
        if not self.holds(family):
            raise RefoldError(f"The {self.name} layout cannot hold a {family.name} model.")
        model = content.with_head() if self.dialect.spelling.head == "stored" else content
        split = self.split(model, job, None)
        entries = disassemble(model, self.table, self.name, split, job.options.tp)
        config = json_file(self.config_file, self._written_config(model, job, copying))
        typed = [self.typed(with_the_rest(rank, model, copying), model, job) for rank in entries]
        ranks = list(map(self.stored, typed))

        def files() -> list[OutputFile]:
            return [*self.weight_files(ranks, job), config, *carried_files(model, self.name, job)]

        return Draft(ranks, files, typed=typed[0] if len(typed) == 1 else {})

    def _written_config(self, model: Model, job: Job, copying: bool) -> Document:
        native = self.native_keys(model)
        read_back = describe_stated(*self.dialect.read_config(native, [], self.config_file))
        assumes = self.dialect.spelling.assumes
        conditions = {name: each for name, each in as_assumptions(assumes).items() if each.broken}
        engine = Engine(f"The code of the {self.name} layout", self.name, conditions, False)
        reconcile(model, engine, lambda _: read_back, job.notes)
        if copying:  # a copy keeps its remote code
            native |= {k: v for k, v in (model.origin.config or {}).items() if k == "auto_map"}
        dtype = job.options.dtype or (BF16 if model.main_codec.quantized else model.dtype)
        if self.config.carries_others:
            native["torch_dtype"] = dtype.dtype.name
        return restate_types(model.wrapper.config if model.wrapper else native, dtype)

    def _describe_model(self, checkpoint: Checkpoint, job: Job) -> Model:
        source, native = checkpoint.source, checkpoint.config
        files = side_files(source, own=[self.config_file], configured=native is not None)
        if native is not None:
            where = f"{source.folder.name}/{self.config_file}"
            stated, guesses = self.dialect.read_config(
                wrappers.language_config(native), checkpoint.ranks, where
            )
            stated = ({} if self.config.carries_others else special_tokens(files)) | stated
            model = describe(stated, job, guesses, complete=self.config.carries_others)
        elif job.base and job.base.described:
            model = describe({}, job, {"tie_word_embeddings": False})
        else:
            raise RefoldError(
                f"{source.folder.name}: has no {self.config_file}. Give the config with --base, "
                "or use --from hf to treat the file as a bare state dict."
            )
        return replace(model, files=files, origin=Origin(self.name, native))

    # What a layout may do in its own way.

    def native_config(self, source: Source) -> Document | None:
        folder = source.folder
        return read_json(folder.open(self.config_file)) if folder.has(self.config_file) else None

    def native_keys(self, model: Model) -> Document:
        return self.config.write(model)

    def split(self, model: Model, job: Job, checkpoint: Checkpoint | None) -> Split:
        """Return how ranks share the tensors in `checkpoint`, or in the output if that is None."""
        return USUAL_SPLIT

    def unpacked(self, stored: Tensors, model: Model, source: Source, job: Job) -> Tensors:
        return decode_release(stored, model, self.table, source, job)

    def typed(self, entries: list[Entry], model: Model, job: Job) -> Tensors:
        policy = TypePolicy(model, job, self.name)
        return {entry.name: policy.apply(entry) for entry in entries}

    def stored(self, typed: Tensors) -> Tensors:
        """Return the tensors with each packed one as the arrays that the layout keeps it in."""
        return typed

    def weight_files(self, ranks: list[Tensors], job: Job) -> list[OutputFile]:
        return hf_folder.weight_files(ranks[0], job)
