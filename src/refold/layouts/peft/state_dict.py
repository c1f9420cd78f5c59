"""The state dict of a whole PEFT model, divided into the adapter and its base."""

import re

from refold.containers.documents import Document
from refold.containers.wrapper_names import rename_state
from refold.layouts.peft.keys import PREFIX, without_wrappers
from refold.tensors.tensor import Tensors

_OF_THE_ADAPTER = re.compile(
    r"\.(lora_([AB]|embedding_[AB]|magnitude_vector)|modules_to_save|trainable_tokens_delta)(\.|$)"
)
_OF_LORA = re.compile(r"\.lora_([AB]|embedding_[AB])\b.*")
_ENDS = ("embed_tokens.weight", "lm_head.weight", "lm_head.bias")


def holds_frozen(stored: Tensors) -> bool:
    """Return whether the weights that the adapter changes are there too."""
    adapted = {_OF_LORA.sub("", name) for name in stored if _OF_LORA.search(name)}
    modules = {name.rpartition(".")[0].removesuffix(".base_layer") for name in stored}
    return adapted <= modules


def base_part(stored: Tensors, origin: str) -> Tensors:
    """Return the base's tensors, under the names that it had before PEFT wrapped it."""
    frozen = {name: tensor for name, tensor in stored.items() if not _OF_THE_ADAPTER.search(name)}
    return rename_state(
        frozen, {n: without_wrappers(n.removeprefix(PREFIX)) for n in frozen}, origin
    )


def adapter_part(stored: Tensors, config: Document, vocabulary: int | None) -> Tensors:
    """Return what PEFT would save: with trained biases, and ends whose size is not `vocabulary`."""

    def is_saved(name: str) -> bool:
        if _OF_THE_ADAPTER.search(name):
            return True
        if without_wrappers(name).endswith(_ENDS) and vocabulary:
            return stored[name].shape[:1] != (vocabulary,) and ".original_module." not in name
        trained = {"all": "bias", "lora_only": ".base_layer.bias"}.get(str(config.get("bias")))
        return trained is not None and name.endswith(trained)

    return {name: tensor for name, tensor in stored.items() if is_saved(name)}
