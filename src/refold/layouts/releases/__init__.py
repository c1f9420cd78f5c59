"""Quantized releases: tensors that a config's `quantization_config` says how to read."""

from collections.abc import Mapping, Sequence

from refold.errors import RefoldError
from refold.layouts.assembly import Entry
from refold.layouts.job import Job
from refold.layouts.policy import TypePolicy
from refold.lazy.tensor import Tensor
from refold.model.config import Config
from refold.model.model import Model
from refold.storage.blob import Blob
from refold.storage.folder import Source

QUANTS: tuple[str, ...] = ()


def unpack(stored: Mapping[str, Tensor], config: Config, source: Source) -> dict[str, Tensor]:
    """Stored tensors, with each quantized weight and its scales as one tensor named `*.weight`."""
    if scheme := config.get("quantization_config"):
        raise RefoldError(f"{source.name}: refold does not know the quantization {scheme!r:.80}.")
    return dict(stored)


def pack(
    entries: Sequence[Entry], model: Model, job: Job
) -> tuple[dict[str, Tensor], Config | None, dict[str, Blob]]:
    """What `hf` stores for these entries, its `quantization_config`, and the scheme's files."""
    policy = TypePolicy(model, job, "hf")
    return {entry.name: policy.apply(entry) for entry in entries}, None, {}
