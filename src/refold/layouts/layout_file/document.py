"""Reading a layout file, and finding its mistakes."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from refold.basics.errors import RefoldError, listed
from refold.catalog import all_families, family_named
from refold.containers.documents import Document, read_yaml
from refold.containers.versions import require_version
from refold.layouts.common.in_house import InHouse
from refold.model.extra_names import ExtraNames
from refold.model.family import Family
from refold.model.row_checks import row_mistakes
from refold.model.rows import REST, Row, Table, plus, roles_in
from refold.model.traits import Trait
from refold.storage.blob import Blob
from refold.storage.local import LocalFile

VERSION = 2
# These names are refused and no others, so that a new family cannot invalidate a stored file.
_RESERVED = """
    baichuan baichuan-alibi codebook cohere gemma gemma2 gemma3_text gguf gpt-oss gpt_oss hf
    internlm internlm2 llama megatron meta mistral mixformer mixtral mlc nemo nemo-canonical peft
    phi phi-msft phi3 qwen2 qwen3 qwen3_moe rtp-llm smoothquant yi
""".split()  # noqa: SIM905

_FILE_KEYS: dict[str, Any] = {"version": int, "name": str, "family": str, "config": dict}
_FILE_KEYS |= {"tensors": dict}
_SINCE_VERSION_2: dict[str, Any] = {"like": str, "model_type": str, "extra": dict | list}
_CONFIG_KEYS: dict[str, Any] = {"file": str, "keys": dict, "implied": dict}
_ROW_KEYS: dict[str, Any] = {"roles": str, "per": str, "order": str, "last_axis": str}
_ROW_KEYS |= {"transposed": bool, "stacked": bool, "offset": int | float}


def read_layout_file(name: str, built_in: Collection[str]) -> InHouse:
    """Return what the file at this path says. `built_in` has the names of refold's own layouts."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise RefoldError(f"{name}: neither a layout file nor one of {listed(built_in, 40)}.")
    document = read_yaml(Blob.of(LocalFile(path)))
    require_version(document, VERSION, name, "a layout file")
    _refuse(name, _file_mistakes(document, built_in))
    family, rows = family_named(document["family"]), document.get("tensors", {})
    assert family
    _refuse(name, _table_mistakes(rows, family, is_whole="like" not in document))
    extra = document.get("extra", {})
    extras = ExtraNames(extra if isinstance(extra, dict) else {each: each for each in extra})
    _refuse(name, (f"extra: {mistake}" for mistake in extras.mistakes()))
    return InHouse(
        name=path.name if document["name"] in built_in else document["name"],
        path=name,
        family=family,
        model_type=document.get("model_type") or document["name"],
        like=document.get("like"),
        rows={template: _row(entry) for template, entry in rows.items()},
        extras=extras,
        config=document.get("config", {}),
    )


def require_every_role(file: InHouse, tables: Collection[Table]) -> None:
    """Refuse a file whose rows take the place of only some roles of a built-in row."""
    needed = file.family.required_roles
    for table in tables:
        if missing := sorted(needed - roles_in(table)):
            joined = f"which {file.like} joins to a role of this file"
            _refuse(file.path, iter([f"no row holds {listed(missing, 20)}, {joined}"]))


def _refuse(name: str, mistakes: Iterator[str]) -> None:
    if found := list(mistakes):
        raise RefoldError("\n".join([f"{name} has mistakes:", *found[:20]]))


def _key_mistakes(mapping: Document, kinds: Document) -> Iterator[str]:
    for key, value in mapping.items():
        if key not in kinds:
            yield f"{key!r} is not one of {listed(kinds, 10)}"
        elif not isinstance(value, kinds[key]):
            yield f"{key} cannot be {value!r:.60}"


def _file_mistakes(document: Document, built_in: Collection[str]) -> Iterator[str]:
    yield from _key_mistakes(document, _FILE_KEYS | _SINCE_VERSION_2)
    if document["version"] == 1:
        yield from (f"{key} needs version: 2" for key in document if key in _SINCE_VERSION_2)
    needed = ("name", "family", *["tensors"] * ("like" not in document))
    yield from (f"{key} is missing" for key in needed if key not in document)
    if "like" in document and document["like"] not in [*built_in]:
        yield f"like is not one of {listed(built_in, 40)}"
    if document.get("like") == "megatron" and "config" in document:
        yield "config does not apply to megatron, whose arguments state it"
    if isinstance(extra := document.get("extra"), dict | list):
        names = (*extra, *extra.values()) if isinstance(extra, dict) else extra
        yield from (f"extra: {name!r:.60} is not a name" for name in names if type(name) is not str)
    if str(document.get("name")) in _RESERVED:
        yield "name must differ from those of the built-in layouts and families"
    if "family" in document and not family_named(document["family"]):
        yield f"family is not one of {listed(sorted(all_families()), 40)}"
    if isinstance(config := document.get("config"), dict):
        yield from (f"config: {text}" for text in _key_mistakes(config, _CONFIG_KEYS))
        if not re.fullmatch(r"\w[\w.-]*\.json", str(config.get("file", "config.json"))):
            yield "config: file must be a plain name that ends in .json"
        keys, implied = (config.get(key, {}) for key in ("keys", "implied"))
        if isinstance(keys, dict) and isinstance(implied, dict):
            names = (*keys, *keys.values(), *implied)
            yield from (f"config: {name!r} is not a key" for name in names if type(name) is not str)


def _row(entry: str | Document) -> Row:
    fields: Document = {"roles": entry} if isinstance(entry, str) else entry
    roles, order, last = (tuple(fields.get(k, "").split()) for k in ("roles", "order", "last_axis"))
    flags = {key: fields[key] for key in ("per", "transposed", "stacked") if key in fields}
    row = Row(roles, order=order, shape=((REST,), last) if last else (), **flags)
    return plus(row, fields.get("offset", 0))


def _table_mistakes(rows: Document, family: Family, *, is_whole: bool) -> Iterator[str]:
    holders: dict[str, int] = {}
    for number, (template, entry) in enumerate(rows.items(), 1):
        if not isinstance(entry, str | dict) or not isinstance(template, str):
            mistakes = ["it should be a name in quotes, then a role or a mapping with `roles`"]
        else:
            mistakes = list(_key_mistakes(entry, _ROW_KEYS)) if isinstance(entry, dict) else []
        if not mistakes:
            row = _row(entry)
            mistakes += _join_mistakes(row, family)
            mistakes += row_mistakes(template, row, family.placed_roles) if row.roles else []
            mistakes += [f"row {holders[r]} holds {r} already" for r in row.roles if r in holders]
            holders |= dict.fromkeys(row.roles, number)
        yield from (f"row {number} ({template}): {mistake}" for mistake in mistakes)
    if is_whole and (missing := sorted(family.required_roles - holders.keys())):
        yield f"no row holds {listed(missing, 20)}"


def _join_mistakes(row: Row, family: Family) -> list[str]:
    """Return the mistakes in a row that a layout file can make and a family's file cannot."""
    if not row.roles or len(set(row.roles)) < len(row.roles):
        return ["it needs one or more distinct roles"]
    patterns = {role: family.roles[role] for role in row.roles if role in family.roles}
    kinds = {
        (p.inputs, r in family.layer_roles, p.traits & Trait.EXPERT) for r, p in patterns.items()
    }
    if len(kinds) > 1:
        return [f"{listed(row.roles)} cannot be joined: their inputs differ"]
    is_matrix = any(pattern.inputs for pattern in patterns.values())
    return ["last_axis is for vectors"] if row.shape and is_matrix else []
