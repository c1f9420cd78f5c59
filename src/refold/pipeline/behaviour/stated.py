"""What a checkpoint states about itself, under its own keys."""

from refold.containers.gguf.keys import ARCHITECTURE
from refold.containers.gguf.values import scalar
from refold.model.config import Config
from refold.model.model import Model
from refold.spellings.gguf.architectures import own_keys


def stated_config(model: Model) -> Config:
    """Return the config, or for a GGUF the keys of its architecture without their prefix."""
    metadata = model.origin.metadata
    if metadata is None:
        return model.config
    return {"model_type": scalar(metadata, ARCHITECTURE)} | own_keys(metadata)
