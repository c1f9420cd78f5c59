"""Language models inside multimodal ones."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.catalog import multimodal_of
from refold.containers.documents import Document
from refold.containers.wrapper_names import rename_state
from refold.model.config import TIED, rope_type, with_version_4_keys
from refold.model.facts import SPECIAL_TOKENS
from refold.model.mapping.slots import slots
from refold.model.model import Model, Wrapper
from refold.model.multimodal import OUTSIDE, Multimodal
from refold.model.roles import EMBED
from refold.model.rows import Table
from refold.model.spelling import Prefixes
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensor

_TEXT_KEYS = ("text_config", "llm_config")
# Wrappers whose config is the language model's own, with more keys.
_FLAT_TYPES = {"llava_llama": "llama", "llava_mistral": "mistral", "llava_qwen2": "qwen2"}
_FLAT_CLASSES = {"LlavaLlamaForCausalLM": "llama", "LlavaMistralForCausalLM": "mistral"}
_NESTED = re.compile(r"model\.(?:language_model\.)+(.*)")
_OF_THE_WHOLE = ("torch_dtype", "dtype", "quantization_config", "tie_word_embeddings")
_OF_THE_WRAPPER = re.compile(
    r"architectures|model_type|(vision|audio|vq)_config|(?!bos|eos|pad).+_token_id"
)


def _text_key(config: Document) -> str | None:
    return next((key for key in _TEXT_KEYS if isinstance(config.get(key), dict)), None)


def language_config(config: Document) -> Document:
    """Return the language model's config, which is `config` itself unless that is a wrapper's."""
    key = _text_key(config)
    kind = multimodal_of(config) if key or config.keys() & {"vision_config", "vq_config"} else None
    if key:
        return _as_wrapped(_section(config, key), kind, config)
    if kind and not (kind.any_text and kind.text_key):  # transformers 4 kept these at the top
        inner = {k: v for k, v in config.items() if not _OF_THE_WRAPPER.fullmatch(k)}
        return _as_wrapped(inner, kind, config)
    classes = config.get("architectures")
    by_class = _FLAT_CLASSES.get(str(classes[0])) if isinstance(classes, list) and classes else None
    if name := by_class or _FLAT_TYPES.get(str(config.get("model_type"))):
        return {k: v for k, v in config.items() if k != "architectures"} | {"model_type": name}
    return config


def _section(config: Document, key: str) -> Document:
    shared = {name: config[name] for name in (*_OF_THE_WHOLE, *SPECIAL_TOKENS) if name in config}
    inner = {k: v for k, v in config[key].items() if v is not None or k not in shared}
    inner.pop("architectures", None)
    if "tie_word_embeddings" in shared:  # transformers ties by the wrapper's word
        inner.pop("tie_word_embeddings", None)
    return shared | inner


def _as_wrapped(inner: Document, kind: Multimodal | None, outer: Document) -> Document:
    """Add what a known wrapper decides about its language model."""
    if kind is None:
        return inner
    name = inner.get("model_type", kind.text) if kind.any_text else kind.text
    usual = {k: v for k, v in kind.text_defaults.items() if k not in with_version_4_keys(inner)}
    return (
        usual
        | inner
        | {"model_type": name}
        | {k: fact(outer) for k, fact in kind.text_facts.items()}
    )


def without_language(model: Model) -> Document:
    """Return what a wrapper's config says beyond its language model and the types of its files."""
    assert model.wrapper
    config = model.wrapper.config
    if model.wrapper.text_key is None:
        kind = multimodal_of(config)
        keys = (key for tower in (kind.towers if kind else ()) for key in tower.spelling("hf").keys)
        own = {key.partition(".")[0] for key in keys}
        return {k: v for k, v in config.items() if k in own or _OF_THE_WRAPPER.fullmatch(k)}
    dropped = (*_TEXT_KEYS, *_OF_THE_WHOLE, "auto_map")
    return {key: value for key, value in config.items() if key not in dropped}


def around(model: Model, inner: Document) -> Document:
    """Return a wrapper's whole config, with this config of its language model."""
    wrapper = model.wrapper
    assert wrapper
    kind = multimodal_of(wrapper.config)
    inner = {key: model.facts[key] for key in (kind.text_defaults if kind else ())} | inner
    own = ("architectures", *(kind.text_facts if kind else ()))
    inner = {key: value for key, value in inner.items() if key not in own}
    shared: Document = {TIED: bool(model.facts.get(TIED))}
    shared |= {wrapper.text_key: inner} if wrapper.text_key else inner
    return dict(sorted((wrapper.config | shared).items()))


