"""The config.json of an `hf` output."""

from refold.containers.documents import Document, read_json
from refold.families.common.hf import in_hf
from refold.families.common.wrappers import around, language_config
from refold.layouts.common.hf_folder import DTYPE_KEYS, restated
from refold.model.config import Config, with_version_4_keys
from refold.model.job import Job
from refold.model.model import Model
from refold.quantize import drift
from refold.quantize.releases.scheme import KEY, settings_in
from refold.tensors.codec import BF16
from refold.tensors.notes import Notes


def copied_config(model: Model) -> Document | None:
    """None for a bare state dict. A copy keeps the source's own spelling."""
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
    """For tensors in the types that the job chose, with `scheme` as the `quantization_config`."""
    config = copied_config(model) or {}
    if not scheme and not config.keys() - {KEY}:
        return None
    dtype = job.options.dtype
    if not scheme and (settings_in(model.config) or model.main_codec.quantized):
        dtype = dtype or BF16
    elif _source_config(model) is None and model.family:
        dtype = dtype or model.dtype
    config = restated(config, dtype)
    if dtype and not config.keys() & DTYPE_KEYS:
        config["torch_dtype"] = dtype.dtype.name
    config |= {drift.CONFIG_KEY: True} if job.is_calibrated else {}
    return config | ({KEY: scheme} if scheme else {})


def _source_config(model: Model) -> Document | None:
    return model.origin.config if model.origin.layout == "hf" else None


def _says_the_same(source: Document, model: Model) -> bool:
    return with_version_4_keys(source) == model.config


def _with_changes(source: Document, model: Model) -> Document:
    """A wrapper's config, with whatever `--set` or the tensors changed in its language model."""
    stated = with_version_4_keys(language_config(source))
    changes = {key: value for key, value in model.config.items() if stated.get(key) != value}
    key = model.wrapper and model.wrapper.text_key
    if not changes:
        return source
    if not key:
        return _respelled(with_version_4_keys(source) | changes, model)
    shared = {name: value for name, value in changes.items() if name in source}
    return source | shared | {key: _respelled(with_version_4_keys(source[key]) | changes, model)}


def _respelled(config: Config, model: Model) -> Config:
    return in_hf(model.known_family).saved(config, model.facts)


def _fresh(model: Model) -> Document:
    family = model.known_family
    config = {key: value for key, value in model.config_as_saved().items() if key != "auto_map"}
    classes = config.get("architectures") if model.extras else None  # a merged head of its own
    identity = {"architectures": classes or [family.architecture], "model_type": family.name}
    return dict(sorted(_respelled(config | identity, model).items()))


def warn_if_unloadable(model: Model, form: str | None, notes: Notes) -> None:
    family = model.family
    if family is None:
        return
    bare = None if model.wrapper else in_hf(family).bare_form
    if form and form not in ((bare,) if bare else in_hf(family).loadable_forms):
        notes.add(
            "warning",
            f"transformers cannot load {family.name} with {form} experts: it would give them "
            "random weights without failing. For transformers, leave out --experts.",
        )
    for text, applies in in_hf(family).warnings.items():
        if applies(model.facts):
            notes.add("warning", text)
    tokenizer = model.files.get("tokenizer_config.json")
    if tokenizer and model.origin.layout != "hf" and "auto_map" in read_json(tokenizer):
        notes.add(
            "warning", "The model loads without remote code, but its tokenizer still names some."
        )
    vocabulary = model.files.get("tokenizer.model")
    if vocabulary and not tokenizer and vocabulary.head(5) == b"IQ== ":
        notes.add(
            "warning",
            "tokenizer.model is a tiktoken file, which transformers does not load alone. "
            "To add the HF tokenizer, give --base.",
        )
