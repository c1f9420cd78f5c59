"""`peft`: adapter_config.json beside the factors, under the names of the model's modules."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from refold.basics.errors import RefoldError
from refold.containers.distcp import is_distributed
from refold.containers.documents import Document, json_file, read_json
from refold.containers.output import OutputFile, plain_file
from refold.containers.shards import WEIGHT_SUFFIXES, read_set, read_weights, write_weight_file
from refold.containers.weight_set import WeightSet
from refold.layouts.common import hf_folder
from refold.layouts.common.adapter_base import base_model, leave_files, stated_alpha
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.peft import config as peft_config
from refold.layouts.peft import keys as peft_keys
from refold.layouts.peft.config import (
    CONFIG,
    DESCRIPTIVE,
    NEWER_SELECTING,
    SELECTING,
    TOKEN_IDS,
    TOKENS_ALONE,
)
from refold.lora import fusing, heads, naming
from refold.lora.naming import Naming
from refold.lora.stored_names import require_found
from refold.model.adapter import ALPHA, SETTINGS, Adapter, TrainedTokens, Update
from refold.model.family import Family
from refold.model.job import Job
from refold.model.model import Origin
from refold.model.roles import BIAS, WEIGHT
from refold.spellings.hf import expert_forms, hf_table
from refold.storage.folder import Source
from refold.storage.public_names import model_name
from refold.tensors.notes import Notes
from refold.tokenizers.side_files import side_files

MODULE_NAMES = "module_names"  # the layout whose names the written adapter has
_BASE_NAME = "base_model_name_or_path"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_MODEL_WEIGHTS = ("model", "pytorch_model", "consolidated")


@dataclass(frozen=True)
class _PeftOrigin(Origin):
    spelling: naming.Naming | None = None


def _spelling_as_read(adapter: Adapter) -> naming.Naming | None:
    return adapter.origin.spelling if isinstance(adapter.origin, _PeftOrigin) else None


class Peft(Layout[Adapter]):
    name = "peft"
    summary = "LoRA and DoRA as PEFT and vLLM load them"
    kind = "adapter"
    flags = ("container", "experts")
    settings = (*SETTINGS, MODULE_NAMES)

    def holds(self, family: Family) -> bool:
        return True

    def detect(self, source: Source) -> str | None:
        folder, file = source.folder, source.file
        if file in (CONFIG, *_WEIGHTS):
            return f"it is named {file}"
        if file is None:
            names = folder.names()
            if any(n.startswith(_MODEL_WEIGHTS) and n.endswith(WEIGHT_SUFFIXES) for n in names):
                return None
            if is_distributed(folder) and not any(map(folder.has, _WEIGHTS)):
                return None  # a trainer's state dict, which may hold the frozen weights too
            return next((f"it has {name}" for name in (CONFIG, *_WEIGHTS) if name in names), None)
        likely = folder.has(CONFIG) or any(word in file.lower() for word in ("adapter", "lora"))
        if likely and file.endswith(WEIGHT_SUFFIXES) and not file.startswith(_MODEL_WEIGHTS):
            names = list(source.once(_weights).tensors)
            if any(".lora_A" in name for name in names):
                return "it holds LoRA factors"
        return None

    def open(self, source: Source, job: Job) -> Checkpoint:
        weights = source.once(_weights)
        return Checkpoint(source, [weights.tensors], stated_config(source), weights)

    def read(self, checkpoint: Checkpoint, job: Job) -> Adapter:
        source, where = checkpoint.source, checkpoint.source.name
        config = dict(checkpoint.config or {})
        given = {key: job.setting(key, config.get(key)) for key in SETTINGS if key != ALPHA}
        for key, value in given.items():
            if config.get(key) not in (None, value):
                job.notes.edited(key)
        config |= given
        peft_config.require_plain_lora(config, where)
        if config.get("peft_type") != TOKENS_ALONE:
            config[ALPHA] = stated_alpha(config.get(ALPHA), where, job)
        [stored] = hf_folder.without_training_state(checkpoint, job.notes)
        updates, saved, tokens = peft_keys.read_keys(stored, config, where, job.notes)
        description = {key: config[key] for key in DESCRIPTIVE if key in config}
        files = side_files(source, configured=checkpoint.config is not None)
        base = base_model(job)
        origin = Origin(self.name, config)
        adapter = Adapter(base, updates, saved, description, files, origin, tokens=tokens)
        if base.family is None:
            return adapter
        if not naming.is_multimodal(base):
            base = heads.as_trained(base, adapter)
        spelling = naming.spelling_of(adapter, base)
        adapter = naming.with_roles(adapter, base, spelling)
        if not naming.is_multimodal(base):  # whose other towers have no roles
            strangers = [t for t in (*adapter.updates, *adapter.tokens) if isinstance(t, str)]
            require_found(strangers, naming.stored_names(base, spelling), where)
        return replace(adapter, origin=_PeftOrigin(self.name, config, spelling=spelling))

    def write(self, content: Adapter, job: Job) -> Draft:
        spelling = _choose_spelling(content, job)
        named = naming.with_names(content, spelling, job) if spelling else content
        updates = {str(name): update for name, update in named.updates.items()}
        saved = {str(name): tensor for name, tensor in named.saved.items()}
        tokens = {str(name): trained for name, trained in named.tokens.items()}
        source = content.origin.config if content.origin.layout == self.name else None
        if source and "r" in source and spelling == _spelling_as_read(content):
            selection = _same_selection(source)
        else:
            selection = _selection(named, spelling)
        if updates:
            updates = _even_out_scales(updates, job.notes)
            config = _description(content, job) | selection | _scale_fields(updates, selection)
        else:
            config = _of_tokens_alone(content, tokens, job)
        if config.get("target_parameters"):
            config["lora_dropout"] = 0.0  # PEFT refuses any other
        if not source:
            leave_files(content, job.notes)
        tensors = fusing.cast_factors(peft_keys.write_keys(updates, saved, tokens), job, self.name)

        def files() -> list[OutputFile]:
            return [
                write_weight_file(_WEIGHTS[job.options.container == "torch"], tensors),
                json_file(CONFIG, dict(sorted(config.items()))),
                *(plain_file(name, blob) for name, blob in content.files.items() if source),
            ]

        return Draft([tensors], files)


def stated_config(source: Source) -> Document | None:
    return read_json(source.folder.open(CONFIG)) if source.folder.has(CONFIG) else None


def _weights(source: Source) -> WeightSet:
    name = source.file if source.file != CONFIG else None
    name = name or next(filter(source.folder.has, _WEIGHTS), None)
    if name is None and is_distributed(source.folder):
        return read_weights(Source(source.folder))
    return read_set(source.folder, name or _WEIGHTS[0])


def _choose_spelling(adapter: Adapter, job: Job) -> Naming | None:
    """Return the names to write: by default transformers', in the form that the adapter had."""
    base, form, dialect = adapter.base, job.options.experts, job.setting(MODULE_NAMES, "hf")
    if form or dialect != "hf" or not adapter.hf_names:
        fusing.require_base(adapter, "renaming its modules")
    if (family := base.family) is None:
        return None
    if form and not family.sparse:
        raise RefoldError("--experts needs a mixture of experts of a family that refold knows.")
    if dialect != "hf":
        tables = naming.dialects(base)
        return Naming(tables[job.setting(MODULE_NAMES, None, tuple(tables))])
    spelling, came = naming.hf_spelling(base, form), _spelling_as_read(adapter)
    if not isinstance(came, Naming):
        return spelling
    same = not form and any(came.table == hf_table(family, other) for other in expert_forms(family))
    return Naming(came.table if same else spelling.table, came.prefixes)