def unwrap(
    model: Model, table: Table, stored: Mapping[str, Tensor], outer: Document | None
) -> tuple[Model, dict[str, Tensor]]:
    """Return the language model's tensors under their plain names.

    The other towers become `extras`.
    """
    prefixes = prefixes_in(model, table, stored)
    if outer is None or prefixes is None or not (is_wrapper(outer) or prefixes):
        return model, dict(stored)
    kind = multimodal_of(outer)
    prefixes = (
        *(p for p in (kind.also_saved if kind else ()) if _any_under(p[1], stored)),
        *prefixes,
    )
    # With no prefix the towers lie beside the layers, so the table's own names mark the boundary.
    own = tuple({name.partition("{")[0] for name in table})
    names, towers = {}, {}
    for name, tensor in stored.items():
        plain = [old + name[len(new) :] for old, new in prefixes if name.startswith(new)]
        if plain and (prefixes[0][1] or not name.startswith(own)):
            names[name] = plain[0]
        elif name.startswith(own):
            names[name] = name
        else:
            towers[name] = tensor
    inner = rename_state({name: stored[name] for name in names}, names, "The checkpoint")
    wrapper = Wrapper(outer, _text_key(outer), prefixes, model.origin.layout)
    return replace(model, wrapper=wrapper, extras=towers), inner


def undo_nesting(stored: Mapping[str, Tensor], config: Document | None) -> dict[str, str]:
    """Return the right name of each tensor that transformers 5.4 and 5.5 saved under a wrong one.

    They repeated `language_model`, and put the other towers inside it.
    """
    kind = multimodal_of(config or {})
    if kind is None:
        return {}
    tables = (tower.spelling("hf").rows for tower in kind.towers)
    towers = {name.removeprefix("model.").partition(".")[0] for rows in tables for name in rows}
    names = {}
    for name in stored:
        if match := _NESTED.fullmatch(name):
            inner = "" if match[1].partition(".")[0] in towers else "language_model."
            names[name] = f"model.{inner}{match[1]}"
    return {name: right for name, right in names.items() if right != name}


def _any_under(prefix: str, names: Collection[str]) -> bool:
    return any(name.startswith(prefix) for name in names)


def wrapper_in(config: Document) -> Wrapper:
    """Return the wrapper that a config describes, with its released names."""
    kind = multimodal_of(config)
    return Wrapper(config, _text_key(config), kind.prefixes if kind else OUTSIDE)


def loaded_as(model: Model) -> Prefixes:
    """Return the names of loaded modules that a multimodal model stores under other words."""
    kind = multimodal_of(model.wrapper.config) if model.wrapper else None
    return kind.loaded_as if kind else ()


def is_wrapper(config: Document | None) -> bool:
    return config is not None and language_config(config) is not config


def prefixes_in(model: Model, table: Table, names: Collection[str]) -> Prefixes | None:
    """Find the language model by its embedding: a vision tower may have its layers' names."""
    embedding = slots(table, [EMBED], model.geometry, model.layers)[0].name
    if embedding in names:
        return ()
    outer = [name.removesuffix(embedding) for name in names if name.endswith(f".{embedding}")]
    root, _, rest = embedding.partition(".")
    for inner in (f"{root}.language_model.", f"{root}.text_model.", ""):
        if inner + rest in names:
            return ((f"{root}.", inner),)
    return (("", outer[0]),) if len(outer) == 1 else None


def text_only(model: Model, notes: Notes) -> Model:
    """Return the language model alone."""
    if model.wrapper is None:
        return model
    for name in model.extras:
        notes.add("lossy", "Dropped by --text-only", name)
        notes.edited("--text-only")
    files = {name: blob for name, blob in model.files.items() if "processor" not in name}
    origin = replace(model.origin, config=None)
    return replace(model, wrapper=None, extras={}, strays=(), files=files, origin=origin)


def standing_alone(model: Model, notes: Notes) -> Model:
    """Return a language model that has left its wrapper as a family that needs none."""
    family = model.known_family
    alone = family.alone
    if alone is None or model.wrapper:
        return model
    kin = alone.family
    if kin is None:
        raise RefoldError(
            f"transformers has no class for a {family.name} model without its towers. "
            "Give the model that has them to --base, and leave out --text-only."
        )
    notes.add("info", f"Without its towers, a {family.name} model is a {kin.name} model.")
    known = {*kin.known_facts, *SPECIAL_TOKENS, "torch_dtype", "quantization_config"}
    config = {key: value for key, value in (model.facts | alone.facts).items() if key in known}
    # In text, the sections of a head all take the same position.
    scaling = {k: v for k, v in config["rope_scaling"].items() if not k.startswith("mrope")}
    config["rope_scaling"] = None if rope_type(scaling) == "default" else scaling
    return replace(model, family=kin, config=config | {"model_type": kin.name})
