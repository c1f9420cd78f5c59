"""The layout of a layout file whose weights lie in a folder like `hf`'s."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Self

from refold.basics.errors import RefoldError
from refold.catalog import wrappers
from refold.containers.documents import Document
from refold.containers.wrapper_names import rename_state
from refold.layouts.common import hf_folder
from refold.layouts.common.in_house import InHouse
from refold.layouts.common.layout import Checkpoint, Draft
from refold.layouts.common.table_layout import TableLayout
from refold.model.job import Job
from refold.model.mapping.assembly import Entry, best_table, require_roles_only
from refold.model.mapping.config_map import ConfigMap
from refold.model.model import Model, Origin
from refold.model.rows import Table
from refold.model.spelling import Spelling
from refold.spellings.dialects.dialect import Dialect
from refold.spellings.hf import in_hf
from refold.storage.folder import Source
from refold.tensors.tensor import Tensors
from refold.tokenizers.side_files import with_code_of

_OF_ITS_CLASS = ("architectures", "auto_map")


class FileLayout(TableLayout):
    def __init__(self, file: InHouse, tables: Mapping[str, Table]) -> None:
        """`tables` has one for each form of experts. The first is the usual one."""
        self.file, self.tables = file, tables
        self.has_stock_names = (
            file.like == "hf"
            and not (file.rows or file.config)
            and all(ours == theirs for ours, theirs in file.extras.carried_as.items())
        )
        spelling = Spelling(
            name=file.name,
            rows=next(iter(tables.values())),
            keys=file.config.get("keys", {}),
            assumes=file.config.get("implied", {}),
        )
        dialect = Dialect(
            spelling=spelling,
            summary=f"the layout of {file.path}",
            family=file.family.name,
            reading=ConfigMap(constants={"model_type": file.model_type}, carries_others=True),
        )
        flags = (*hf_folder.FLAGS, *["experts"] * (len(tables) > 1))
        super().__init__(dialect, file.config.get("file", hf_folder.CONFIG), flags, in_house=True)

    def placed_extras(self, model: Model, job: Job) -> Collection[str]:
        return self.file.placed(model)

    def detect(self, source: Source) -> str | None:
        kind = wrappers.language_config(self.native_config(source) or {}).get("model_type")
        is_own = kind == self.file.model_type
        return f"{self.config_file} has the model_type {kind!r}" if is_own else None

    def read(self, checkpoint: Checkpoint, job: Job) -> Model:
        layout = self
        if len(self.tables) > 1:
            described = self.describe(checkpoint.source, replace(job, notes=job.notes.blank()))
            layout = self._in_form_of(described, checkpoint.ranks[0])
        model = TableLayout.read(layout, checkpoint, job)
        strays = self.file.carried({name: model.extras[name] for name in model.strays})
        return replace(model, extras=model.towers | strays, strays=tuple(strays))

    def write(self, content: Model, job: Job) -> Draft:
        model = self.file.with_every_extra(content, job)
        like = content if content.origin.layout == self.name else self._own_base(job)
        copy = model
        if like is not content:  # from here on it is written as a copy of its base would be
            others = {n: t for n, t in model.extras.items() if not self.file.extras.stored(n)}
            require_roles_only(replace(model, extras=others), self.name)
            origin = Origin(self.name, like.origin.config if like else None)
            copy = replace(with_code_of(like, model), buffers={}, origin=origin)
        return replace(TableLayout.write(self._for_writing(content, job), copy, job), content=model)

    def _own_base(self, job: Job) -> Model | None:
        base = job.base.described if job.base else None
        return base if base and base.origin.layout == self.name else None

    def _for_writing(self, model: Model, job: Job) -> Self:
        """Return this layout with the form of experts of `--experts`, the source or the base."""
        if form := job.options.experts:
            if form not in self.tables:
                raise RefoldError(f"--experts {form}: {self.file.path} has no such form.")
            return self._in_form(self.tables[form])
        if len(self.tables) > 1 and model.origin.layout == self.name:
            return self._in_form(model.table)
        if len(self.tables) > 1 and job.base and job.base.has_weights and self._own_base(job):
            return self._in_form(job.base.load().table)
        return self

    def _in_form_of(self, model: Model, stored: Tensors) -> Self:
        tables = list(self.tables.values())
        return self._in_form(tables[best_table(model, tables, stored)])

    def _in_form(self, table: Table) -> Self:
        return type(self)(self.file, {"": table})

    def typed(self, entries: list[Entry], model: Model, job: Job) -> Tensors:
        typed = super().typed(entries, model, job)
        names = {n: (n in model.extras and self.file.extras.stored(n)) or n for n in typed}
        return rename_state(typed, names, self.file.path)

    def native_keys(self, model: Model) -> Document:
        native = super().native_keys(model)
        stated = model.origin.config or {}
        native |= {key: stated[key] for key in _OF_ITS_CLASS if key in stated}
        if self.file.like != "hf":
            return native
        # Its config class is the family's, with a few more keys.
        family = model.known_family
        own = {
            key: value for key, value in model.config_as_saved().items() if key in family.renamed
        }
        return in_hf(family).respell(native | own, model.facts)
