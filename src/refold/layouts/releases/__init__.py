"""Quantized releases: tensors that a config's `quantization_config` says how to read."""

from collections.abc import Mapping

from refold.layouts.job import Job
from refold.layouts.releases.reading import decoded, unpacked
from refold.lazy.tensor import Tensor
from refold.model.config import Config
from refold.model.model import Model
from refold.storage.folder import Source

__all__ = ["decoded"]


def unpack(stored: Mapping[str, Tensor], config: Config, source: Source) -> dict[str, Tensor]:
    return unpacked(stored, Model(None, config), source, Job())  # WHILE-BUILDING
