"""`inspect --check`: what is wrong with the files of a checkpoint, each judged by itself."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from refold.basics.errors import RefoldError, TransientError, listed
from refold.containers.documents import read_json
from refold.containers.gguf import file as gguf
from refold.containers.gguf.reader import read_file
from refold.containers.safetensors import looks_like_safetensors, unused_bytes
from refold.containers.shards import INDEX_SUFFIX, find_weights, read_weight_file
from refold.containers.weight_set import WeightSet
from refold.model.config import lookup
from refold.storage.folder import Folder, Source
from refold.tensors.leaves import stored_bytes
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors

_NUMBERED = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})(\.\w+)")


def _set_of(file: str) -> str:
    return _NUMBERED.sub(r"\1-of-\3\4", file)


def index_problems(weights: WeightSet, files: list[str], notes: Notes) -> Iterator[str]:
    """Yield the disagreements of an index with its shards that do not stop the reading."""
    homes = defaultdict(list)
    for file, held in weights.shards.items():
        for name in held:
            homes[name].append(file)
    if twice := [f"{name} ({listed(held)})" for name, held in homes.items() if len(held) > 1]:
        yield f"Stored more than once: {listed(twice, 3)}."
    if weights.unlisted:
        yield f"In a shard but not in the index: {listed(weights.unlisted)}."
    sets = set(map(_set_of, weights.shards))
    if idle := [file for file in files if file not in weights.shards and _set_of(file) in sets]:
        yield f"Shards that the index does not list: {listed(idle)}."
    stated = lookup(weights.index or {}, "metadata.total_size")
    total = sum(stored_bytes(tensor.shape, tensor.codec) for tensor in weights.tensors.values())
    if isinstance(stated, int) and stated != total:  # no loader relies on it
        notes.add("warning", f"The index states {stated:,} bytes, and the tensors have {total:,}.")


def padded_shards(folder: Folder, shards: Collection[str]) -> Iterator[str]:
    """Yield the safetensors files that refold can read and the safetensors library cannot."""
    for file in filter(folder.has, shards):
        blob = folder.open(file)
        if (
            file.endswith(".safetensors")
            and looks_like_safetensors(blob)
            and (count := unused_bytes(blob))
        ):
            yield f"{file} has {count:,} bytes that no tensor covers, so transformers refuses it."


def absent_shards(shards: Collection[str], files: Collection[str]) -> list[str]:
    """Return the files that the numbers in these names imply, and that are not among `files`."""
    absent: dict[str, None] = {}
    for match in {_set_of(file): _NUMBERED.fullmatch(file) for file in shards}.values():
        if match:
            stem, number, total, suffix = match.groups()
            numbers = range(int(total) + 1)
            names = [f"{stem}-{n:0{len(number)}d}-of-{total}{suffix}" for n in numbers]
            expected = names[:-1] if names[0] in files else names[1:]  # some count from zero
            absent |= dict.fromkeys(name for name in expected if name not in files)
    return list(absent)


def read_each_shard(source: Source, cause: str) -> tuple[Tensors, list[str]]:
    """Return what can be read of a set that `cause` kept from opening, and every problem."""
    folder, problems = source.folder, []
    tensors: Tensors = {}
    places, shards = _members(source)
    absent = [file for file in shards if not folder.has(file)]
    absent += [file for file in absent_shards(shards, folder.names()) if file not in absent]
    if absent:
        problems.append(f"Missing shards: {listed(absent, 20)}. Download or copy them again.")
    for file in filter(folder.has, shards):
        try:
            blob = folder.open(file)
            is_gguf = file.endswith(gguf.SUFFIX)
            held = read_file(blob).tensors if is_gguf else read_weight_file(blob)[0]
        except TransientError:
            raise
        except RefoldError as error:
            problems.append(str(error).replace("\n", " "))
            continue
        tensors |= held
        if lost := [name for name, home in places.items() if home == file and name not in held]:
            problems.append(f"The index lists {listed(lost)} in {file}, which lacks it.")
        if unlisted := [name for name in held if places and name not in places]:
            problems.append(f"In a shard but not in the index: {listed(unlisted)}.")
    told = problems and any(file in cause for file in (*shards, *absent))
    return tensors, problems if told else [cause, *problems]


def _members(source: Source) -> tuple[dict[str, str], list[str]]:
    """Return the index's map from names to files, if there is one, and the files of the set."""
    names = source.folder.names()
    try:
        first = find_weights(source) or next((n for n in names if n.endswith(gguf.SUFFIX)), "")
        if not first.endswith(INDEX_SUFFIX):
            several = _NUMBERED.fullmatch(first)
            return {}, [name for name in names if several and _set_of(name) == _set_of(first)]
        places = read_json(source.folder.open(first)).get("weight_map")
        if isinstance(places, dict):
            return places, sorted({source.folder.confined(str(file)) for file in places.values()})
    except RefoldError:  # the caller has met this already
        pass
    return {}, []
