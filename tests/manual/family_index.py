"""Writes the catalog's index from the family files."""

import importlib
import json
import pkgutil
import subprocess
from pathlib import Path

from refold import families
from refold.model.family import LAYOUTS

PAGE = Path(families.__file__).parents[1] / "catalog" / "index.py"
HEADER = '''"""Each family file, with the names by which a checkpoint may ask for it.

`scripts/generate` writes this.
"""

NAMES: dict[str, tuple[str, ...]] = {
'''


def names_in(module):
    for family in getattr(module, "FAMILIES", ()):
        yield from (family.name, *family.other_names)
        yield family.architecture if family.own_code else ""
        yield from (each.name for layout in LAYOUTS for each in family.spellings(layout))
        yield "rtp-llm" if family.spellings("rtp_llm") else ""
    for wrapper in getattr(module, "WRAPPERS", ()):
        yield wrapper.name
        yield from (each.name for tower in wrapper.towers for each in tower.spellings("gguf"))


def page():
    rows = []
    for _, name, _ in pkgutil.iter_modules(families.__path__):
        names = filter(
            None, dict.fromkeys(names_in(importlib.import_module(f"refold.families.{name}")))
        )
        rows.append(f"{json.dumps(name)}: {tuple(names)!r},\n")
    command = ["ruff", "format", "--stdin-filename", PAGE]
    text = HEADER + "".join(rows) + "}\n"
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
