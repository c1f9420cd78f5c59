"""What `hf` and its dialects share: a config.json beside one set of shards."""

from refold.containers.documents import Document, read_json
from refold.containers.output import OutputFile
from refold.containers.shards import DEFAULT_SHARD_SIZE, find_weights, read_weights, write_weights
from refold.layouts.common.layout import Checkpoint
from refold.model.job import Job
from refold.quantize.releases.scheme import KEY
from refold.storage.folder import Source
from refold.tensors import ops
from refold.tensors.codec import Scalar
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensor, Tensors

CONFIG = "config.json"
DTYPE_KEYS = ("torch_dtype", "dtype")
FLAGS = ("container", "max_shard_size")
DISTRIBUTED = "torch_dist"


def config_of(source: Source) -> Document | None:
    return source.once(_read_config)


def _read_config(source: Source) -> Document | None:
    return read_json(source.folder.open(CONFIG)) if source.folder.has(CONFIG) else None


def stored_names(source: Source) -> list[str]:
    return list(source.once(read_weights).tensors) if source.once(find_weights) else []


def open_folder(source: Source, notes: Notes) -> Checkpoint:
    weights = source.once(read_weights)
    for warning in weights.warnings:
        notes.add("warning", warning)
    return Checkpoint(source, [weights.tensors], config_of(source), weights)


def without_training_state(checkpoint: Checkpoint, notes: Notes) -> list[Tensors]:
    if not checkpoint.weights or not checkpoint.weights.training_state:
        return checkpoint.ranks
    state = checkpoint.weights.training_state
    for name in sorted(state):
        notes.add("info", "Left out as training state", name)
    return [{k: v for k, v in stored.items() if k not in state} for stored in checkpoint.ranks]


def weight_files(tensors: Tensors, job: Job) -> list[OutputFile]:
    if job.options.container == DISTRIBUTED:
        return distributed_files(tensors, job.options.max_shard_size)
    name = "pytorch_model.bin" if job.options.container == "torch" else "model.safetensors"
    return write_weights(name, tensors, job.options.max_shard_size)


def distributed_files(tensors: Tensors, file_size: int | None) -> list[OutputFile]:
    """Return a distributed checkpoint. Each expert is a chunk, so a rank reads only its own."""
    from refold.containers.distcp_writer import Stack, write_distributed

    def cut_into_chunks(name: str, tensor: Tensor) -> Tensor | Stack:
        if len(tensor.shape) < 3 or "experts" not in name or not tensor.size:
            return tensor
        return Stack(tensor.shape[:1], {(n,): part for n, part in enumerate(ops.unstack(tensor))})

    values = {name: cut_into_chunks(name, tensor) for name, tensor in tensors.items()}
    return write_distributed("", values, file_size or DEFAULT_SHARD_SIZE)


def restate_types(config: Document, dtype: Scalar | None) -> Document:
    """Return a config without the old quantization, and with any stated float type replaced."""
    result: Document = {}
    for key, value in config.items():
        if key in DTYPE_KEYS and dtype and isinstance(value, str):
            result[key] = dtype.dtype.name
        elif key.endswith("_config") and key != KEY and isinstance(value, dict):
            result[key] = restate_types(value, dtype)
        elif key != KEY:
            result[key] = value
    return result
