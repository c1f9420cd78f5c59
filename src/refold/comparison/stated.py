"""What a checkpoint states about itself, under its own keys."""

from refold.containers.gguf.file import Gguf
from refold.containers.gguf.keys import ARCHITECTURE
from refold.containers.gguf.values import scalar
from refold.model.config import Config
from refold.model.model import Model


def gguf_of(model: Model) -> Gguf | None:
    details = model.origin.details
    return details if isinstance(details, Gguf) else None


def stated_config(model: Model) -> Config:
    """Return the config, or for a GGUF the keys of its architecture without their prefix."""
    gguf = gguf_of(model)
    if gguf is None:
        return model.config
    name = scalar(gguf.metadata, ARCHITECTURE)
    prefix = f"{name}."
    return {"model_type": name} | {
        key.removeprefix(prefix): value.plain
        for key, value in gguf.metadata.items()
        if key.startswith(prefix)
    }
