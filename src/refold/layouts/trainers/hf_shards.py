"""What torch's `HuggingFaceStorageWriter` leaves unconsolidated: safetensors for each rank."""

import re
from collections import defaultdict

from refold.basics.errors import RefoldError
from refold.containers.chunked import Chunk, Chunked
from refold.containers.documents import parse_json, read_json
from refold.containers.safetensors import read_safetensors, safetensors_metadata
from refold.containers.shapes import checked_shape, trusting
from refold.containers.shards import STANDARD_NAMES
from refold.containers.weight_set import WeightSet, WeightSource
from refold.layouts.common.trainer import Gathered, Trainer, missing_ranks
from refold.model.config import lookup
from refold.storage.folder import Folder
from refold.tensors.codec import Scalar
from refold.tensors.tensor import Tensor, Tensors

# A shard's number is one more than its rank.
_FILE = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")
_OFFSETS = "DCP_SHARDING_INFO"


class HuggingFaceShards(Trainer):
    name = "hf"
    summary = ""

    def gather(self, source: WeightSource, named: bool) -> Gathered | None:
        folder = source.folder
        files = list(filter(None, map(_FILE.fullmatch, folder.names())))
        if source.file and not _FILE.fullmatch(source.file):
            return None
        if not files or (not source.file and any(map(folder.has, STANDARD_NAMES))):
            return None
        count = _rank_count(folder, files)
        # The consolidated files, and with them the config, go beside a folder named `sharded`.
        above = folder.above() if folder.base_name == "sharded" else None
        beside = above if above and not folder.has("config.json") else folder
        weights = WeightSet(_whole_tensors(folder, [file[0] for file in files]))
        if not _is_complete(weights.tensors, beside, folder, count):
            weights.may_lack_rows = (
                f"These shards do not say how many ranks saved them, and {count} are here. "
                "If the last is missing, so are the last rows of each tensor."
            )
        gathered = WeightSource(beside, selection=source.selection, gathered=weights)
        return Gathered(self.name, gathered, f"it has the unconsolidated shards of {count} ranks")


def _rank_count(folder: Folder, files: list[re.Match[str]]) -> int:
    """Return the number of ranks up to the last that is present, if none before it is missing."""
    present = {int(file[1]) - 1 for file in files}
    count, total = max(present) + 1, files[0][3]
    if missing := [rank for rank in range(count) if rank not in present]:
        raise missing_ranks(folder, missing, count, f"shard-{missing[0] + 1:05d}-model-*")
    parts = {int(file[2]) for file in files}
    if absent := [part for part in range(1, int(total) + 1) if part not in parts]:
        raise RefoldError(f"{folder.name}: shard-*-model-{absent[0]:05d}-of-{total} is missing.")
    # Every rank has a share of every part, unless it is a pipeline stage with parts of its own.
    holders = [{int(file[1]) - 1 for file in files if int(file[2]) == part} for part in parts]
    for part, ranks in zip(parts, holders, strict=True):
        if lacking := [rank for other in holders if ranks < other for rank in other - ranks]:
            raise RefoldError(
                f"{folder.name}: rank {lacking[0]} has no file for part {part}, although its peers "
                f"do (shard-{lacking[0] + 1:05d}-model-{part:05d}-of-{total}.safetensors)."
            )
    return count


def _whole_tensors(folder: Folder, files: list[str]) -> Tensors:
    pieces: dict[str, list[Chunk]] = defaultdict(list)
    for blob in map(folder.open, files):
        with trusting(blob.name, "a shard of torch's HuggingFaceStorageWriter"):
            places = parse_json(safetensors_metadata(blob)[_OFFSETS].encode(), blob)
            for name, tensor in read_safetensors(blob).items():
                start = checked_shape(places[name]["saved_offsets"], blob.name)
                pieces[name].append(Chunk(start, tensor.shape, tensor))
    return {name: _whole(chunks, f"{folder.name}: {name}") for name, chunks in pieces.items()}


def _whole(chunks: list[Chunk], where: str) -> Tensor:
    first = chunks[0].values
    assert isinstance(first, Tensor) and isinstance(first.codec, Scalar)
    for start, shape, values in chunks:
        same_type = isinstance(values, Tensor) and values.codec == first.codec
        if not same_type or not len(start) == len(shape) == len(first.shape):
            raise RefoldError(f"{where}: its shards differ in type or in their number of axes.")
    filled = [chunk for chunk in chunks if 0 not in chunk.shape]
    if not filled or (len(chunks) == 1 and not any(chunks[0].start)):
        return first
    axes = range(len(first.shape))
    shape = checked_shape([max(c.start[i] + c.shape[i] for c in filled) for i in axes], where)
    return Chunked(shape, first.codec, filled, where)


def _is_complete(tensors: Tensors, beside: Folder, folder: Folder, count: int) -> bool:
    """Return whether the config shows that the last rank is here. Refuse if it is missing.

    FSDP cuts every tensor, so without that rank no norm has the model's width.
    """
    config = read_json(beside.open("config.json")) if beside.has("config.json") else {}
    width = config.get("hidden_size") or lookup(config, "text_config.hidden_size")
    norms = {
        name: t.shape[0] for name, t in tensors.items() if len(t.shape) == 1 and "norm" in name
    }
    if not isinstance(width, int) or not norms:
        return False
    if width not in norms.values():
        raise RefoldError(
            f"{folder.name}: rank {count} is missing (shard-{count + 1:05d}-model-*), since no "
            f"norm has the {width} values of the config's hidden_size. Gather the files of all "
            "ranks in one folder."
        )
    return True


LAYOUT = HuggingFaceShards()
