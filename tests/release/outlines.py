"""Outlines of tiny models that transformers saved: their JSON files, and their tensors' shapes.

inputs.py fills them with values, so that the jobs need no torch. To add one:

    python -m tests.release.outlines NAME...
"""

import itertools
import json
import math
import re
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

FILE = Path(__file__).with_name("outlines.jsonl")
OUTLINES = {each["name"]: each for each in map(json.loads, FILE.read_text().splitlines())}

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_SMALL_TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
_SMALL_TEXT |= {"num_attention_heads": 4, "head_dim": 8}
_SMALL_TOWER = {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 1}


def shapes_of(name):
    """The shape of each tensor. In the file, `layers.{0,1}.` stands for two names."""
    shapes = {}
    for pattern, shape in OUTLINES[name]["shapes"].items():
        choices = (part.split(",") for part in re.split("[{}]", pattern))
        shapes |= {"".join(parts): tuple(shape) for parts in itertools.product(*choices)}
    return shapes


def _compact(shapes):
    groups, patterns = defaultdict(list), {}
    for name, shape in shapes.items():
        groups[_NUMBER.sub("%s", name), shape].append(tuple(_NUMBER.findall(name)))
    for (template, shape), numbers in groups.items():
        columns = [sorted(set(column), key=int) for column in zip(*numbers, strict=True)]
        if math.prod(map(len, columns)) == len(numbers):
            numbers = [tuple(f"{{{','.join(column)}}}" for column in columns)]
        patterns |= {template % each: shape for each in numbers}
    return patterns


def _save_with_transformers(name, folder):
    from tests.families import tiny

    if name in tiny.FAMILIES:
        return tiny.save(name, folder)
    setup = tiny.listed("WRAPPED")[name.removeprefix("small_")]
    if name.startswith("small_"):
        tower = setup.config["vision_config"] | _SMALL_TOWER
        config = setup.config | {"vision_config": tower}
        setup = replace(setup, config=config, text_changes=_SMALL_TEXT)
    return setup.save(folder)


def _outline(name, folder):
    from safetensors import safe_open

    with safe_open(folder / "model.safetensors", "pt") as file:
        shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    paths = (folder / "config.json", *folder.glob("*processor_config.json"))
    documents = {path.name: json.loads(path.read_text()) for path in paths}
    return {"name": name, "documents": documents, "shapes": _compact(shapes)}


def main(*names):
    with tempfile.TemporaryDirectory() as root, FILE.open("a") as file:
        for name in names:
            folder = _save_with_transformers(name, Path(root, name))
            print(json.dumps(_outline(name, folder), separators=(",", ":")), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
