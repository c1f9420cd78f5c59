"""What a checkpoint states about itself, under its own keys."""

from refold.containers.gguf.keys import ARCHITECTURE
from refold.containers.gguf.values import scalar
from refold.families.common.gguf_architectures import own_keys
from refold.layouts.gguf.reading import GgufOrigin, as_llama_cpp_runs
from refold.model.config import Config
from refold.model.model import Model


def without_kept_facts(model: Model) -> Model:
    """Return a GGUF's model as llama.cpp runs it, without the facts that only refold reads."""
    assert isinstance(model.origin, GgufOrigin) and model.origin.gguf
    return as_llama_cpp_runs(model.origin.gguf)


def stated_config(model: Model) -> Config:
    """Return the config, or for a GGUF the keys of its architecture without their prefix."""
    metadata = model.origin.metadata
    if metadata is None:
        return model.config
    return {"model_type": scalar(metadata, ARCHITECTURE)} | own_keys(metadata)
