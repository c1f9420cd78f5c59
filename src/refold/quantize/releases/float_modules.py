"""The list of the modules that stay in floats, under names that transformers and vLLM match."""

import re
from collections.abc import Collection, Sequence

from refold.model.mapping.assembly import Entry
from refold.model.mapping.slots import slots
from refold.model.model import Model
from refold.model.roles import HEAD, Key
from refold.model.traits import TOWER_WORDS, Trait, traits_by_name
from refold.quantize.releases.linear_experts import holds_experts, module_in_engines
from refold.spellings.hf import hf_tables, in_hf

_USUAL_HEAD = "lm_head"  # a tied head is a module without a tensor
_MAY_BE_ABSENT = (HEAD, Key("pooler"))  # an engine builds them, whatever is stored
_LEVELS = re.compile(r"(.*\.)?(model|language_model|vision_model)\.")
_LAYER = re.compile(r".*?\.\d+\.")


def list_modules(floats: Sequence[Entry]) -> list[str]:
    """Return the head, and the module of each of these matrices."""
    return list(dict.fromkeys([_USUAL_HEAD, *(_module_of(entry.name) for entry in floats)]))


def list_for_fp8(floats: Sequence[Entry], quantized: Collection[str], model: Model) -> list[str]:
    """Return `modules_to_not_convert`. It leaves out all that a named module holds."""
    parents = {name[: dot.start()] for name in quantized for dot in re.finditer(r"\.", name)}
    modules = [*_under_every_name(floats, quantized, model), *_expert_modules(floats)]
    return [module for module in dict.fromkeys(modules) if module not in parents]


def list_for_compressed_tensors(
    floats: Sequence[Entry], quantized: Collection[str], model: Model
) -> list[str]:
    """Return `ignore`. A multimodal class renames its modules on loading, so those are patterns."""
    left_out = _under_every_name(floats, quantized, model)
    renamed = any(Trait.OTHER_TOWER in traits_by_name(name, ()) for name in left_out)
    experts = [_expert_pattern(module, renamed) for module in _expert_modules(floats)]
    if not renamed:
        return [*left_out, *experts]
    modules = [name.removesuffix(".weight") for name in quantized]
    parts = {part for module in modules for part in module.split(".")}
    endings = {module[dot.end() :] for module in modules for dot in re.finditer(r"^|\.", module)}

    def pattern(module: str) -> str:
        tower = module.removeprefix("model.").partition(".")[0]
        if tower not in parts:
            return rf"re:(.*\.)?{re.escape(tower)}(\..*)?$"
        ending = _LEVELS.sub("", module, 1)
        return module if ending in endings else rf"re:(.*\.)?{re.escape(ending)}$"

    # A tower may have another name altogether in memory.
    towers = [] if any(map(TOWER_WORDS.search, modules)) else [f"re:.*({TOWER_WORDS.pattern})"]
    return list(dict.fromkeys([*map(pattern, left_out), *towers, *experts]))


def _module_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def _under_every_name(
    floats: Sequence[Entry], quantized: Collection[str], model: Model
) -> list[str]:
    """Return the modules as they are stored, and as engines name them in memory."""
    modules = list_modules(floats)
    if family := model.family:
        for stored, own in in_hf(family).in_memory.items():
            modules += [module.replace(stored, own) for module in modules]
        linear = (entry for entry in floats if not entry.traits & (Trait.FLOAT32 | Trait.EXPERT))
        keys = [key for entry in linear for key in entry.keys if key.layer is not None]
        keys += filter(model.geometry.get, _MAY_BE_ABSENT)
        for _, table in hf_tables(family) if keys else ():
            found = slots(table, keys, model.geometry, model.layers)
            names = (model.stored_name(slot.name) for slot in found)
            modules += [_module_of(name) for name in names if name not in quantized]
    return list(dict.fromkeys(modules))


def _expert_modules(floats: Sequence[Entry]) -> list[str]:
    return list(dict.fromkeys(map(module_in_engines, filter(holds_experts, floats))))


def _expert_pattern(module: str, renamed: bool) -> str:
    """Return the pattern that names a layer's experts.

    vLLM looks for the first expert's projections, under names that vary by family.
    """
    match = _LAYER.match(module)
    layer = match[0] if match else ""
    start = re.escape(layer)
    if renamed and _LEVELS.match(layer):
        start = rf"(.*\.)?(language_)?model\.{re.escape(_LEVELS.sub('', layer, 1))}"
    return rf"re:{start}(.*\.)?experts(\..*)?$"
