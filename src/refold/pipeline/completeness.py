"""What a model has lost or gained, going by its names and its config's counts."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from refold.basics.errors import listed
from refold.containers.weight_set import WeightSet
from refold.lora.stored_names import StoredNames
from refold.model.adapter import Adapter
from refold.model.config import TIED, Config
from refold.model.layer_names import (
    MTP_COUNTS,
    MTP_NAME,
    Stack,
    decoder_stacks,
    stacks_of,
    stated_count,
    stated_layers,
    text_config,
    tower_sections,
)
from refold.model.model import Model
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensor, Tensors

MISSING = "missing_tensors"
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
_EXPERT = re.compile(r"(?<!shared_)experts\.(\d{1,6})\.")
_TOWER_NAMES = {
    "vision_config": re.compile(r"vis|vit|vpm|image|img|patch|projector"),
    "audio_config": re.compile(r"audio|speech|sound|apm|encoder|projector"),
}
_LEAST_IN_A_LAYER = 3  # tensors; a module list that skips numbers has fewer in each entry
_FROM_THE_BASE = "If a run froze that, give the model that it began from with --base."


def refuse_incomplete(model: Model, dropped: Tensors, notes: Notes, *, towers: bool) -> None:
    """Refuse a model that has lost parts, other than those `dropped` on purpose.

    `towers` says whether the source should have its other towers, and the result is to keep them.
    """
    whole = replace(model, extras=dropped | model.extras)
    if model.family is None:
        for text in lost_parts(whole.extras, model.config, notes):
            notes.refuse(MISSING, f"{text} {_FROM_THE_BASE}")
    for key, text in lost_towers(whole).items() if towers else ():
        alone = " For the language model alone, give --text-only." if model.family else ""
        notes.refuse(key, text + alone)


def refuse_unproven(content: Model | Adapter, weights: WeightSet, notes: Notes) -> None:
    """Refuse what a trainer's files leave in doubt, unless a config or the base has settled it."""
    model = content if isinstance(content, Model) else content.base
    if model.family:  # which accounts for every tensor and its shape
        return
    width = text_config(model.config).get("hidden_size")
    norms = [tensor.shape for name, tensor in model.extras.items() if "norm" in name]
    if weights.may_lack_rows and (width,) not in norms:
        remedy = "Give the model that the run began from with --base, whose sizes settle that."
        notes.refuse("missing_ranks", f"{weights.may_lack_rows} {remedy}")
    if content is model and weights.unsaved:
        held = StoredNames(model.extras)
        if lost := [name for name in weights.unsaved if held.find(name) not in model.extras]:
            text = f"The checkpoint has no values for {listed(lost)}."
            notes.refuse(MISSING, f"{text} {_FROM_THE_BASE}")


def report_strays(model: Model, notes: Notes, *, changes_values: bool) -> None:
    """Name the tensors that travel although no engine runs them.

    Whole layers beyond the config's mean that the config is wrong, so only a plain copy passes.
    """
    kind = f"a {model.known_family.name} model of this config"
    for name in model.strays:
        notes.add("warning", f"Carried along, though {kind} does not have them", name)
    mtp_count = stated_count(model.config, MTP_COUNTS) or 0
    strays = {name: model.extras[name] for name in model.strays}
    for stack in decoder_stacks(stacks_of(strays)) if changes_values else ():
        whole = [n for n, held in stack.layers.items() if len(held) >= _LEAST_IN_A_LAYER]
        if whole and max(whole) >= model.layers + mtp_count:
            key = model.known_family.tower.depth
            notes.refuse(
                key,
                f"The config states {model.layers} of the {max(whole) + 1} layers that the weights "
                f"have, and no engine would run the others. Give --set {key}={max(whole) + 1}, "
                "or leave them out with --drop.",
            )


def lost_towers(model: Model) -> dict[str, str]:
    """Return a sentence for each tower that a config declares, and of which no tensor is there."""
    outer = model.wrapper.config if model.wrapper else {} if model.family else model.config
    # With no language model's section, the tensors that are there may be the tower's.
    sections = tower_sections(outer) if model.wrapper or text_config(outer) != outer else []
    return {
        key: f"The config has a{'n' * (key[0] == 'a')} {key}, and the checkpoint has no tensor of "
        f"that tower. {_FROM_THE_BASE}"
        for key in sections
        if not any(map(_TOWER_NAMES[key].search, model.extras))
    }


