"""Configs and indexes: small files that are read whole."""

import json
import re
from collections import Counter
from typing import Any

from refold.basics import limits
from refold.basics.errors import RefoldError
from refold.containers.output import OutputFile, plain_file
from refold.storage.blob import Blob

Document = dict[str, Any]
_LONGEST_LFS_POINTER = 1024
_WITH_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")  # text to PyYAML, as in 1e-5


def refuse_lfs_pointer(blob: Blob) -> None:
    if blob.size <= _LONGEST_LFS_POINTER and blob.read().startswith(b"version https://git-lfs"):
        raise RefoldError(f"{blob.name}: a Git LFS pointer, not the data. Run `git lfs pull`.")


def refuse_impostor(blob: Blob) -> None:
    """Name the things that a failed download leaves under a checkpoint's name."""
    start = blob.head(256).lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not blob.size:
        raise RefoldError(f"{blob.name}: the file is empty. Download or copy it again.")
    refuse_lfs_pointer(blob)
    if start.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        raise RefoldError(
            f"{blob.name}: an HTML page, probably a server's error message. Download it again."
        )


def read_whole(blob: Blob) -> bytes:
    if blob.size > limits.HEADER_BYTES:
        raise RefoldError(
            f"{blob.name}: {blob.size:,} bytes is over the limit of {limits.HEADER_BYTES:,} "
            "for a header, an index or a config."
        )
    return blob.read()


def read_json(blob: Blob) -> Document:
    return parse_json(read_whole(blob), blob)


def parse_json(data: bytes, origin: Blob) -> Document:
    try:
        document = json.loads(data)
    except RecursionError:
        raise _too_deep(origin) from None
    except ValueError as error:
        refuse_impostor(origin)
        raise RefoldError(f"{origin.name}: damaged, not valid JSON ({error}).") from error
    return _check_document(document, origin)


def with_special_floats(value: Any) -> Any:
    """Return a copy with numbers in place of transformers' `{"__float__": "Infinity"}`."""
    if isinstance(value, list | tuple):
        return type(value)(map(with_special_floats, value))
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and value.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])
    return {key: with_special_floats(inner) for key, inner in value.items()}


def read_yaml(blob: Blob) -> Document:
    import yaml

    class Loader(yaml.SafeLoader):
        """PyYAML keeps the last of two equal keys, so a forgotten `-` would merge two rules."""

        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            if node not in flattened and (
                twice := [k for k, n in keys.items() if n > 1 and k != "<<"]
            ):
                raise ValueError(
                    f"the key {twice[0]} stands twice, from line {node.start_mark.line + 1}"
                )
            flattened.add(node)
            super().flatten_mapping(node)

    Loader.add_implicit_resolver("tag:yaml.org,2002:float", _WITH_EXPONENT, "-+.0123456789")
    flattened: set[yaml.MappingNode] = set()  # a merge with `<<` repeats keys rightly
    try:
        document = yaml.load(read_whole(blob), Loader)
    except RecursionError:
        raise _too_deep(blob) from None
    except (yaml.YAMLError, ValueError) as error:
        refuse_impostor(blob)
        raise RefoldError(f"{blob.name}: not valid YAML: {' '.join(str(error).split())}") from error
    return _check_document(document, blob)


def json_blob(name: str, document: object) -> Blob:
    return Blob.holding(f"{json.dumps(document, indent=2)}\n".encode(), name)


def json_file(name: str, document: object, indent: int = 2) -> OutputFile:
    return plain_file(name, (json.dumps(document, indent=indent) + "\n").encode())


def _check_document(document: object, origin: Blob) -> Document:
    if not isinstance(document, dict):
        raise RefoldError(f"{origin.name}: should hold keys with values, and does not.")
    level: list[Any] = [document]
    budget = origin.size + limits.TENSORS  # YAML aliases can make a few bytes stand for billions
    for _ in range(limits.NESTING):
        budget -= sum(map(len, level))
        if budget < 0:
            raise RefoldError(f"{origin.name}: its aliases expand to too many values.")
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return document
    raise _too_deep(origin)


def _too_deep(origin: Blob) -> RefoldError:
    return RefoldError(f"{origin.name}: nested deeper than the limit of {limits.NESTING} levels.")
