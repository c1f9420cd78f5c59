"""The values of `--set`, as users write them."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from refold.basics import limits
from refold.basics.errors import RefoldError
from refold.storage.locate import local_path

_CONSTANTS = {"True": True, "False": False, "None": None}


def parse_settings(settings: Mapping[str, Any] | Iterable[str]) -> dict[str, Any]:
    """Return the value of each key, from a mapping or from texts of the form KEY=VALUE."""
    if isinstance(settings, Mapping):
        return {key: _from_file(value) for key, value in settings.items()}
    parsed = {}
    for text in settings:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise RefoldError(f"--set {text}: write it as KEY=VALUE.")
        if not value:
            raise RefoldError(
                f"--set {text} has an empty value. To remove the key, give {text}null."
            )
        parsed[key.strip()] = _from_file(value) if value.startswith("@") else _parse_value(value)
    return parsed


def _parse_value(text: str) -> Any:
    """JSON, or one of Python's three constants, or else the text itself."""
    try:
        return _CONSTANTS[text] if text in _CONSTANTS else json.loads(text)
    except (ValueError, RecursionError):
        return text


def _from_file(value: Any) -> Any:
    """Read `@FILE`, and make `@FILE` of `@@FILE`. Where there is no such file, both are text."""
    if not isinstance(value, str) or not value.startswith("@"):
        return value
    if value.startswith("@@") and _is_file(value[2:]):
        return value[1:]
    return _parse_value(_text_of(value[1:])) if _is_file(value[1:]) else value


def _is_file(name: str) -> bool:
    """Return whether a name is a file's. A pipe counts, as in `@/dev/stdin`."""
    path = local_path(name)
    return os.path.exists(path) and not os.path.isdir(path)


def _text_of(name: str) -> str:
    try:
        with local_path(name).open(encoding="utf-8-sig") as file:
            text = file.read(limits.HEADER_BYTES + 1)
    except OSError as error:
        raise RefoldError(f"{name}: cannot be read ({error.strerror}).") from error
    except UnicodeDecodeError:
        raise RefoldError(f"{name}: is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > limits.HEADER_BYTES:
        raise RefoldError(f"{name}: is over the limit of {limits.HEADER_BYTES:,} for a value.")
    return text
