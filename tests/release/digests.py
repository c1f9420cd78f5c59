"""Digests of a job's output, in parts small enough to say what changed."""

import hashlib
import json
import math
import struct
from collections import defaultdict
from io import BytesIO
from pathlib import Path

from gguf import GGML_QUANT_SIZES

HERE = Path(__file__).parent
RECORDED, CORRECTIONS = HERE / "recorded", HERE / "corrections"

_CONFIGS = ("config.json", "params.json", "adapter_config.json", "mlc-chat-config.json")
_GGUF_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_GGUF_STRING = 8


def digests(folder):
    """By file, or by `file key` for a config and a GGUF, which also has `file tensors`."""
    found = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        name, data = path.relative_to(folder).as_posix().removeprefix("out/"), path.read_bytes()
        for place in (folder.parent, HERE):  # an output may name its base by its path
            data = data.replace(bytes(place), b"") if path.suffix in (".json", ".md") else data
        if path.suffix == ".gguf":
            parts = _gguf_parts(data)
        elif path.name in _CONFIGS:
            parts = {k: json.dumps(v, sort_keys=True).encode() for k, v in json.loads(data).items()}
        else:
            parts = {"": data}
        for key, part in parts.items():
            found[f"{name} {key}".strip()] = hashlib.sha256(part).hexdigest()[:8]
    return found


def _gguf_parts(data):
    stream = BytesIO(data)

    def number(code):
        return struct.unpack(f"<{code}", stream.read(struct.calcsize(code)))[0]

    def value(kind):
        if kind in _GGUF_SCALARS:
            return number(_GGUF_SCALARS[kind])
        if kind == _GGUF_STRING:
            return stream.read(number("Q"))
        inner = number("I")
        return inner, [value(inner) for _ in range(number("Q"))]

    _magic, _version, tensor_count, key_count = map(number, "IIQQ")
    parts = defaultdict(bytes)
    keys = {value(_GGUF_STRING): (kind := number("I"), value(kind)) for _ in range(key_count)}
    for key, typed in sorted(keys.items()):
        name = "tokenizer.*" if key.startswith(b"tokenizer.") else key.decode()
        parts[name] += repr((key, typed)).encode()
    tensors = [
        (value(_GGUF_STRING), [number("Q") for _ in range(number("I"))], number("I"), number("Q"))
        for _ in range(tensor_count)
    ]
    start, pieces = math.ceil(stream.tell() / 32) * 32, [repr(tensors).encode()]
    for _, shape, kind, offset in tensors:
        block, size = GGML_QUANT_SIZES[kind]
        pieces.append(data[start + offset : start + offset + math.prod(shape) // block * size])
    return parts | {"tensors": b"".join(pieces)}


def save(path, by_job):
    """One line for each job, on which a file's parts are grouped under its name."""
    lines = []
    for job, parts in by_job.items():
        files = defaultdict(list)
        for part, digest in parts.items():
            file, _, key = part.partition(" ")
            files[file].append(f"{key}={digest}".lstrip("="))
        grouped = {file: " ".join(entries) for file, entries in files.items()}
        lines.append(f"{json.dumps(job)}: {json.dumps(grouped)}")
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def expected():
    """What the first release to run each job wrote, corrected in the order of the files' names."""
    by_job, paths = defaultdict(dict), RECORDED.glob("*/digests.json")
    for job, files in (item for path in paths for item in json.loads(path.read_text()).items()):
        for file, entries in files.items():
            for key, _, digest in (entry.rpartition("=") for entry in entries.split()):
                by_job[job][f"{file} {key}".strip()] = digest
    for path in sorted(CORRECTIONS.glob("*.json")):
        for job, parts in json.loads(path.read_text())["jobs"].items():
            by_job[job] = {part: new for part, new in (by_job[job] | parts).items() if new}
    return by_job


def changes(before, now):
    """The new digest of each part that differs, or None for a part that is gone."""
    return {part: now.get(part) for part in before | now if before.get(part) != now.get(part)}


def in_words(before, now):
    return ", ".join(
        f"{part} ({'gone' if not new else 'changed' if part in before else 'new'})"
        for part, new in changes(before, now).items()
    )
