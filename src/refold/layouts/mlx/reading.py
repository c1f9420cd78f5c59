"""Reading a model that mlx-lm or mlx-vlm saved."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.catalog import families_called, family_named, multimodal_of, wrappers
from refold.catalog.tower_layouts import with_stored_towers
from refold.containers.documents import Document
from refold.layouts.common import hf_folder
from refold.layouts.common.layout import Checkpoint
from refold.layouts.common.reconcile import BEYOND, restore_facts
from refold.layouts.common.resolve_config import describe, overridden_in_place
from refold.layouts.mlx import modules
from refold.layouts.mlx.names import MLX, QUANTIZATION
from refold.layouts.mlx.vlm import find_vlm_family
from refold.model.config import TIED
from refold.model.family import Family
from refold.model.job import Job
from refold.model.layer_names import tower_sections
from refold.model.mapping.assembly import assemble
from refold.model.mapping.slots import slots
from refold.model.model import Model, Origin, Wrapper, add_prefix
from refold.model.multimodal import OUTSIDE, TEXT
from refold.model.spelling import Prefixes, Unsupported
from refold.spellings.mlx import find_stray_keys, in_mlx, mlx_table
from refold.storage.folder import Source
from refold.tensors.tensor import Tensors
from refold.tokenizers.side_files import side_files


def without_types(config: Document) -> Document:
    plain = hf_folder.restate_types(config, None)
    return {key: value for key, value in plain.items() if key != QUANTIZATION}


def describe_model(source: Source, job: Job) -> Model:
    """Return the model of a config.json, without tensors."""
    stated = hf_folder.config_of(source)
    if stated is None:
        raise RefoldError(f"{source.name}: has no config.json, which an MLX model needs.")
    config = without_types(stated)
    inner = _language_config(config)
    model = describe(inner, job, {TIED: False}, complete=True)
    model = replace(model, origin=Origin(MLX, without_types(stated)))
    if (reason := _why_unknown(model, config | inner)) or not model.family:
        config = overridden_in_place(config, job.fact_overrides)
        model = replace(model, family=None, config=config, refusal=reason)
    return replace(model, files=side_files(source))


def _language_config(config: Document) -> Document:
    if multimodal_of(config):  # mlx-lm drops the section by which a wrapper is known
        inner = wrappers.language_config({"vision_config": {}} | config)
        family = family_named(inner.get("model_type"))
        return _restore(inner, find_vlm_family(family, config) or family) if family else inner
    inner = wrappers.language_config(config)
    kind = inner.get("model_type")
    named = (f for f in families_called(kind) if (own := in_mlx(f)) and own.name == kind)
    claimed = (f for f in named if not (claims := f.spelling(MLX).claims) or claims(inner))
    family = next(claimed, None) or family_named(kind)
    if family is None or (spelling := in_mlx(family)) is None:
        return inner
    inner = _restore(inner, family)
    if spelling.name != kind:
        return inner
    return {k: v for k, v in inner.items() if k != "architectures"} | {"model_type": family.name}


def _restore(config: Document, family: Family) -> Document:
    """Return a config with transformers' keys for MLX's own, and with what a mend changed."""
    spelling = in_mlx(family)
    for key, fact in spelling.keys.items() if spelling else ():
        if isinstance(fact, str) and key in config:
            config = {k: v for k, v in config.items() if k != key} | {fact: config[key]}
    return restore_facts(
        {k: v for k, v in config.items() if k != BEYOND}, config.get(BEYOND), family
    )


def _why_unknown(model: Model, config: Document) -> str | None:
    if model.family is None:
        return None
    spelling = in_mlx(stored_family(model))
    if spelling is None:
        stated = model.family.mlx
        cause = stated.reason if isinstance(stated, Unsupported) else "mlx-lm has no code for it"
    elif config.get("model_file"):
        cause = "its config names code of its own"
    elif stray := find_stray_keys(config, stored_family(model), spelling):
        cause = f"its config sets {stray[0]}, which mlx-lm obeys and transformers ignores"
    else:
        return None
    return f"refold can only reshard, decode and cast this {model.family.name} model: {cause}."


def stored_family(model: Model) -> Family:
    """Return the family that MLX runs: its own, its equal on text, or as mlx-vlm spells it."""
    family, origin = model.known_family, model.origin
    if in_mlx(family) or not family.alone:
        return family
    only_in_vlm = find_vlm_family(family, origin.config or {}) if origin.layout == MLX else None
    return family.alone.family or only_in_vlm or family


def read_model(checkpoint: Checkpoint, job: Job) -> Model:
    model, [stored] = describe_model(checkpoint.source, job), checkpoint.ranks
    settings = (checkpoint.config or {}).get(QUANTIZATION)
    settings = settings if isinstance(settings, dict) else {}
    if model.family is None:
        return replace(model, extras=modules.join_modules(stored, settings, {}))
    config, family = model.origin.config or {}, stored_family(model)
    prefixes, beside = prefixes_among(stored, model), find_vlm_family(model.family, config)
    if beside and prefixes and not all(name.startswith(prefixes[0][1]) for name in stored):
        family, prefixes = beside, beside.spelling(MLX).prefixes
    table = mlx_table(family)
    found = slots(table, model.possible_keys(), model.geometry, model.layers) if settings else []
    widths = {add_prefix(slot.name, prefixes): slot.shape[-1] for slot in found if slot.shape}
    tensors = modules.join_modules(stored, settings, widths)
    if not prefixes:
        return assemble(model, table, [tensors], carry=True)
    inside, outside = tuple(new for _, new in prefixes), tuple(pair[::-1] for pair in prefixes)
    towers = {name: tensor for name, tensor in tensors.items() if not name.startswith(inside)}
    language = {add_prefix(name, outside): t for name, t in tensors.items() if name not in towers}
    model = _with_towers(model, towers, prefixes, by_roles=family is beside)
    return assemble(model, table, [language], carry=True)


def _with_towers(model: Model, towers: Tensors, prefixes: Prefixes, *, by_roles: bool) -> Model:
    """Return the model in its wrapper. Towers that refold cannot name keep mlx-vlm's names."""
    config = model.origin.config or {}
    if not towers:  # mlx-lm has left them out
        config = {key: value for key, value in config.items() if key not in tower_sections(config)}
    wrapper = Wrapper(config, TEXT if TEXT in config else None, prefixes, MLX)
    by_name = replace(model, wrapper=wrapper, extras=towers)
    if by_roles:
        with suppress(RefoldError):
            return with_stored_towers(model, wrappers.without_language(by_name), MLX, towers)
    return by_name


def prefixes_among(names: Collection[str], model: Model) -> Prefixes:
    """Return where these names have the language model, if it lies in a multimodal one."""
    [(plain, inside)] = stored_family(model).spelling(MLX).prefixes or OUTSIDE
    return ((plain, inside),) if any(name.startswith(inside) for name in names) else ()
