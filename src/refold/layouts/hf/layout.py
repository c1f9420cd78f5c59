"""`hf`: what stock transformers loads. It also carries architectures that refold does not know."""

from dataclasses import dataclass, replace

from refold.containers.documents import json_file
from refold.containers.output import OutputFile
from refold.containers.shards import find_weights, write_weight_file
from refold.errors import RefoldError
from refold.families.common import wrappers
from refold.job import Job
from refold.layouts.common import hf_folder
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.common.resolve_config import describe
from refold.layouts.hf.config import copied_config, stock_config, warn_if_unloadable
from refold.lazy.tensor import Tensors
from refold.mapping.assembly import Entry, assemble, disassemble, require_roles_only
from refold.mapping.slots import slots
from refold.mapping.table import Table
from refold.model.config import Config, lookup, updated
from refold.model.family import Family
from refold.model.model import Model, Origin
from refold.model.roles import EXPERT_ROLES, HEAD
from refold.quantize.policy import TypePolicy
from refold.schemes import mxfp4_pairs
from refold.schemes.copying import Release, changes_types
from refold.schemes.reading import unpacked, without_zero_biases
from refold.schemes.scheme import KEY, UnknownSchemeError, scheme_files, settings_in
from refold.schemes.to_fp8 import to_fp8
from refold.schemes.undecodable import undecodable
from refold.side_files import carried_files, side_files
from refold.storage.folder import Source

_FP8 = "fp8"
_MXFP4_FORM = "mxfp4"
_MXFP4_CONFIG = {
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
    "quant_method": "mxfp4",
}


@dataclass(frozen=True)
class _Stored:
    """What only a copy needs to know about its source."""

    release: Release | None = None
    head: bool = False
    expert_form: str | None = None


class HuggingFace(Layout[Model]):
    name = "hf"
    summary = "what stock transformers loads, without remote code"
    flags = (*hf_folder.FLAGS, "experts")
    quants = (_MXFP4_FORM, _FP8)

    def holds(self, family: Family) -> bool:
        return not family.unloadable

    def detect(self, source: Source) -> str | None:
        config, weights = hf_folder.config_of(source), source.once(find_weights)
        if config is not None:
            return f"config.json has the model_type {config.get('model_type')!r:.60}"
        return weights and f"{weights} holds tensors, and there is no config"

    def open(self, source: Source, job: Job) -> Checkpoint:
        return hf_folder.open_folder(source, job)

    def describe(self, source: Source, job: Job) -> Model:
        config = hf_folder.config_of(source)
        model = describe(wrappers.language_config(config or {}), job, complete=config is not None)
        if model.family is None:
            model = _without_family(model, config, job)
        files = side_files(source, configured=config is not None)
        return replace(model, files=files, origin=Origin(self.name, config))

    def read(self, checkpoint: Checkpoint, job: Job) -> Model:
        model = self.describe(checkpoint.source, job)
        [stored] = hf_folder.without_training_state(checkpoint, job)
        if not stored:
            raise RefoldError(f"{checkpoint.source.name}: holds no tensors.")
        if (
            model.family
            and wrappers.is_wrapper(checkpoint.config)
            and not wrappers.finds_language_model(model, model.family.names, stored)
        ):
            model = _without_family(model, checkpoint.config, job)
        family, tensors, view = model.family, stored, model
        if family and _MXFP4_FORM in family.expert_forms:
            tensors = mxfp4_pairs.paired(stored)
            if lookup(model.config, f"{KEY}.quant_method") == _MXFP4_FORM:
                view = replace(model, config=model.config | {KEY: None})
        try:
            weights = unpacked(tensors, view, checkpoint.source, job)
        except UnknownSchemeError as error:
            return _only_copyable(
                model, stored, f"{checkpoint.source.name}: {error}", checkpoint, job
            )
        release = None
        if weights != tensors or settings_in(view.config):
            release = Release(stored, weights, scheme_files(checkpoint.source))
        if family is None:
            return _remembering(replace(model, extras=weights), _Stored(release))
        model, weights = wrappers.unwrap(model, family.names, weights, checkpoint.config)
        form, table = _stored_table(model, weights)
        model = assemble(model, table, [without_zero_biases(weights, model, table, job)])
        # A training checkpoint, which has no shards, stores a tied head only by accident.
        released = bool(checkpoint.weights and checkpoint.weights.shards)
        return _remembering(model, _Stored(release, released and HEAD in model.tensors, form))

    def write(self, content: Model, job: Job) -> Draft:
        model, form = content, _expert_form(content, job)
        entries, release = self._entries(model, form, job), _as_stored(model).release
        typed: Tensors = {}
        scheme: Config | None = None
        settings: list[OutputFile] = []
        if release and (tensors := release.copy(entries, model, job)):
            config, settings = copied_config(model), release.output_files(job)
        else:
            if form == _MXFP4_FORM:
                typed = mxfp4_pairs.with_mxfp4_experts(entries, model, job, self.name)
                tensors = mxfp4_pairs.unpaired(typed)
                stated = lookup(model.config, f"{KEY}.quant_method") == _MXFP4_FORM
                scheme = model.config[KEY] if stated else _MXFP4_CONFIG
            elif job.options.quant == _FP8:
                tensors, scheme = to_fp8(entries, model, job)
            else:
                policy = TypePolicy(model, job, self.name)
                tensors = {entry.name: policy.apply(entry) for entry in entries}
            config = stock_config(model, scheme, job)
        warn_if_unloadable(model, form, job)
        if (
            config is None
            and not settings
            and job.output_name.endswith(".safetensors")
            and not job.options.container
        ):
            return Draft([tensors], lambda: [write_weight_file(job.output_name, tensors)], False)

        def files() -> list[OutputFile]:
            configs = [] if config is None else [json_file(hf_folder.CONFIG, config)]
            weights = hf_folder.weight_files(tensors, job)
            return [*weights, *configs, *settings, *carried_files(model, self.name, job)]

        return Draft([tensors], files, typed=typed)

    def _entries(self, model: Model, form: str | None, job: Job) -> list[Entry]:
        copying = model.origin.layout == self.name
        if not copying and (model.wrapper or not model.family):
            require_roles_only(model, self.name)
        entries: list[Entry] = []
        if family := model.family:
            if family.unloadable:
                raise RefoldError(
                    f"{family.unloadable}, and stock transformers has no class for it. "
                    f"It can go to --to {model.origin.layout} or --to rtp-llm."
                )
            if _as_stored(model).head:  # a copy keeps even a stored tied head
                model = model.with_head()
            [entries] = disassemble(model, family.table(form), self.name)
        return wrappers.rewrapped(entries, model, copying)


