"""Checkpoints of any size that take no disk: true headers over holes."""

import json
import math

ITEM_SIZES = {"F32": 4, "I32": 4, "U32": 4, "I64": 8, "F16": 2, "BF16": 2, "I16": 2}


def size_of(dtype, shape):
    return ITEM_SIZES.get(dtype, 1) * math.prod(shape)


def write_sparse(path, tensors):
    """`tensors` maps a name to its (safetensors type, shape)."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        offsets = [end, end := end + size_of(dtype, shape)]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def write_sparse_shards(folder, tensors, weight_map, index_name="model.safetensors.index.json"):
    folder.mkdir(parents=True, exist_ok=True)
    shards = {}
    for name, file in weight_map.items():
        shards.setdefault(file, {})[name] = tensors[name]
    for file, held in shards.items():
        write_sparse(folder / file, held)
    (folder / index_name).write_text(json.dumps({"weight_map": weight_map}))
    return folder
