"""One set of weights as transformers stores it: a file, or shards with an index."""

import re
from collections.abc import Mapping, Sequence

from refold.basics import limits
from refold.basics.errors import RefoldError, listed
from refold.containers import distcp
from refold.containers.distcp_state import model_state
from refold.containers.documents import Document, json_file, read_json
from refold.containers.output import OutputFile
from refold.containers.safetensors import (
    looks_like_safetensors,
    read_safetensors,
    write_safetensors,
)
from refold.containers.state_dict import State, flatten, unpack_state
from refold.containers.torch_reader import looks_like_torch
from refold.containers.torch_state import read_whole_state
from refold.containers.torch_writer import write_torch
from refold.containers.weight_set import WeightSet, WeightSource
from refold.containers.wrapper_names import without_wrapper_names
from refold.storage.blob import Blob
from refold.storage.folder import Folder, Source
from refold.tensors.leaves import stored_bytes
from refold.tensors.tensor import Tensor

DEFAULT_SHARD_SIZE = 5 * 10**9
INDEX_SUFFIX = ".index.json"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
STANDARD_NAMES = tuple(
    name + suffix
    for name in ("model.safetensors", "pytorch_model.bin")
    for suffix in ("", INDEX_SUFFIX)  # the order in which transformers looks
)
_TRAINER_FILE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state)[\w-]*\.\w+")
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)(\.\w+)")


