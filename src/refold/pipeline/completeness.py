"""What a model of unknown architecture has lost, going by its names and its config's counts."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from refold.basics.errors import listed
from refold.model.config import TIED, Config
from refold.model.layer_names import (
    PREDICTION_COUNTS,
    PREDICTION_NAME,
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
from refold.tensors.tensor import Tensor

_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
_EXPERT = re.compile(r"(?<!shared_)experts\.(\d{1,6})\.")
_TOWER_NAMES = {
    "vision_config": re.compile(r"vis|vit|vpm|image|img|patch|projector"),
    "audio_config": re.compile(r"audio|speech|sound|apm|encoder|projector"),
}
_LEAST_IN_A_LAYER = 3  # tensors; a module list that skips numbers has fewer in each entry


def warn_if_incomplete(model: Model, notes: Notes) -> None:
    """Add a warning for each part that a model of unknown architecture seems to have lost."""
    if model.family is None:
        for text in lost_parts(model.extras, model.config, notes):
            notes.add("warning", text)


def lost_towers(model: Model) -> list[str]:
    """Return a sentence for each tower that a config declares, and of which no tensor is there."""
    outer = model.wrapper.config if model.wrapper else {} if model.family else model.config
    # With no language model's section, the tensors that are there may be the tower's.
    sections = tower_sections(outer) if model.wrapper or text_config(outer) != outer else []
    return [
        f"The config has a{'n' * (key[0] == 'a')} {key}, and the checkpoint has no tensor of that "
        "tower. If a run froze it, give the model that it began from with --base."
        for key in sections
        if not any(map(_TOWER_NAMES[key].search, model.extras))
    ]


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
    predicting = stated_count(config, PREDICTION_COUNTS)
    beyond = any(max(stack.layers) >= (counts.get(stack.prefix) or 2**31) for stack in stacks)
    if predicting and count and not beyond and not any(map(PREDICTION_NAME.search, tensors)):
        notes.add(
            "warning",
            f"The config states {predicting} prediction layer{'s' * (predicting > 1)}, which the "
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
    """A layer that is like no other, and holds only a part of what another holds."""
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
