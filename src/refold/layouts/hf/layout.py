"""`hf`: what stock transformers loads. It also carries architectures that refold does not know."""

from collections.abc import Collection
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.containers.documents import json_file
from refold.containers.output import OutputFile
from refold.containers.shards import find_weights, write_weight_file
from refold.layouts.common import hf_folder, hf_forms
from refold.layouts.common.hf_model import (
    HF,
    HfOrigin,
    describe_hf_model,
    misread_forms,
    read_hf_model,
)
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.hf import state_dict
from refold.layouts.hf.config import copied_config, stock_config
from refold.layouts.hf.engine import as_transformers_runs
from refold.layouts.hf.own_class import find_lost_class, restore_class
from refold.layouts.hf.own_code import make_loadable
from refold.model.config import Config
from refold.model.family import Family
from refold.model.job import Job
from refold.model.mapping.assembly import Entry, disassemble, require_roles_only, with_the_rest
from refold.model.model import Model
from refold.model.module_files import written_modules
from refold.model.options import Options
from refold.model.spelling import Spelling
from refold.quantize.policy import TypePolicy
from refold.quantize.releases import expert_types
from refold.quantize.releases.copying import changes_types
from refold.quantize.releases.quant_names import LIKE_BASE, QUANTS
from refold.spellings.hf import expert_forms, hf_table
from refold.storage.folder import Source
from refold.tensors.tensor import Tensors
from refold.tokenizers.side_files import carried_files


class HuggingFace(Layout[Model]):
    name = HF
    summary = "what stock transformers loads, without remote code"
    flags = (*hf_folder.FLAGS, "experts", "imatrix")
    containers = ("safetensors", "torch", hf_folder.DISTRIBUTED)
    quants = (*expert_types.QUANTS, *QUANTS)
    quant_settings = QUANTS
    holds_towers = True

    def holds(self, family: Family) -> bool:
        return bool(family.spellings("hf"))

    def spellings(self, family: Family) -> list[Spelling]:
        own = {fact: key for key, fact in family.renamed.items()}
        keys = {own.get(fact, fact): fact for fact in family.defaults}
        return [
            replace(
                each, name=form, rows=hf_table(family, form or None), keys={**keys, **each.keys}
            )
            for each in family.spellings("hf")
            for form in [*each.forms] or [""]
        ]

    def auxiliary_roles(self, family: Family) -> Collection[str]:
        return family.roles

    def placed_extras(self, model: Model, job: Job) -> Collection[str]:
        own = find_lost_class(model, job)
        return model.extras if own and not own.misfits and job.base and job.base.has_weights else ()

    def detect(self, source: Source) -> str | None:
        config, weights = hf_folder.config_of(source), source.once(find_weights)
        if config is not None:
            return f"config.json has the model_type {config.get('model_type')!r:.60}"
        return weights and f"{weights} holds tensors, and there is no config"

    def open(self, source: Source, job: Job) -> Checkpoint:
        return hf_folder.open_folder(source, job.notes)

    def describe(self, source: Source, job: Job) -> Model:
        return describe_hf_model(source, hf_folder.config_of(source), job)

    def read(self, checkpoint: Checkpoint, job: Job) -> Model:
        return read_hf_model(checkpoint, job)

    def write(self, content: Model, job: Job) -> Draft:
        if job.imatrix and job.options.quant not in QUANTS:
            raise RefoldError("--imatrix has no effect in hf without --quant int4 or int8.")
        content = make_loadable(content, job.base.described if job.base else None, job.notes)
        content, own = restore_class(content, job)
        job = expert_types.with_type_of_base(content, job)
        form = _expert_form(content, job.options, own.form if own else None)
        if as_loaded := job.options.container == hf_folder.DISTRIBUTED:
            form = state_dict.choose_form(content, job.options)
            content = state_dict.with_bias_copy(content)
        model = as_transformers_runs(content, form, job)
        if as_loaded:  # and so decoded
            entries, release = state_dict.list_entries(model, form, job.notes), None
        else:
            entries, release = _entries(model, form), _origin(model).release
        typed: Tensors = {}
        scheme: Config | None = None
        settings: list[OutputFile] = []
        if release and (tensors := release.copy(entries, model, job)):
            config, settings = copied_config(model), release.output_files(job)
        else:
            if form in expert_types.QUANTS:
                tensors, typed, scheme = expert_types.encode_experts(entries, model, job)
            elif job.options.quant:
                from refold.quantize.releases.writers import writer_for

                writer = writer_for(entries, model, job, release)
                (tensors, scheme), settings = writer.write(), writer.files()
            else:
                policy = TypePolicy(model, job, self.name)
                tensors = {entry.name: policy.apply(entry) for entry in entries}
            config = stock_config(model, scheme, job)
        if own and config:
            config = own.complete(config)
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
            if model.modules:
                configs += written_modules(model.modules, model.facts["hidden_size"])
            carried = carried_files(model, self.name, job, with_code="auto_map" in (config or {}))
            return [*weights, *configs, *settings, *carried]

        read_with = {"model_type": model.known_family.name} if own else {}
        return Draft([tensors], files, typed=typed, content=model, read_with=read_with)


def _entries(model: Model, form: str | None) -> list[Entry]:
    copying = model.origin.layout == HF
    if (model.wrapper and model.wrapper.layout != HF) or not (copying or model.family):
        require_roles_only(model, HF)
    entries: list[Entry] = []
    if family := model.family:
        family.spelling(HF)  # refuses a family that transformers lacks
        stored = model.with_head() if copying and model.origin.stored_head else model
        [entries] = disassemble(stored, hf_table(family, form), HF)
        entries = hf_forms.as_stored(model, entries, copying)
    return with_the_rest(entries, model, copying)


def _origin(model: Model) -> HfOrigin:
    return model.origin if isinstance(model.origin, HfOrigin) else HfOrigin()


def _expert_form(model: Model, options: Options, of_own_class: str | None) -> str | None:
    forms = expert_forms(model.family) if model.family else []
    if options.experts and options.experts not in forms:
        raise RefoldError(
            f"--experts {options.experts}: transformers has no such form of this model's experts."
            if forms
            else "--experts needs a mixture of experts of a family that refold knows."
        )
    source = _origin(model)
    keeps_form = options.quant == LIKE_BASE or not changes_types(options)
    copied = source.expert_form if source.release and keeps_form else None
    typed = expert_types.form_for(model, options)
    misread = misread_forms(model) if forms else {}
    if source.expert_form and forms[0] in misread and source.expert_form not in misread:
        copied = source.expert_form
    if options.quant:
        forms.sort(key=lambda form: form != "split")  # the form whose scales every engine reads
    usual = next((form for form in forms if form not in misread), None)
    return typed or options.experts or of_own_class or copied or usual


LAYOUT = HuggingFace()
