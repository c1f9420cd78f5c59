"""The config.json of an `hf` output."""

from refold.catalog.wrappers import around, language_config
from refold.containers.documents import Document
from refold.layouts.common.hf_folder import DTYPE_KEYS, restate_types
from refold.layouts.hf.own_class import IDENTITY
from refold.model.config import Config, with_version_4_keys
from refold.model.job import Job
from refold.model.layer_names import TEXT_SECTIONS
from refold.model.mapping.config_map import ConfigMap
from refold.model.model import Model
from refold.quantize import drift
from refold.quantize.releases.engine_classes import state_expert_type
from refold.quantize.releases.scheme import KEY, settings_in
from refold.spellings.hf import in_hf
from refold.tensors.codec import BF16


def copied_config(model: Model) -> Document | None:
    """Return the config, in the source's own spelling for a copy; None for a bare state dict."""
    source = _source_config(model)
    if model.family is None:
        return model.config or None
    if source is not None and (model.wrapper or _says_the_same(source, model)):
        return _with_changes(source, model)
    if model.wrapper and model.wrapper.from_base:
        return _with_changes(model.wrapper.config, model)
    if model.wrapper:
        return around(model, _fresh(model))
    return _fresh(model)


def stock_config(model: Model, scheme: Config | None, job: Job) -> Document | None:
    """Return the config for the job's types, with `scheme` as its `quantization_config`."""
    config = copied_config(model) or {}
    if not scheme and not config.keys() - {KEY}:
        return None
    dtype = job.options.dtype
    if not scheme and (settings_in(model.config) or model.main_codec.quantized):
        dtype = dtype or BF16
    elif _source_config(model) is None and model.family:
        dtype = dtype or model.dtype
    config = restate_types(config, dtype)
    if dtype and not config.keys() & DTYPE_KEYS:
        config["torch_dtype"] = dtype.dtype.name
    config |= {drift.CONFIG_KEY: True} if job.is_calibrated else {}
    if scheme or job.options.dtype or job.options.lora:  # the config is rewritten anyway
        config = _with_flat_rope(config, model)
    return config | state_expert_type(model, scheme) | {KEY: scheme} if scheme else config


def _with_flat_rope(config: Document, model: Model) -> Document:
    """Add the rope keys of transformers 4, which ignores `rope_parameters` without a word."""
    if sections := [key for key in TEXT_SECTIONS if isinstance(config.get(key), dict)]:
        return config | {key: _with_flat_rope(config[key], model) for key in sections}
    rope, flat = config.get("rope_parameters"), with_version_4_keys(config)
    if not isinstance(rope, dict) or "rope_parameters" in flat:
        return config
    if model.family:
        spelled = _respell(flat, model)
        own = {
            key: flat[fact]
            for key, fact in model.family.renamed.items()
            if fact in flat.keys() - config.keys()
        }
        flat = {key: value for key, value in (flat | own).items() if key in spelled.keys() | own}
    elif "rope_theta" not in rope:  # one set for each kind of layer, which only its family knows
        return config
    added = (
        key
        for key in flat
        if key.startswith(("rope_", "rotary_", "partial_rot")) or "_rope_" in key
    )
    return config | {
        key: flat[key] for key in added if config.get(key) is None and flat[key] is not None
    }


def _source_config(model: Model) -> Document | None:
    return model.origin.config if model.origin.layout == "hf" else None


def _says_the_same(source: Document, model: Model) -> bool:
    return with_version_4_keys(source) == model.config


def _with_changes(source: Document, model: Model) -> Document:
    """Return a wrapper's config, with what `--set` or the tensors changed in its language model."""
    stated = with_version_4_keys(language_config(source))
    changes = {key: value for key, value in model.config.items() if stated.get(key) != value}
    key = model.wrapper and model.wrapper.text_key
    if not changes:
        return source
    if not key:
        return _respell(with_version_4_keys(source) | changes, model)
    shared = {name: value for name, value in changes.items() if name in source}
    return source | shared | {key: _respell(with_version_4_keys(source[key]) | changes, model)}


def _respell(config: Config, model: Model) -> Config:
    return in_hf(model.known_family).respell(config, model.facts)


def _fresh(model: Model) -> Document:
    family = model.known_family
    config = {key: value for key, value in model.config_as_saved().items() if key != "auto_map"}
    classes = config.get("architectures") if model.extras else None  # a merged head of its own
    identity = {"architectures": classes or [family.architecture], "model_type": family.name}
    if family.own_code:  # its code goes by the names that its release gave it
        identity |= {key: model.config[key] for key in IDENTITY if key in model.config}
    for_others = ConfigMap(in_hf(family).keys).values(model.facts)
    return dict(sorted(_respell(for_others | config | identity, model).items()))