def _description(adapter: Adapter, job: Job) -> Document:
    """Return a donor's fields, then the adapter's own, then the name of `--base`, with no path."""
    source = job.base.source if job.base else None
    donor = stated_config(source) if source and source.file in (None, CONFIG) else None
    fields = DESCRIPTIVE | adapter.description
    if donor is not None:
        fields |= {key: donor[key] for key in DESCRIPTIVE if key in donor}
    elif source and not fields[_BASE_NAME]:
        fields[_BASE_NAME] = source.folder.hub_name or source.folder.base_name
    if isinstance(stated := fields[_BASE_NAME], str) and model_name(stated) != stated:
        fields[_BASE_NAME] = model_name(stated)
        job.notes.add("info", f"{_BASE_NAME} is now {model_name(stated):.200}, without its path.")
    return fields


def _of_tokens_alone(adapter: Adapter, tokens: Mapping[str, TrainedTokens], job: Job) -> Document:
    if not tokens:
        raise RefoldError("The adapter holds only whole tensors. Merge it with --lora instead.")
    fields = {k: v for k, v in _description(adapter, job).items() if k != "lora_dropout"}
    return fields | {
        "peft_type": TOKENS_ALONE,
        "target_modules": sorted(_modules(tokens, WEIGHT)),
        "token_indices": list(next(iter(tokens.values())).ids),
    }


