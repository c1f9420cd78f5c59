"""A card as a GGUF's `general.` keys."""

from collections.abc import Iterator, Sequence
from typing import Any

from refold.containers.gguf.keys import all_typed
from refold.containers.gguf.values import Kind, Metadata, scalar
from refold.model.cards.card import Card
from refold.model.cards.names import HUB, Size, last_part, name_parts, title
from refold.storage.public_names import is_hub_name, public_form

_PREFIX = "general."
_TEXTS = {
    "name": "name",
    "author": "author",
    "license": "license",
    "license.name": "license_name",
    "license.link": "license_link",
}
_LISTS = {"tags": "tags", "languages": "languages"}
_SOURCES = {"base_model": ("base_models", HUB), "dataset": ("datasets", f"{HUB}datasets/")}
_OF_THE_NAME = ("organization", "basename", "finetune", "version", "size_label", "source")
_MOST_SOURCES = 1000


def with_card_keys(metadata: Metadata, card: Card, size: Size) -> Metadata:
    """Return the metadata with this card's keys in place of any that described another model."""
    organization, _, name = card.identifier.rpartition("/")
    plain: dict[str, Any] = {key: getattr(card, field) for key, field in _TEXTS.items()}
    plain |= {key: list(getattr(card, field)) for key, field in _LISTS.items()}
    plain["name"] = card.name or title(name)
    plain["tags"] += [card.task] if card.task and card.task not in card.tags else []
    plain |= name_parts(name, size)._asdict() | {"organization": title(organization)}
    plain["source.repo_url"] = is_hub_name(card.identifier) and HUB + card.identifier
    for key, (field, place) in _SOURCES.items():
        plain |= _source_keys(key, getattr(card, field), place)
    stale = tuple(_PREFIX + key for key in (*_TEXTS, *_LISTS, *_SOURCES, *_OF_THE_NAME))
    kept = {key: value for key, value in metadata.items() if not key.startswith(stale)}
    return kept | all_typed({key: value or None for key, value in plain.items()}, _PREFIX)


def _source_keys(key: str, sources: Sequence[str], place: str) -> Iterator[tuple[str, Any]]:
    yield f"{key}.count", len(sources)
    for number, source in enumerate(each.removeprefix(place) for each in sources):
        on_hub, is_url = is_hub_name(source), "://" in source
        yield f"{key}.{number}.name", not is_url and title(last_part(source))
        yield f"{key}.{number}.organization", on_hub and title(source.partition("/")[0])
        yield f"{key}.{number}.repo_url", place + source if on_hub else is_url and source


def card_in(metadata: Metadata) -> Card:
    """Return what a GGUF's keys say. A value of the wrong kind says nothing."""

    def text(key: str) -> str:
        value = scalar(metadata, _PREFIX + key)
        return value if isinstance(value, str) else ""

    def texts(key: str) -> tuple[str, ...]:
        value = metadata.get(_PREFIX + key)
        return tuple(value.plain) if value and value.items and value.items[0] == Kind.STRING else ()

    fields: dict[str, Any] = {field: text(key) for key, field in _TEXTS.items()}
    fields |= {field: texts(key) for key, field in _LISTS.items()}
    for key, (field, place) in _SOURCES.items():
        count = scalar(metadata, f"{_PREFIX}{key}.count")
        numbers = range(min(count, _MOST_SOURCES) if type(count) is int else 0)
        urls = (text(f"{key}.{number}.repo_url").removeprefix(place) for number in numbers)
        fields[field] = tuple(filter(None, map(public_form, urls)))
    identifier = text("source.repo_url").removeprefix(HUB)
    return Card(identifier=identifier if is_hub_name(identifier) else "", **fields)
