"""A codebook folder as the contents of a GGUF, in both directions."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from refold.basics.errors import RefoldError, listed
from refold.containers.documents import json_file, read_json
from refold.containers.gguf.file import Gguf
from refold.containers.output import OutputFile, plain_file
from refold.containers.safetensors import read_safetensors, write_safetensors
from refold.containers.shards import DEFAULT_SHARD_SIZE
from refold.layouts.codebook import metadata
from refold.layouts.codebook.manifest import Manifest, Record, read_manifest
from refold.storage.folder import Folder
from refold.tensors.codec import FLOATS
from refold.tensors.codecs import ternary_arrays
from refold.tensors.codecs.ggml import arrays as ggml_arrays
from refold.tensors.codecs.ternary import Ternary
from refold.tensors.leaves import stored_bytes
from refold.tensors.tensor import Tensor, Tensors

MANIFEST, METADATA, ARRAYS = "codebook.json", "metadata.json", "arrays"


@dataclass(frozen=True)
class Unpacked:
    """What a folder holds, with its arrays not yet matched to the manifest."""

    folder: Folder
    manifest: Manifest
    files: Mapping[str, Tensors]

    @staticmethod
    def open(folder: Folder) -> "Unpacked":
        manifest = read_manifest(folder.open(MANIFEST))
        names = dict.fromkeys(record.file for record in manifest.records)
        return Unpacked(folder, manifest, {n: read_safetensors(folder.open(n)) for n in names})

    def gguf(self) -> Gguf:
        unused = {file: dict(arrays) for file, arrays in self.files.items()}
        tensors = {
            record.name: _assemble_tensor(
                record, unused[record.file], f"{self.folder.name}/{record.file}"
            )
            for record in self.manifest.records
        }
        for file, arrays in unused.items():
            if arrays:
                raise RefoldError(
                    f"{self.folder.name}/{file}: holds {listed(arrays)}, for which {MANIFEST} has "
                    "no use. Save only the arrays that were there."
                )
        blob = self.folder.open(METADATA)
        keys = metadata.from_document(read_json(blob), blob.name)
        return Gguf(keys, tensors, self.manifest.gguf_version, self.manifest.gguf_padded)


def _assemble_tensor(record: Record, unused: Tensors, file: str) -> Tensor:
    """Return the tensor, from arrays that are taken out of `unused`."""
    name, shape, codec = record.name, record.shape, record.codec

    def take(key: str, expected: tuple[int, ...]) -> Tensor:
        if key not in unused:
            raise RefoldError(f"{file}: lacks {key:.200}. Save every array that was there.")
        if unused[key].shape != expected:
            raise RefoldError(
                f"{file}: {key:.200} has the shape {list(unused[key].shape)}, and {codec.name} "
                f"{list(shape)} needs {list(expected)}."
            )
        return unused.pop(key)

    if not codec.quantized:
        plain = take(name, shape)
        if plain.codec != codec:
            raise RefoldError(
                f"{file}: {name:.200} is {plain.codec.name}, and {MANIFEST} says {codec.name}. "
                "Save it in its type, or change the manifest."
            )
        return plain
    if isinstance(codec, Ternary):
        shapes = ternary_arrays.array_shapes(shape, codec)
    else:
        shapes = ggml_arrays.array_shapes(shape, codec)
    arrays = {key: take(f"{name}.{key}", expected) for key, expected in shapes.items()}
    for key, array in arrays.items():
        if array.codec not in FLOATS and array.codec.value_type.kind not in "iu":
            raise RefoldError(
                f"{file}: {name:.200}.{key} is {array.codec.name}. Save it as integers or floats."
            )
    if isinstance(codec, Ternary):
        return ternary_arrays.pack(name, arrays, shape, codec)
    return ggml_arrays.pack(name, arrays, shape, codec)


def arrays_of(name: str, tensor: Tensor) -> Tensors:
    if not tensor.codec.quantized:
        return {name: tensor}
    unpack = ternary_arrays.unpack if isinstance(tensor.codec, Ternary) else ggml_arrays.unpack
    return {f"{name}.{key}": array for key, array in unpack(name, tensor).items()}


def output_files(gguf: Gguf, arrays: Mapping[str, Tensors], limit: int | None) -> list[OutputFile]:
    """Return the folder's files. The `arrays` of one tensor stay in one file."""
    shards: list[list[str]] = [[]]
    filled = 0
    for name, own in arrays.items():
        size = sum(stored_bytes(array.shape, array.codec) for array in own.values())
        if shards[-1] and filled + size > (limit or DEFAULT_SHARD_SIZE):
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size
    files, records = [], []
    for number, names in enumerate(shards, 1):
        part = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        file = f"{ARRAYS}{part}.safetensors"
        held = {key: array for name in names for key, array in arrays[name].items()}
        files.append(write_safetensors(file, held, {"format": "pt"}))
        records += [Record(n, gguf.tensors[n].codec, gguf.tensors[n].shape, file) for n in names]
    manifest = Manifest(records, gguf.version, gguf.padded)
    return [*files, json_file(MANIFEST, manifest.document()), _metadata_file(gguf)]


def _metadata_file(gguf: Gguf) -> OutputFile:
    """Return the metadata with a line for each key, so that a vocabulary buries nothing."""
    lines = (
        f"  {json.dumps(key)}: {json.dumps(entry)}"
        for key, entry in metadata.to_document(gguf.metadata).items()
    )
    return plain_file(METADATA, ("{\n" + ",\n".join(lines) + "\n}\n").encode())
