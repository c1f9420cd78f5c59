"""Which card a model has as it is read, and which it gets when a job makes another model of it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from refold.containers.gguf.keys import ARCHITECTURE
from refold.containers.gguf.values import scalar
from refold.layouts.common.layout import Layout
from refold.model.cards import markdown
from refold.model.cards.card import README, Card, card_file, read_card
from refold.model.cards.gguf_keys import card_in
from refold.model.cards.names import last_part, name_in_file_name, title
from refold.model.config import Config
from refold.model.model import Model
from refold.model.options import Options
from refold.storage.blob import Blob
from refold.storage.folder import Source
from refold.storage.public_names import is_hub_name, model_name
from refold.tensors.notes import Notes

_MLX = "mlx"
# The hub's tags for formats and runtimes, which were true of the source's files.
_TAGS_OF_FORMATS = (
    *("coreml", "executorch", "flax", "gguf", "jax", "keras", "litert", _MLX, "onnx", "openvino"),
    *("pytorch", "rust", "safetensors", "tensorrt", "tf", "tflite", "transformers.js"),
)


def source_card(source: Source, files: Mapping[str, Blob], notes: Notes) -> Card:
    """Return the card among a source's side files, under the source's name."""
    card = read_card(files[README], notes) if README in files else Card()
    return replace(card, identifier=source.folder.hub_name or source.folder.base_name)


def with_source_card(model: Model, source: Source, notes: Notes) -> Model:
    metadata = model.origin.metadata
    if metadata is None:
        return replace(model, card=source_card(source, model.files, notes))
    card, stem = card_in(metadata), PurePosixPath(source.file or source.folder.base_name).stem
    name = "" if card.name == scalar(metadata, ARCHITECTURE) else card.name
    identifier = card.identifier or re.sub(r"\s+", "-", name) or stem
    return replace(model, card=replace(card, name=name, identifier=identifier))


def merged_card(base: Card, adapters: list[Card], output_name: str) -> Card:
    """Return the card of a merge. The base's licence holds, and its tags and data may not.

    It is named after DST, or where that says nothing, after the base and the adapters.
    """
    name = last_part(base.identifier)
    for added in (last_part(adapter.identifier) for adapter in adapters):
        name = added if added.lower().startswith(name.lower()) else f"{name}-{added}"
    # A trainer writes the base's name on the hub into the adapter's card.
    named = [base.identifier, *(each for adapter in adapters for each in adapter.base_models)]
    parents = [next(filter(is_hub_name, named), base.identifier)]
    parents += [adapter.identifier for adapter in adapters if is_hub_name(adapter.identifier)]
    return replace(
        base,
        name="",
        identifier=name_in_file_name(output_name) or name,
        author="",
        base_models=tuple(parents),
        datasets=tuple(each for adapter in adapters for each in adapter.datasets),
        tags=(),
        adapters=(*base.adapters, *(adapter.identifier for adapter in adapters)),
    )


def with_own_readme(model: Model, target: Layout[Any], options: Options) -> Model:
    """Replace a README.md that speaks of another model or format, or make one of a GGUF's keys."""
    card, from_gguf = model.card, model.origin.metadata is not None
    changes = _changes(options, card)
    if (model.origin.layout == _MLX) != (target.library == _MLX):
        changes.append(f"converted {'to' if target.library == _MLX else 'from'} MLX")
    if not (card.license or card.base_models if from_gguf else changes and README in model.files):
        return model
    readme = _write_card(card, options, changes, target.library, options.quantizes)
    return replace(model, files=model.files | {README: readme})


def card_for_outputs(
    card: Card, options: Sequence[Options], target: Layout[Any], more: str
) -> Blob:
    """Return the card of a job's outputs, each of which has its `options`. It ends in `more`."""
    plain = replace(options[-1], quant=None, precision=None, fit=(), context=None)
    quantized = any(each.quantizes for each in options)
    step = f"{'quantized' if quantized else 'converted'} to {target.library.upper() or target.name}"
    changes = [*_changes(plain, card), step if target.library else step.partition(" ")[0]]
    return _write_card(card, plain, changes, target.library, quantized, f"\n\n{more}")


def _write_card(
    source: Card,
    options: Options,
    changes: list[str],
    library: str,
    quantized: bool,
    more: str = "",
) -> Blob:
    tags = [tag for tag in source.tags if tag.lower() not in _TAGS_OF_FORMATS]
    card = replace(source, tags=(*tags, library) if library else tuple(tags))
    relation = "finetune" if options.lora else "quantized" if quantized else None
    if changes and not options.lora:
        card = replace(card, name="", author="", base_models=(source.identifier,))
    if card.averaged:
        card, relation = replace(card, base_models=(*card.base_models, *card.averaged)), "merge"
    card = replace(card, base_models=tuple(filter(is_hub_name, card.base_models)))
    made_from = markdown.link(source.base_models[0] if options.lora else source.identifier)
    body = (
        f"# {markdown.plain(title(last_part(source.identifier)))}\n\n"
        f"This is {made_from}, {' and '.join(changes) or 'converted from GGUF'} with refold. "
        "The licence of that model applies. Results that were reported for it were not measured "
        f"on this one.{more}"
    )
    return card_file(card, relation, body, library)


def _changes(options: Options, card: Card) -> list[str]:
    others = ", ".join(map(markdown.link, card.averaged))
    changes = [f"averaged with {others}"] if others else []
    changes += [f"merged with the adapter {markdown.link(adapter)}" for adapter in card.adapters]
    if options.layers:
        changes.append(f"cut down to {len(options.layers)} of its layers")
    if options.text_only:
        changes.append("cut down to its language model")
    if options.quantizes:
        changes.append(f"quantized to {options.quant}" if options.quant else "quantized")
    return changes


def remove_paths(model: Model) -> Model:
    """Cut down to a name the path from which transformers 4 says that it loaded a model."""

    def clean(config: Config) -> Config:
        result = dict(config)
        for key, value in config.items():
            if key == "_name_or_path" and isinstance(value, str):
                result[key] = model_name(value)
            elif key.endswith("_config") and isinstance(value, dict) and model.family:
                result[key] = clean(value)  # a checkpoint's own code may load a tower from there
        return result

    origin, wrapper = model.origin, model.wrapper
    origin = replace(origin, config=origin.config and clean(origin.config))
    wrapper = wrapper and replace(wrapper, config=clean(wrapper.config))
    return replace(model, config=clean(model.config), origin=origin, wrapper=wrapper)
