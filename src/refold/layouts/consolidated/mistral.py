"""`mistral`: Mistral's own releases, params.json beside consolidated.safetensors."""

import json

from refold.containers.documents import Document
from refold.containers.output import OutputFile
from refold.containers.shards import write_weight_file
from refold.errors import RefoldError
from refold.families.llama import MISTRAL
from refold.job import Job
from refold.layouts.common.table_layout import Guesses
from refold.layouts.consolidated.meta import KEYS, PARAMS, TABLE, Consolidated
from refold.lazy.tensor import Tensors
from refold.mapping.config_map import ConfigMap
from refold.model.config import Config
from refold.model.model import Model


class Mistral(Consolidated):
    foreign_keys = (
        *("moe", "lora", "vision_encoder", "multimodal", "quantization"),
        *("yarn", "llama_4_scaling", "kv_lora_rank"),
    )

    def claims(self, params: Document) -> bool:
        return not super().claims(params)

    def read_config(
        self, native: Document, ranks: list[Tensors], where: str
    ) -> tuple[Config, Guesses]:
        stated, guesses = super().read_config(native, ranks, where)
        stated["sliding_window"] = window = _window(native.get("sliding_window"), where)
        # The releases that omit theta have 10,000 with a window, and 1,000,000 without.
        theta = 1e4 if window else 1e6
        context = native.get("max_seq_len", 32768)
        return stated, {**guesses, "rope_theta": theta, "max_position_embeddings": context}

    def write_config(self, model: Model, job: Job) -> Document:
        window = model.maths["sliding_window"]
        return super().write_config(model, job) | ({"sliding_window": window} if window else {})

    def weight_files(self, ranks: list[Tensors], job: Job) -> list[OutputFile]:
        return [write_weight_file("consolidated.safetensors", ranks[0])]


def _window(stated: object, where: str) -> object:
    """One size, which params.json may give as text or repeat for each layer."""
    try:
        value = json.loads(stated) if isinstance(stated, str) else stated
    except (ValueError, RecursionError):
        raise RefoldError(f"{where}: sliding_window {stated!r:.60} is not a number.") from None
    if not isinstance(value, list):
        return value
    if any(size != value[0] for size in value):
        raise RefoldError(
            f"{where}: sliding_window differs between layers, which a stock Mistral cannot express."
        )
    return value[0] if value else None


LAYOUT = Mistral(
    name="mistral",
    summary="Mistral's releases: params.json and consolidated.safetensors",
    family=MISTRAL,
    table=TABLE,
    config=ConfigMap(
        {
            **KEYS,
            "head_dim": "head_dim",
            "hidden_dim": "intermediate_size",
            "max_position_embeddings": "max_position_embeddings",
        },
        required=("dim", "n_layers", "head_dim", "hidden_dim", "n_heads", "n_kv_heads", "norm_eps"),
        implied={"hidden_act": "silu", "rope_scaling": None},
    ),
    config_file=PARAMS,
    stores_tied_head=True,
    flags=(),
)
