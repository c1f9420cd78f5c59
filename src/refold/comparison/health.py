"""`inspect --check`: what is wrong with one checkpoint, judged by itself."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from refold.comparison.naming import name_of
from refold.comparison.pair import Workers, tiles_of
from refold.comparison.side import Side
from refold.containers.shards import WeightSet
from refold.errors import listed
from refold.lazy.arrays import count_non_finite
from refold.lazy.leaves import stored_bytes
from refold.lazy.packed import size_in_bytes
from refold.lazy.tensor import Tensor
from refold.model.adapter import Adapter
from refold.model.config import lookup
from refold.model.model import Model
from refold.model.roles import NORM_ROLES
from refold.notes import Notes
from refold.pipeline.reading import Opened
from refold.threads import ordered_map

_SHARD_NUMBER = re.compile(r"-\d+(?=-of-\d+\.\w+$)")


def problems_of(opened: Opened, side: Side, notes: Notes, workers: Workers) -> list[str]:
    """Every value is read. What is odd but can be right goes to `notes`."""
    problems = side.problem.split("\n") if side.problem else []
    checkpoint = opened.checkpoint
    problems += opened.layout.checksum_problems(checkpoint, workers.threads)
    if checkpoint.weights and checkpoint.weights.index:
        problems += _of_the_index(checkpoint.weights, checkpoint.source.folder.names(), notes)
    tensors, may_be_zero = _tensors(side.content)
    non_finite, non_zero = _scan(tensors, workers)
    if empty := [name for name, tensor in tensors.items() if not tensor.size]:
        problems.append(f"Empty: {listed(empty)}.")
    zero = [name for name, tensor in tensors.items() if tensor.size and name not in non_zero]
    for name in filter(may_be_zero.__contains__, zero):
        notes.add("warning", "All zero, as they are before training", name)
    if zero := [name for name in zero if name not in may_be_zero]:
        problems.append(f"All zero: {listed(zero)}.")
    if counts := [f"{name} ({count:,})" for name, count in non_finite.items() if count]:
        problems.append(f"NaN or infinite values: {listed(counts)}.")
    return problems


def _of_the_index(weights: WeightSet, files: list[str], notes: Notes) -> Iterator[str]:
    """A listed tensor or shard that is missing has stopped the reading already."""
    homes = defaultdict(list)
    for file, held in weights.shards.items():
        for name in held:
            homes[name].append(file)
    if twice := [f"{name} ({listed(held)})" for name, held in homes.items() if len(held) > 1]:
        yield f"Stored more than once: {listed(twice, 3)}."
    if unlisted := [name for name in homes if name not in weights.tensors]:
        yield f"In a shard but not in the index: {listed(unlisted)}."
    sets = {_SHARD_NUMBER.sub("", file) for file in weights.shards}
    if idle := [f for f in files if f not in weights.shards and _SHARD_NUMBER.sub("", f) in sets]:
        yield f"Shards that the index does not list: {listed(idle)}."
    stated = lookup(weights.index or {}, "metadata.total_size")
    total = sum(stored_bytes(tensor.shape, tensor.codec) for tensor in weights.tensors.values())
    if isinstance(stated, int) and stated != total:  # no loader relies on it
        notes.add("warning", f"The index states {stated:,} bytes, and the tensors have {total:,}.")


def _tensors(content: Model | Adapter) -> tuple[dict[str, Tensor], set[str]]:
    """By role, so that one empty expert shows; and the names of those that start as zeros."""
    if isinstance(content, Adapter):
        tensors = {name_of(target, content.base): t for target, t in content.saved.items()}
        starts_as_zero = set()
        for target, update in content.updates.items():
            name = name_of(target, content.base)
            parts = {"A": update.a, "B": update.b, "magnitude": update.magnitude}
            parts["bias"] = update.bias
            tensors |= {f"{name} ({part})": tensor for part, tensor in parts.items() if tensor}
            if len(content.updates) > 1:  # fusing fills the place of an absent part with zeros
                starts_as_zero |= {f"{name} ({part})" for part in ("A", "B", "bias")}
    else:
        tensors = {name_of(key, content): tensor for key, tensor in content.tensors.items()}
        tensors |= content.extras | content.buffers
        offset = content.family and content.family.norm_offset
        starts_as_zero = {
            name_of(key, content)
            for key in content.tensors
            if (offset and key.role in NORM_ROLES) or key.role == "sinks"
        }
    counters = {
        name for name, tensor in tensors.items() if not tensor.codec.error and tensor.size < 2
    }
    return tensors, starts_as_zero | counters | {name for name in tensors if "bias" in name}


def _scan(tensors: dict[str, Tensor], workers: Workers) -> tuple[Counter[str], set[str]]:
    """Counts of non-finite values, and the names of the tensors that are not all zero."""

    def work(task: tuple[str, range, range]) -> tuple[str, int, int, bool]:
        name, rows, cols = task
        values = tensors[name].read(rows, cols, tensors[name].codec.value_type)
        live = bool(values[0].astype(bool).any() or values.astype(bool).any())
        return name, values.size, count_non_finite(values), live

    tasks = ((name, *tile) for name, tensor in tensors.items() for tile in tiles_of(tensor))
    sizes = {name: size_in_bytes(tensor) for name, tensor in tensors.items()}
    non_finite: Counter[str] = Counter()
    non_zero: set[str] = set()
    done, everything = 0.0, sum(sizes.values())
    for name, count, bad, live in ordered_map(work, tasks, workers.threads):
        non_finite[name] += bad
        if live:
            non_zero.add(name)
        if workers.progress:
            done += sizes[name] * count / tensors[name].size
            workers.progress(round(done), everything)
    return non_finite, non_zero
