"""Language models inside multimodal ones."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from refold.containers.documents import Document
from refold.lazy.tensor import Tensor
from refold.mapping.slots import slots
from refold.mapping.table import Table
from refold.model.facts import SPECIAL_TOKENS
from refold.model.model import Model, Prefixes, Wrapper
from refold.model.roles import EMBED
from refold.notes import Notes

_TEXT_KEYS = ("text_config", "llm_config")
# Wrappers whose config is the language model's own, with more keys.
_FLAT_TYPES = {"llava_llama": "llama", "llava_mistral": "mistral", "llava_qwen2": "qwen2"}
_FLAT_CLASSES = {"LlavaLlamaForCausalLM": "llama", "LlavaMistralForCausalLM": "mistral"}
# Wrappers that put weights or positions of their own into the language model.
_ENTANGLED = ("mllama", "idefics", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "cogvlm")
_OF_THE_WHOLE = ("torch_dtype", "dtype", "quantization_config", "tie_word_embeddings")


def _text_key(config: Document) -> str | None:
    return next((key for key in _TEXT_KEYS if isinstance(config.get(key), dict)), None)


def language_config(config: Document) -> Document:
    """The language model's config, which is `config` itself unless that is a wrapper's."""
    if config.get("model_type") in _ENTANGLED:
        return config
    if key := _text_key(config):
        shared = {
            name: config[name] for name in (*_OF_THE_WHOLE, *SPECIAL_TOKENS) if name in config
        }
        inner = {k: v for k, v in config[key].items() if v is not None or k not in shared}
        inner.pop("architectures", None)
        if "tie_word_embeddings" in shared:  # transformers ties by the wrapper's word
            inner.pop("tie_word_embeddings", None)
        return shared | inner
    classes = config.get("architectures")
    by_class = _FLAT_CLASSES.get(str(classes[0])) if isinstance(classes, list) and classes else None
    if kind := by_class or _FLAT_TYPES.get(str(config.get("model_type"))):
        return {k: v for k, v in config.items() if k != "architectures"} | {"model_type": kind}
    return config


def unwrap(
    model: Model, table: Table, stored: Mapping[str, Tensor], outer: Document | None
) -> tuple[Model, dict[str, Tensor]]:
    """The language model's tensors under their plain names. The other towers become `extras`."""
    prefixes = prefixes_in(model, table, stored)
    if outer is None or prefixes is None or not (is_wrapper(outer) or prefixes):
        return model, dict(stored)
    # With no prefix the towers lie beside the layers, so the table's own names mark the boundary.
    own = tuple({name.partition("{")[0] for name in table})
    inner, towers = {}, {}
    for name, tensor in stored.items():
        plain = [old + name[len(new) :] for old, new in prefixes if name.startswith(new)]
        if plain and (prefixes[0][1] or not name.startswith(own)):
            inner[plain[0]] = tensor
        elif name.startswith(own):
            inner[name] = tensor
        else:
            towers[name] = tensor
    wrapper = Wrapper(outer, _text_key(outer), prefixes, model.origin.layout)
    return replace(model, wrapper=wrapper, extras=towers), inner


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
    files = {name: blob for name, blob in model.files.items() if "processor" not in name}
    origin = replace(model.origin, config=None)
    return replace(model, wrapper=None, extras={}, strays=(), files=files, origin=origin)
