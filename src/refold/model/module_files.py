"""sentence-transformers' files: modules.json, and a folder for each module after the model."""

import json
from collections.abc import Mapping
from dataclasses import replace

from refold.containers.documents import Document, json_file, read_json, read_whole
from refold.containers.output import OutputFile
from refold.containers.shards import read_weight_file, write_weight_file
from refold.model.model import Model
from refold.model.modules import Modules
from refold.storage.blob import Blob
from refold.tensors.codec import F32
from refold.tensors.computed import Cast
from refold.tensors.tensor import Tensor

LISTING = "modules.json"
SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
_PACKAGE, _IDENTITY = "sentence_transformers.", "torch.nn.modules.linear.Identity"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# The older keys for each way of pooling, which every version reads, in the order of joining.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


def modules_of(model: Model) -> Modules | None:
    """Return what follows an embedder, from its GGUF or its side files. None if nothing does."""
    return model.modules or _read(model.files)


def with_modules(model: Model, modules: Modules) -> Model:
    """Return the model with these modules in place of the files that described its own."""
    folders = tuple(f"{path}/" for _, path in _list_modules(model.files) if path)
    own = (LISTING, *SETTINGS)
    files = {n: b for n, b in model.files.items() if n not in own and not n.startswith(folders)}
    return replace(model, modules=modules, files=files)


def other_tensors(model: Model, modules: Modules) -> dict[str, Tensor]:
    """Return the weights of the modules that only a copy keeps, each after its folder."""
    found = ((path, _weights(model.files, path)) for path in modules.others)
    return {f"{path}/{name}": t for path, tensors in found for name, t in tensors.items()}


def _weights(files: Mapping[str, Blob], path: str) -> dict[str, Tensor]:
    blob = next(filter(None, (files.get(f"{path}/{name}") for name in _WEIGHTS)), None)
    return read_weight_file(blob)[0] if blob else {}


def _list_modules(files: Mapping[str, Blob]) -> list[tuple[str, str]]:
    """Return the class and the folder of each module. Another program's file lists none."""
    try:
        entries = json.loads(read_whole(files[LISTING]))
        found = [(str(entry["type"]), str(entry["path"])) for entry in entries]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
    return [(k.rpartition(".")[2] if k.startswith(_PACKAGE) else k, path) for k, path in found]


def _read(files: Mapping[str, Blob]) -> Modules | None:
    listed = _list_modules(files)[1:]  # the first is the model
    if not listed:
        return None
    found = Modules(settings={name: read_json(files[name]) for name in SETTINGS if name in files})
    for kind, path in listed:
        blob = files.get(f"{path}/config.json")
        config = read_json(blob) if blob else {}
        in_order = not found.others and not found.normalizes
        if kind in ("Pooling", "Dense") and blob is None:
            found = replace(found, absent=(*found.absent, path))
        elif kind == "Pooling" and in_order and not found.pooling:
            pools_prompt = config.get("include_prompt") is not False
            found = replace(found, pooling=_modes(config), pools_prompt=pools_prompt)
        elif kind == "Dense" and in_order and (matrix := _matrix(files, path, config)):
            found = replace(found, dense=(*found.dense, matrix))
        elif kind == "Normalize":
            found = replace(found, normalizes=True)
        elif kind not in ("Dropout", "LogitScore"):  # the second only picks among a head's logits
            found = replace(found, others=(*found.others, path or kind))
    return found if found.pooling or found.dense or found.others or found.absent else None


def _modes(config: Document) -> tuple[str, ...]:
    if stated := config.get("pooling_mode"):
        return tuple(map(str, stated)) if isinstance(stated, list) else (str(stated),)
    return tuple(mode for mode, key in _MODES.items() if config.get(key)) or ("mean",)


def _matrix(files: Mapping[str, Blob], path: str, config: Document) -> Tensor | None:
    """Return the weight of a Dense module, if it does nothing but multiply."""
    plain = config.get("activation_function") == _IDENTITY and not config.get("use_residual")
    tensors = _weights(files, path) if plain else {}
    matrix = tensors.get("linear.weight")
    return matrix if matrix and len(tensors) == 1 and len(matrix.shape) == 2 else None


def written_modules(modules: Modules, width: int) -> list[OutputFile]:
    """Return the files of these modules, after a model whose vectors have this width."""
    pooling: Document = {key: mode in modules.pooling for mode, key in _MODES.items()}
    pooling |= {"word_embedding_dimension": width, "include_prompt": modules.pools_prompt}
    files = [json_file(name, settings) for name, settings in modules.settings.items()]
    files.append(json_file("1_Pooling/config.json", pooling))
    for name, matrix in modules.tensors.items():
        folder, _, inner = name.partition("/")
        config = {"in_features": matrix.cols, "out_features": matrix.rows, "bias": False}
        floats = Cast(matrix, F32, name) if matrix.codec.quantized else matrix
        files += [
            json_file(f"{folder}/config.json", config | {"activation_function": _IDENTITY}),
            write_weight_file(f"{folder}/{_WEIGHTS[0]}", {inner: floats}),
        ]
    kinds = ["Transformer", "Pooling", *["Dense"] * len(modules.dense)]
    kinds += ["Normalize"] if modules.normalizes else []
    listing = [
        {"idx": n, "name": str(n), "path": f"{n}_{k}" if n else "", "type": f"{_PACKAGE}models.{k}"}
        for n, k in enumerate(kinds)
    ]
    return [*files, json_file(LISTING, listing)]