def _without_family(model: Model, stated: Config | None, job: Job) -> Model:
    """Its tensors travel by name, and the config's keys mean nothing here, so all are kept."""
    config = model.config if stated is None else updated(stated, job.fact_overrides)
    return replace(model, family=None, config=config)


def _remembering(model: Model, stored: _Stored) -> Model:
    return replace(model, origin=replace(model.origin, details=stored))


def _as_stored(model: Model) -> _Stored:
    details = model.origin.details
    return details if isinstance(details, _Stored) else _Stored()


def _only_copyable(
    model: Model, stored: Tensors, refusal: str, checkpoint: Checkpoint, job: Job
) -> Model:
    """A release that cannot be decoded, as a model that can only be copied."""
    options = job.options
    if changes_types(options) or options.lora or options.experts:
        raise RefoldError(refusal)
    job.notes.add("warning", refusal)
    tensors = undecodable(stored, refusal)
    model = replace(_without_family(model, checkpoint.config, job), extras=tensors, refusal=refusal)
    return _remembering(model, _Stored(Release(stored, tensors, scheme_files(checkpoint.source))))


def _stored_table(model: Model, stored: Tensors) -> tuple[str | None, Table]:
    """The form of experts, or the older spelling, whose table has the most names present."""
    family = model.known_family
    forms: list[str | None] = [*family.expert_forms] or [None]
    tables = [(form, family.table(form)) for form in forms]
    tables += [(None, table) for table in family.older_names]
    if len(tables) == 1:
        return tables[0]
    keys = model.implied_keys()
    first = min((key.layer or 0 for key in keys if key.role in EXPERT_ROLES), default=0)
    keys = [key for key in keys if key.layer == first]

    def roles_present(table: Table) -> int:
        found = slots(table, keys, model.geometry, model.layers)
        return sum(len(slot.keys) for slot in found if slot.name in stored)

    return max(tables, key=lambda pair: roles_present(pair[1]))


def _expert_form(model: Model, job: Job) -> str | None:
    options = job.options
    forms = model.family.expert_forms if model.family else {}
    if options.experts and not forms:
        raise RefoldError("--experts needs a mixture of experts of a family that refold knows.")
    if options.quant == _MXFP4_FORM:
        if _MXFP4_FORM not in forms or options.experts == "split":
            raise RefoldError("In the hf layout, --quant mxfp4 is for GPT-OSS with fused experts.")
        return _MXFP4_FORM
    if options.quant == _FP8 and _MXFP4_FORM in forms:
        raise RefoldError("transformers has no FP8 form of GPT-OSS's experts. Use --quant mxfp4.")
    as_stored = not (options.dtype or options.quant or options.experts == "split")
    if as_stored and _MXFP4_FORM in forms and mxfp4_pairs.experts_are_mxfp4(model.tensors):
        return _MXFP4_FORM
    source = _as_stored(model)
    copied = source.expert_form if source.release and not changes_types(options) else None
    return options.experts or copied or next(iter(forms), None)


LAYOUT = HuggingFace()
