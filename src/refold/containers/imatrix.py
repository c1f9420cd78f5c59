"""llama.cpp's importance matrix, as a GGUF or in the older `.dat` form.

For each weight matrix it holds the mean square of each of its inputs. That of a large mixture is a
gigabyte, so the values stay in the file.
"""

import re
import struct
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from refold.basics import limits
from refold.basics.errors import RefoldError, listed
from refold.containers.gguf.file import MAGIC, Gguf
from refold.containers.gguf.keys import TYPE, all_typed
from refold.containers.gguf.reader import read_file
from refold.containers.gguf.values import Metadata, scalar
from refold.containers.gguf.writer import write_file
from refold.containers.output import OutputFile
from refold.storage.blob import Blob
from refold.storage.locate import Location, locate
from refold.storage.public_names import last_name
from refold.tensors import ops
from refold.tensors.codec import F32, DType
from refold.tensors.computed import CHUNK, Computed
from refold.tensors.index import Array, Index, positions
from refold.tensors.leaves import InMemory, Stored
from refold.tensors.tensor import Tensor, Tensors, tiles

_SUMS, _COUNTS = ".in_sum2", ".counts"
_GATE_OR_UP = re.compile(r"(?<=\.ffn_)(gate_up|gate|up)(?=_exps\.)")
_MARKS = "quantize.imatrix."
_LONGEST_NAME, _LONGEST_PATH = 1024, 4096
_LONGEST_VALUE = 127  # bytes that llama-quantize keeps of a path


