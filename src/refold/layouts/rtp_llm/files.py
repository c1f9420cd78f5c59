"""The files of an ft-style checkpoint: parts for each rank, and one index with its flags."""

import re

from refold.basics.errors import RefoldError, listed
from refold.containers.documents import Document, json_file, read_json
from refold.containers.output import OutputFile, plain_file
from refold.containers.safetensors import write_safetensors
from refold.containers.shards import split_into_shards
from refold.containers.weight_set import WeightSet
from refold.layouts.rtp_llm.names import parse_key
from refold.storage.folder import Source
from refold.tensors.computed import join_replicas
from refold.tensors.tensor import Tensor, Tensors

INDEX, DONE = "model.safetensors.index.json", "done"
PART = re.compile(r"model-\d+-\d+-part-\d+\.safetensors")
MARKER = "is_ft_style_weight"
_ENVIRONMENT = "__env__params__"


def is_marked(source: Source) -> bool:
    """Return whether the folder has RTP-LLM's marker, which is quicker to find than an index."""
    if not source.folder.has(INDEX):
        return False
    index = source.folder.open(INDEX)
    ends = index.head(4096) + index.read(max(0, index.size - 4096))
    plausible = MARKER.encode() in ends or any(map(PART.fullmatch, source.folder.names()))
    return plausible and read_json(index).get(MARKER) is True


def by_rank(weights: WeightSet, where: str) -> list[Tensors]:
    """Return each tensor-parallel rank under its stored keys.

    Data-parallel ranks are replicas of it.
    """
    copies: dict[int, dict[str, dict[int, str]]] = {}
    for key in weights.tensors:
        rank, replica, name = parse_key(key)
        if copies.setdefault(rank, {}).setdefault(name, {}).setdefault(replica, key) != key:
            raise RefoldError(f"{where}: rank {rank} holds {name:.200} twice.")
    environment = (weights.index or {}).get(_ENVIRONMENT)
    stated = environment.get("TP_SIZE") if isinstance(environment, dict) else None
    ranks = range(len(copies))
    if not copies or set(ranks) != copies.keys() or str(stated or len(ranks)) != str(len(ranks)):
        raise RefoldError(
            f"{where}: a rank is missing. It holds the ranks [{listed(sorted(copies))}]"
            f"{f', and TP_SIZE is {stated!s:.20}' if stated else ''}. Copy the folder again."
        )
    return [
        dict(_replicas([keys[n] for n in sorted(keys)], weights) for keys in copies[rank].values())
        for rank in ranks
    ]


def _replicas(keys: list[str], weights: WeightSet) -> tuple[str, Tensor]:
    tensors = [weights.tensors[key] for key in keys]
    if len({(tensor.shape, tensor.codec) for tensor in tensors}) > 1:
        raise RefoldError(f"{listed(keys)} should be replicas, but differ in shape or type.")
    return keys[0], join_replicas(tensors, keys[0])


def weight_files(
    ranks: list[Tensors], environment: Document, limit: int | None
) -> list[OutputFile]:
    parts = []
    places: dict[str, str] = {}
    for rank, tensors in enumerate(ranks):
        for number, shard in enumerate(split_into_shards(tensors, limit)):
            name = f"model-{rank:02d}-00-part-{number:05d}.safetensors"
            parts.append(write_safetensors(name, shard))
            places |= dict.fromkeys(shard, name)
    index = {
        "metadata": {"total_size": sum(part.size for part in parts)},
        "weight_map": places,
        MARKER: True,
        _ENVIRONMENT: environment,
    }
    return [*parts, json_file(INDEX, index), plain_file(DONE, b"")]