def _same_selection(source: Document) -> Document:
    """Return the source's choice of modules, with the sets that PEFT saves as lists sorted."""
    fields = {key: source.get(key) or default for key, default in SELECTING.items()}
    fields["layers_to_transform"] = source.get("layers_to_transform")  # 0 is a layer
    fields |= {key: source[key] for key in NEWER_SELECTING if source.get(key)}
    sets = ("target_modules", "exclude_modules", "target_parameters")
    return fields | {k: sorted(v, key=str) for k in sets if isinstance(v := fields.get(k), list)}


def _selection(adapter: Adapter, spelling: Naming | None) -> Document:
    """Short names where they select exactly the adapted modules, and whole paths otherwise."""
    names = {str(name): str(name) for name in adapter.updates}
    parameters = {str(name) for name, u in adapter.updates.items() if len(u.shape) == 3}
    if spelling:
        found = {spelling.name(s): s for s in fusing.model_slots(spelling.table, adapter.base)}
        if any(slot.row.stacked for slot in found.values()):  # then a router is no linear layer
            parameters |= {n for n in names.keys() & found if found[n].row.roles == ("router",)}
        if not naming.is_multimodal(adapter.base):
            shared = {_ending(name) for name in found.keys() - names}
            names |= {name: _ending(name) for name in names if _ending(name) not in shared}
    whole = _modules(adapter.saved.keys() - names - adapter.tokens.keys(), WEIGHT)
    fields = SELECTING | {
        "bias": "all" if _modules(adapter.saved, BIAS) - whole else "none",
        "modules_to_save": sorted(whole) or None,
        "target_modules": sorted(_modules((names[n] for n in names.keys() - parameters), WEIGHT)),
    }
    if adapter.tokens:
        each = adapter.tokens.items()
        fields[TOKEN_IDS] = {str(n).removesuffix(f".{WEIGHT}"): list(t.ids) for n, t in each}
    if parameters:
        fields["target_parameters"] = sorted({names[name] for name in parameters})
    return fields


def _modules(tensors: Iterable[object], part: str) -> set[str]:
    """Return the modules that own a tensor of this name."""
    return {name.rpartition(".")[0] for name in map(str, tensors) if name.endswith(f".{part}")}


def _ending(name: str) -> str:
    """Return a tensor's own name after that of its module."""
    return ".".join(name.split(".")[-2:])


def _even_out_scales(updates: dict[str, Update], notes: Notes) -> dict[str, Update]:
    """Give every module one scale, since vLLM reads neither `alpha_pattern` nor `rank_pattern`."""
    if len({round(update.scale, 12) for update in updates.values()}) == 1:
        return updates
    cause = "Modules differ in scale, which vLLM ignores"
    if not notes.mend("alpha_pattern", f"{cause}, so B now holds the difference."):
        notes.refuse("alpha_pattern", f"{cause}.")
        return updates
    scale = fusing.common_scale(updates.values())
    return {name: fusing.with_scale(update, scale, name, notes) for name, update in updates.items()}


def _scale_fields(updates: Mapping[str, Update], selection: Document) -> Document:
    parameters = set(peft_config.names_in(selection, "target_parameters", CONFIG))
    matched = {
        name.removesuffix(f".{WEIGHT}")
        if parameters.isdisjoint(peft_config.suffixes(name))
        else name: u
        for name, u in updates.items()
    }
    return peft_config.scaling(matched)


LAYOUT = Peft()