def read_weight_file(blob: Blob) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the weights of a file that holds a whole state dict, and the state beside them."""
    weights, rest, _ = _read_shard(blob)
    return without_wrapper_names(weights, blob.name), rest


def _read_shard(blob: Blob, every_entry: bool = False) -> State:
    """Read one shard.

    With `every_entry`, all tensors of a torch file count, under all their keys.
    """
    named_so = blob.name.endswith(".safetensors")
    if looks_like_torch(blob) or not (named_so or looks_like_safetensors(blob)):
        value = read_whole_state(blob)
        if every_entry:
            return State(flatten(value, blob.name), {})
        return unpack_state(value, blob.name)
    return State(read_safetensors(blob), {})


def find_weights(source: Source) -> str | None:
    """Return the file or index that stands for the weights of a source."""
    if isinstance(source, WeightSource) and source.gathered:
        return source.name
    folder, file = source.folder, source.file
    if file and file.endswith(distcp.DATA_SUFFIX):
        return distcp.METADATA
    indexes = [name for name in folder.names() if name.endswith(INDEX_SUFFIX)]
    if file and file != "config.json":
        if _NUMBERED.fullmatch(file) or file not in STANDARD_NAMES:
            for index in indexes:
                if index != file and file in _weight_map(folder, index)[1].values():
                    return index
        return file
    if standard := next(filter(folder.has, STANDARD_NAMES), None):
        return standard
    if distcp.is_distributed(folder):
        return distcp.METADATA
    sets = indexes or _weight_files(folder)
    if len(sets) > 1:
        raise RefoldError(
            f"{folder.name}: holds several sets of weights ({listed(sets)}). Name the one to read."
        )
    return sets[0] if sets else None


def read_weights(source: Source) -> WeightSet:
    """Return the weights of a source, as `--entry`, `--drop` and `--rename` leave them."""
    if not isinstance(source, WeightSource):
        return _read_found(source, None)
    entry = source.selection.entry
    if weights := source.gathered:
        weights = weights.entry(entry, source.name) if entry else weights.unwrapped(source.name)
    return (weights or _read_found(source, entry)).edited(source.selection, source.name)


def _read_found(source: Source, entry: str | None) -> WeightSet:
    name = find_weights(source)
    if name is None:
        raise RefoldError(f"{source.name}: holds no weights that refold knows.")
    if name == distcp.METADATA:
        return model_state(source.once(distcp.open_distributed), entry)
    weights = read_set(source.folder, name, entry)
    refuse_placeholders(weights, f"{source.folder.name}/{name}")
    if not source.file:
        others = [file for file in _weight_files(source.folder) if file not in weights.shards]
        if others:
            weights.warnings.append(f"Read the weights of {name}, and not {listed(others)}.")
    return weights


def refuse_placeholders(weights: WeightSet, origin: str) -> None:
    """Refuse the state dict of a model whose weights were on other ranks when it was saved."""
    if flat := [name for name in weights.tensors if name.endswith("_flat_param")]:
        raise RefoldError(
            f"{origin}: {flat[0]:.200} is one rank's flat share of FSDP, which has no names or "
            "shapes. Save a full or a sharded state dict, in place of a local one."
        )
    empty = [name for name, tensor in weights.tensors.items() if tensor.shape == (0,)]
    if len(empty) > max(1, len(weights.tensors) // 4):  # ZeRO-3 keeps small tensors whole
        raise RefoldError(
            f"{origin}: has only empty placeholders for {listed(empty, 2)}, as a model that is "
            "saved under ZeRO-3 does. Give DeepSpeed's own checkpoint, with --from deepspeed."
        )


def read_set(folder: Folder, name: str, entry: str | None = None) -> WeightSet:
    """Return the set that one file stands for: an index, a numbered shard or a lone file."""
    if name.endswith(INDEX_SUFFIX):
        weights = _read_indexed(folder, name)
    else:
        weights = _read_unindexed(folder, _siblings(folder, name), every_entry=bool(entry))
    return weights.entry(entry, folder.name) if entry else weights.unwrapped(folder.name)


def read_files(folder: Folder, files: Sequence[str]) -> WeightSet:
    """Return the set of files that no index describes."""
    return _read_unindexed(folder, files, every_entry=False).unwrapped(folder.name)


def _read_unindexed(folder: Folder, files: Sequence[str], every_entry: bool) -> WeightSet:
    weights = WeightSet()
    for file in files:
        tensors, rest, weights.key = _read_shard(folder.open(file), every_entry)
        weights.shards[file] = tensors
        if twice := (weights.tensors.keys() & tensors) | (tensors.keys() & rest):
            raise RefoldError(f"{folder.name}: {listed(sorted(twice))} is stored twice.")
        weights.tensors |= tensors | rest
        weights.training_state |= rest.keys()
    return weights


def _weight_files(folder: Folder) -> list[str]:
    """Return one file of each set."""
    sets: dict[str, str] = {}
    for name in folder.names():
        if name.endswith(WEIGHT_SUFFIXES) and not (_TRAINER_FILE.fullmatch(name) or name[0] == "."):
            sets.setdefault(_NUMBERED.sub(r"\1\4", name), name)
    return list(sets.values())


def _siblings(folder: Folder, name: str) -> list[str]:
    match = _NUMBERED.fullmatch(name)
    if not match:
        return [name]
    stem, number, total, suffix = match.groups()
    most = len(folder.names()) + 1 if folder.lists_everything else limits.RANKS
    numbers = range(min(int(total), most) + 1)
    files = [f"{stem}-{n:0{len(number)}d}-of-{total}{suffix}" for n in numbers]
    return files if folder.has(files[0]) else files[1:]  # some releases count from zero


def _weight_map(folder: Folder, name: str) -> tuple[Document, dict[str, str]]:
    index = read_json(folder.open(name))
    places = index.get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise RefoldError(f"{folder.name}/{name}: has no weight_map from names to files.")
    return index, places


def _read_indexed(folder: Folder, name: str) -> WeightSet:
    index, places = _weight_map(folder, name)
    files = sorted(set(places.values()))
    if missing := [file for file in files if not folder.has(folder.confined(file))]:
        raise RefoldError(
            f"{folder.name}: {name} lists {listed(missing)}, which is missing. "
            "Download or copy it again."
        )
    names = {key: key for key in places}  # a mixture's names take 10 MB, so one copy is kept
    shards = {
        file: {names.get(key, key): t for key, t in _read_shard(folder.open(file))[0].items()}
        for file in files
    }
    unlisted = [key for held in shards.values() for key in held if key not in places]
    if absent := [f"{key} in {file}" for key, file in places.items() if key not in shards[file]]:
        besides = f" It does not list {listed(unlisted)}, which is there." if unlisted else ""
        raise RefoldError(
            f"{folder.name}: {name} lists {listed(absent)}, but it is not there.{besides}"
        )
    tensors = {key: shards[file][key] for key, file in places.items()}
    weights = WeightSet(tensors, set(), shards, index, unlisted)
    for held in shards.values():  # transformers, too, loads all that a listed shard holds
        weights.twice |= {key: t for key, t in held.items() if tensors.setdefault(key, t) is not t}
    if unlisted:
        weights.warnings.append(f"Kept {listed(unlisted)}, which {name} does not list.")
    return weights


def split_into_shards(tensors: Mapping[str, Tensor], limit: int | None) -> list[dict[str, Tensor]]:
    """Divide tensors in order into shards of up to `limit` bytes. A larger one gets its own."""
    shards: list[dict[str, Tensor]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        size = stored_bytes(tensor.shape, tensor.codec)
        if shards[-1] and filled + size > (limit or DEFAULT_SHARD_SIZE):
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        filled += size
    return shards


def write_weight_file(name: str, tensors: Mapping[str, Tensor], library: str = "pt") -> OutputFile:
    if name.endswith(".safetensors"):
        return write_safetensors(name, tensors, {"format": library})
    return write_torch(name, dict(tensors))


def write_weights(
    name: str, tensors: Mapping[str, Tensor], limit: int | None, library: str = "pt"
) -> list[OutputFile]:
    """Return one file called `name` if that is enough, or else numbered shards with their index."""
    shards = split_into_shards(tensors, limit)
    if len(shards) == 1:
        return [write_weight_file(name, tensors, library)]
    stem, _, suffix = name.rpartition(".")
    files = []
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05d}-of-{len(shards):05d}.{suffix}"
        files.append(write_weight_file(file, shard, library))
        places |= dict.fromkeys(shard, file)
    total = sum(stored_bytes(tensor.shape, tensor.codec) for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(places.items()))}
    return [*files, json_file(name + INDEX_SUFFIX, index)]