def lost_parts(tensors: Mapping[str, Tensor], config: Config, notes: Notes) -> list[str]:
    """Return a sentence for each loss. What some architectures lack on purpose goes to `notes`."""
    config, stacks = text_config(config), stacks_of(tensors)
    counts = {stack.prefix: stated_layers(config, stack) for stack in decoder_stacks(stacks)}
    problems = list(_lost_embeddings(tensors, config, stacks))
    for stack in stacks:
        count = counts.get(stack.prefix)
        problems += _lost_layers(stack, count)
        problems += _lost_experts(stack, config) or _partial_layers(stack, count, notes)
    count = stated_layers(config)
    if count and not any(re.search(r"\d", name) for name in tensors):
        problems.append(f"The config states {count} layers, and no tensor belongs to a layer.")
    mtp_count = stated_count(config, MTP_COUNTS)
    beyond = any(max(stack.layers) >= (counts.get(stack.prefix) or 2**31) for stack in stacks)
    if mtp_count and count and not beyond and not any(map(MTP_NAME.search, tensors)):
        notes.add(
            "warning",
            f"The config states {mtp_count} MTP layer{'s' * (mtp_count > 1)}, which the "
            "checkpoint lacks. It runs without, but cannot use them for speculative decoding.",
        )
    return problems


def _lost_layers(stack: Stack, count: int | None) -> Iterator[str]:
    if not count and min(map(len, stack.layers.values())) < _LEAST_IN_A_LAYER:
        return
    expected = range(count) if count else range(min(stack.layers), max(stack.layers))
    if lost := [f"{stack.prefix}{n}" for n in expected if n not in stack.layers]:
        why = f"the config states {count} layers" if count else "later layers are there"
        yield f"No tensor of {listed(lost)} is there, though {why}."


def _lost_experts(stack: Stack, config: Config) -> list[str]:
    count, lost = stated_count(config, _EXPERT_COUNTS) or 0, []
    for layer, members in stack.layers.items():
        held = {int(match[1]) for match in map(_EXPERT.search, members) if match}
        if held:
            lost += [f"{n} of {stack.prefix}{layer}" for n in range(count) if n not in held]
    return [f"The config states {count} experts, and these are lost: {listed(lost)}."] * bool(lost)


def _partial_layers(stack: Stack, count: int | None, notes: Notes) -> list[str]:
    """Return each layer that is like no other, and holds only a part of what another holds."""
    layers = {n: members for n, members in stack.layers.items() if not count or n < count}
    kinds = Counter(frozenset(members) for members in layers.values())
    examples = {frozenset(members): members for members in layers.values()}
    lost: dict[bool, list[str]] = defaultdict(list)
    for number, members in layers.items():
        own = frozenset(members)
        larger = [kind for kind in kinds if kind > own]
        if kinds[own] > 1 or not larger:
            continue
        whole = examples[usual := max(larger, key=kinds.__getitem__)]
        lacking = {name: tensor for name, tensor in whole.items() if name not in own}
        share = sum(t.size for t in lacking.values()) / (sum(t.size for t in whole.values()) or 1)
        # A first or a last layer may differ on purpose, by a norm or a small projection.
        inner = kinds[usual] > 1 and min(layers) < number
        grave = share > 0.05 or (inner and any(t.rows > 1 for t in lacking.values()))
        if grave or kinds[usual] > 1:
            lost[grave] += [f"{stack.prefix}{number}.{name}" for name in lacking]
    for name in lost[False]:
        notes.add("warning", "Absent, though the other layers have one", name)
    return [f"Absent, though other layers have one: {listed(lost[True])}."] * bool(lost[True])


def _lost_embeddings(
    tensors: Mapping[str, Tensor], config: Config, stacks: list[Stack]
) -> Iterator[str]:
    tokens = config.get("vocab_size")
    if type(tokens) is not int or tokens < 1:
        return
    repeated: set[Tensor] = set()  # some models number their embedding as a layer
    for stack in stacks:
        counts = Counter(name for members in stack.layers.values() for name in members)
        repeated |= {t for each in stack.layers.values() for n, t in each.items() if counts[n] > 1}
    found = [
        name
        for name, tensor in tensors.items()
        if len(tensor.shape) > 1 and max(tensor.shape) >= tokens and tensor not in repeated
    ]
    untied = config.get(TIED) is False and "ForCausalLM" in str(config.get("architectures"))
    if not found:
        yield f"The embedding is lost: no tensor has a row for each of {tokens:,} tokens."
    elif untied and len(found) == 1:
        yield (
            f"The embedding or the head is lost: the config does not tie them, and only {found[0]} "
            f"has a row for each of {tokens:,} tokens."
        )