class Activations(NamedTuple):
    """What one weight matrix was fed: a row of sums and a count for each expert, or just one."""

    sums: Tensor
    counts: Array

    def means(self, cols: int) -> Tensor:
        """Return the mean squares in rows of `cols`. An expert that saw no data gets ones."""
        shape = (self.sums.size // cols, cols)
        counts = np.repeat(self.counts, shape[0] // len(self.counts))
        return Computed(shape, F32, partial(_means, ops.reshape(self.sums, shape), counts))

    def fits(self, bands: int, cols: int) -> bool:
        return self.sums.size == bands * cols and bands % len(self.counts) == 0


@dataclass(frozen=True)
class Imatrix:
    file: str
    entries: dict[str, Activations]  # by the GGUF name of the weight
    dataset: str | None
    chunks: int

    def find(self, name: str) -> Activations | None:
        """Return a weight's entry, or that of another weight with the same inputs."""
        return next(filter(None, map(self.entries.get, names_with_same_inputs(name))), None)

    def marking(self, metadata: Metadata) -> Metadata:
        """Return a model's metadata with the keys by which llama-quantize names this matrix."""
        keys = {
            "file": _file_name(self.file),
            "dataset": self.dataset and _file_name(self.dataset),
            "entries_count": len(self.entries),
            "chunks_count": self.chunks if self.chunks > 0 else None,
        }
        others = {key: value for key, value in metadata.items() if not key.startswith(_MARKS)}
        return others | all_typed(keys, _MARKS)


def names_with_same_inputs(name: str) -> list[str]:
    """Return a weight's name, and for gate and up experts also their names when fused or split."""
    return [name, *(_GATE_OR_UP.sub(form, name) for form in ("gate_up", "gate", "up"))]


def imatrix_file(name: str, matrix: Imatrix, chunk_size: int) -> OutputFile:
    """Return the matrix as the GGUF that llama-imatrix writes."""
    keys = {"datasets": [_file_name(matrix.dataset or "")], "chunk_count": matrix.chunks}
    metadata = all_typed({TYPE: "imatrix"}) | all_typed(
        keys | {"chunk_size": chunk_size}, "imatrix."
    )
    tensors: Tensors = {}
    for weight, (sums, counts) in matrix.entries.items():
        tensors |= {weight + _SUMS: sums, weight + _COUNTS: InMemory(counts[:, None])}
    return write_file(name, Gguf(metadata, tensors))


def load_imatrix(location: Location) -> Imatrix:
    source = locate(location)
    if not source.file:
        raise RefoldError(f"--imatrix {source.name}: is a folder. Name the file in it.")
    return read_imatrix(source.folder.open(source.file), source.name)


def read_imatrix(blob: Blob, file: str) -> Imatrix:
    """Open a matrix in either form, and check every value of it."""
    matrix = (_from_gguf if blob.head(4) == MAGIC else _from_dat)(blob, file)
    if broken := [name for name, entry in matrix.entries.items() if not _is_sound(entry)]:
        raise RefoldError(
            f"--imatrix {file}: holds a NaN, an infinity or a negative number for "
            f"{listed(broken, 3)}. Collect it again; a model that overflows in F16 needs BF16."
        )
    return matrix


def _from_gguf(blob: Blob, file: str) -> Imatrix:
    gguf = read_file(blob)
    names = [name.removesuffix(_SUMS) for name in gguf.tensors if name.endswith(_SUMS)]
    if not names:
        raise RefoldError(
            f"--imatrix {file}: is a GGUF but not an importance matrix, since no tensor's name "
            f"ends in {_SUMS}. Give the file that llama-imatrix wrote."
        )
    entries = {}
    for name in names:
        sums, counts = gguf.tensors[name + _SUMS], gguf.tensors.get(name + _COUNTS)
        if counts is None or not sums.size or counts.size != sums.rows or sums.codec != F32:
            raise RefoldError(
                f"--imatrix {file}: damaged, {name:.200} lacks F32 sums with a count for each row."
            )
        entries[name] = Activations(sums, counts.array(F32.dtype).ravel())
    datasets = gguf.metadata.get("imatrix.datasets")
    first = datasets.plain[0] if datasets and datasets.items and datasets.plain else None
    chunks = scalar(gguf.metadata, "imatrix.chunk_count")
    return Imatrix(file, entries, first and str(first), chunks if type(chunks) is int else 0)


def _from_dat(blob: Blob, file: str) -> Imatrix:
    """Read the old `.dat` form: a count, each entry's name, calls and values, and a trailer."""
    position = 0

    def number(least: int = -(2**31), most: int = 2**31) -> int:
        value: int = struct.unpack("<i", take(4).read())[0]
        if not least <= value <= most:
            raise RefoldError(
                f"--imatrix {file}: not an importance matrix, or a damaged one. "
                "Give the GGUF or .dat file that llama-imatrix wrote."
            )
        return value

    def take(size: int) -> Blob:
        nonlocal position
        position += size
        return blob.part(position - size, size)

    entries = {}
    for _ in range(number(1, limits.TENSORS)):
        name = take(number(1, _LONGEST_NAME)).read().decode(errors="replace")
        calls, size = number(), number(1)
        sums = Stored(take(4 * size), (1, size), F32)
        entries[name] = Activations(sums, np.array([max(calls, 1)], np.float32))
    if position == blob.size:  # the oldest files end here
        return Imatrix(file, entries, None, 0)
    chunks = number()
    dataset = take(number(0)).head(_LONGEST_PATH).decode(errors="ignore")
    return Imatrix(file, entries, dataset, chunks)


def _means(sums: Tensor, counts: Array, rows: Index, cols: Index, dtype: DType) -> Array:
    values, seen = sums.read(rows, cols, F32.dtype), counts[positions(rows), None]
    return np.divide(values, seen, out=np.ones_like(values), where=seen > 0)


def _is_sound(entry: Activations) -> bool:
    means = entry.means(entry.sums.cols)
    pieces = (means.read(*tile, F32.dtype) for tile in tiles(means.rows, means.cols, CHUNK))
    with np.errstate(all="ignore"):
        return bool(np.isfinite(entry.counts).all()) and all(
            (np.isfinite(piece) & (piece >= 0)).all() for piece in pieces
        )


def _file_name(path: str) -> str:
    """Return a path without its folders, which would be published with the model."""
    return last_name(path).encode(errors="replace")[:_LONGEST_VALUE].decode(errors="ignore")
