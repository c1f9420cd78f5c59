"""`inspect --check`: what is wrong with one checkpoint, judged by itself."""

from collections import Counter
from collections.abc import Collection, Iterator

from refold.basics.errors import RefoldError, TransientError, listed
from refold.basics.threads import ordered_map
from refold.compare.naming import name_of
from refold.compare.pair import Workers, tiles_of
from refold.compare.shard_health import (
    absent_shards,
    index_problems,
    padded_shards,
    read_each_shard,
)
from refold.compare.side import Side
from refold.model.adapter import Adapter
from refold.model.model import Model
from refold.model.traits import Trait
from refold.pipeline.behaviour.stated import stated_config
from refold.pipeline.completeness import lost_parts, lost_towers
from refold.pipeline.layer_lists import misfit_lists
from refold.pipeline.prompting import bad_templates, impossible_ids
from refold.pipeline.reading import Opened
from refold.storage.folder import Source
from refold.tensors.arrays import count_non_finite
from refold.tensors.codec import FLOATS
from refold.tensors.notes import Notes
from refold.tensors.packed import size_in_bytes
from refold.tensors.tensor import Tensor
from refold.tokenizers.side_files import has_tokenizer

_MOST_UNREADABLE = 3


def problems_of(opened: Opened, side: Side, notes: Notes, workers: Workers) -> list[str]:
    """Return every problem, having read every value. What is odd but can be right is a note."""
    problems = side.problem.split("\n") if side.problem else []
    checkpoint, content = opened.checkpoint, side.content
    if isinstance(content, Model):
        if len(side.misshapen) > 1:
            names = (name_of(key, content) for key in side.misshapen)
            problems.append(f"Not of the shape that the config implies: {listed(names)}.")
        if content.strays:
            kind = f"a {content.known_family.name} model of this config"
            problems.append(f"The checkpoint holds {listed(content.strays)}, which {kind} lacks.")
        if content.family is None and content.extras:
            problems += lost_parts(content.extras, stated_config(content), notes)
        problems += lost_towers(content).values()
        problems += misfit_lists(content).values()
        try:
            problems += bad_templates(content)
        except RefoldError as error:
            problems.append(str(error))
        if has_tokenizer(content.files):
            problems += impossible_ids(content)
        else:  # the defaults of a config class, in a model that has no text yet
            for text in impossible_ids(content):
                notes.add("warning", text)
    problems += opened.layout.checksum_problems(checkpoint, workers.threads)
    problems += checkpoint.source.folder.findings.unreadable
    if weights := checkpoint.weights:
        files = checkpoint.source.folder.names()
        if absent := absent_shards(weights.shards, files):
            problems.append(f"Missing, going by the numbers of the shards: {listed(absent, 20)}.")
        problems += padded_shards(checkpoint.source.folder, weights.shards)
        if weights.index:
            problems += index_problems(weights, files, notes)
    return [*problems, *_value_problems(*_tensors(content), notes, workers)]


def problems_of_unreadable(
    source: Source, error: RefoldError, notes: Notes, workers: Workers
) -> list[str]:
    """Return `error`, which stopped the reading, and what is wrong in the files that do open."""
    tensors, problems = read_each_shard(source, str(error).replace("\n", " "))
    # With no config, only a matrix of floats is known to be a weight.
    floats = {name: t for name, t in tensors.items() if t.codec in FLOATS or t.codec.quantized}
    vectors = {name for name, tensor in floats.items() if tensor.rows == 1}
    return [*problems, *_value_problems(floats, vectors, notes, workers)]


def _value_problems(
    tensors: dict[str, Tensor], may_be_zero: Collection[str], notes: Notes, workers: Workers
) -> Iterator[str]:
    non_finite, non_zero, unreadable = _scan(tensors, workers)
    yield from list(dict.fromkeys(unreadable.values()))[:_MOST_UNREADABLE]
    if len(unreadable) > _MOST_UNREADABLE:
        yield f"In all, {len(unreadable):,} tensors cannot be read: {listed(unreadable)}."
    if empty := [name for name, tensor in tensors.items() if not tensor.size]:
        yield f"Empty: {listed(empty)}."
    zero = [name for name, tensor in tensors.items() if tensor.size and name not in non_zero]
    for name in filter(may_be_zero.__contains__, zero):
        notes.add("warning", "All zero, as they are before training", name)
    if zero := [name for name in zero if name not in may_be_zero]:
        yield f"All zero: {listed(zero)}."
    if counts := [f"{name} ({count:,})" for name, count in non_finite.items() if count]:
        yield f"NaN or infinite values: {listed(counts)}."


def _tensors(content: Model | Adapter) -> tuple[dict[str, Tensor], set[str]]:
    """Return the tensors by role, so that one empty expert shows, and those that start as zeros."""
    if isinstance(content, Adapter):
        tensors = {name_of(target, content.base): t for target, t in content.saved.items()}
        for target, tokens in content.tokens.items():
            tensors[f"{name_of(target, content.base)} (trained tokens)"] = tokens.rows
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
            if (offset and Trait.NORM in content.traits(key)) or key.role == "sinks"
        }
    counters = {
        name for name, tensor in tensors.items() if not tensor.codec.error and tensor.size < 2
    }
    return tensors, starts_as_zero | counters | {name for name in tensors if "bias" in name}


def _scan(
    tensors: dict[str, Tensor], workers: Workers
) -> tuple[Counter[str], set[str], dict[str, str]]:
    """Return counts of non-finite values, the tensors that are not all zero, and read errors."""
    unreadable: dict[str, str] = {}

    def work(task: tuple[str, range, range]) -> tuple[str, int, int, bool]:
        name, rows, cols = task
        try:
            values = tensors[name].read(rows, cols, tensors[name].codec.value_type)
        except TransientError:
            raise
        except RefoldError as error:
            unreadable.setdefault(name, str(error).replace("\n", " "))
            return name, len(rows) * len(cols), 0, True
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
    return non_finite, non_zero, {name: unreadable[name] for name in tensors if name in unreadable}
