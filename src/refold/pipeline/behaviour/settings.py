"""The facts that change the maths, where both sides state them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from refold.basics.errors import RefoldError
from refold.catalog.towers import described_towers
from refold.containers.documents import read_json
from refold.model.facts import SPECIAL_TOKENS, differences, same_code
from refold.model.model import Model
from refold.model.module_files import modules_of
from refold.model.parts.decoder import NORMALIZED_HEAD
from refold.model.parts.heads import LABELS, SCORE, label_names
from refold.tokenizers.side_files import special_tokens

Difference = tuple[str, Any, Any]  # key, in a, in b

_OF_THE_WINDOW = ("sliding_window", "layer_types")


def differing_facts(a: Model, b: Model) -> list[Difference]:
    """Return where two models of known families differ, apart from what refold inferred."""
    # A head that one side normalises as it runs is compared by its values.
    found = [each for each in differences(a.maths, b.maths) if each[0] != NORMALIZED_HEAD]
    if not list(differences(*({key: m.facts.get(key) for key in _OF_THE_WINDOW} for m in (a, b)))):
        # A window counts as none once it spans the context, whose length changes no logit.
        found = [difference for difference in found if difference[0] not in _OF_THE_WINDOW]
    if found and not same_code(a.known_family, b.known_family):
        found.insert(0, ("model_type", a.known_family.name, b.known_family.name))
    stated = [difference for difference in found if stated_by_both(difference[0], a, b)]
    return [*stated, *_of_towers(a, b)]


def _of_towers(a: Model, b: Model) -> Iterator[Difference]:
    """Yield the differences of the towers that both have. A missing one shows in the tensors."""
    ours, theirs = towers_by_section(a), towers_by_section(b)
    for section in (section for section in ours if section in theirs):
        for key, *values in differences(ours[section].maths, theirs[section].maths):
            if stated_by_both(key, ours[section], theirs[section]):
                yield f"{section}.{key}", values[0], values[1]


def towers_by_section(model: Model) -> dict[str, Model]:
    """Return the towers whose config refold can follow. Others are compared by their tensors."""
    with suppress(RefoldError):
        if model.wrapper and model.towers:
            towers = described_towers(model.wrapper.config, model)
            return {t.known_family.section: t for t in towers if t.maths}
    return {}


def stated_by_both(key: str, a: Model, b: Model) -> bool:
    return {key, key.partition(".")[0]}.isdisjoint(a.guessed | b.guessed)


def differing_tokens(a: Model, b: Model) -> Iterator[Difference]:
    """Yield the special ids that differ. One id agrees with a list that holds it."""
    for key in SPECIAL_TOKENS:
        ours, theirs = (
            _ids(model.config.get(key)) if key not in model.guessed or _is_gguf(model) else set()
            for model in (a, b)
        )
        kept_one = min(len(ours), len(theirs)) == 1 and not ours.isdisjoint(theirs)
        if not ours or not theirs or ours == theirs or kept_one:
            continue
        if _is_gguf(a) != _is_gguf(b):
            ids, other = (ours, b) if _is_gguf(a) else (theirs, a)
            if _side_files_allow(other, key, ids):
                continue
        yield key, a.config[key], b.config[key]


def _is_gguf(model: Model) -> bool:
    """Return whether a model came from a GGUF, whose ids are its tokenizer's and not a config's."""
    return model.origin.metadata is not None


def _side_files_allow(model: Model, key: str, ids: set[int]) -> bool:
    if ids & _ids(special_tokens(model.files).get(key)):
        return True
    blob = model.files.get("tokenizer_config.json")
    settings = read_json(blob) if blob else {}
    token, added = settings.get(key.removesuffix("_id")), settings.get("added_tokens_decoder")
    if token is None:
        return False
    entries = added.items() if isinstance(added, dict) else ()
    numbers = {number for number, entry in entries if _text(entry) == _text(token)}
    return not numbers or not numbers.isdisjoint(map(str, ids))


def _text(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


def _ids(value: object) -> set[int]:
    values = value if isinstance(value, list) else [value]
    return {number for number in values if isinstance(number, int) and number >= 0}


def differing_labels(a: Model, b: Model) -> Iterator[Difference]:
    """Yield the names of the labels, if both classifiers have names of their own that differ."""
    if SCORE in a.tensors and SCORE in b.tensors:
        ours, theirs = label_names(a.facts), label_names(b.facts)
        if ours != theirs and label_names({LABELS: len(ours)}) not in (ours, theirs):
            yield "id2label", ours, theirs


def differing_modules(a: Model, b: Model) -> Iterator[Difference]:
    """Yield the differences in how two embedders make one vector of a text."""
    both = [modules_of(a), modules_of(b)]
    stated = [{"pooling": [*m.pooling], "modules": [*m.others]} for m in both if m]
    if len(stated) == 2:
        yield from differences(*stated)
