"""The two older spellings of Phi: `mixformer` and `phi-msft`."""

from refold.containers.documents import Document
from refold.errors import RefoldError
from refold.families.phi import PHI
from refold.job import Job
from refold.layouts.common.table_layout import Guesses, TableLayout
from refold.lazy.tensor import Tensors
from refold.mapping.config_map import ConfigMap
from refold.mapping.table import join
from refold.model.config import Config
from refold.model.model import Model
from refold.model.parts.positions import rotary_fraction
from refold.storage.folder import Source

_KEYS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_head_kv": "num_key_value_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "layer_norm_epsilon": "layer_norm_eps",
    "activation_function": "hidden_act",
    "vocab_size": "vocab_size",
    "torch_dtype": "torch_dtype",
    "bos_token_id": "bos_token_id",
    "eos_token_id": "eos_token_id",
}
_VOCABULARY_MULTIPLE = 64


class OldPhi(TableLayout):
    def read_config(
        self, native: Document, ranks: list[Tensors], where: str
    ) -> tuple[Config, Guesses]:
        stated, _ = super().read_config(native, ranks, where)
        hidden, heads, vocabulary = (native[key] for key in ("n_embd", "n_head", "vocab_size"))
        rotated = native.get("rotary_dim", 32)
        multiple = native.get("pad_vocab_size_multiple", _VOCABULARY_MULTIPLE)
        sizes = (hidden, heads, vocabulary, rotated, multiple)
        if not all(type(size) is int and 0 < size < 2**28 for size in sizes) or heads > hidden:
            raise RefoldError(f"{where}: one of its sizes is not a positive whole number.")
        stated.setdefault("intermediate_size", 4 * hidden)
        stated["partial_rotary_factor"] = rotary_fraction(
            min(rotated, hidden // heads), hidden // heads
        )
        # The old classes round the vocabulary up, so the tensor knows best.
        stored = (
            t for name, t in (ranks[0] if ranks else {}).items() if name.endswith("wte.weight")
        )
        stated["vocab_size"] = next((t.rows for t in stored), -(-vocabulary // multiple) * multiple)
        return stated, {}

    def write_config(self, model: Model, job: Job) -> Document:
        facts, native = model.facts, super().write_config(model, job)
        native["rotary_dim"] = int(facts["head_dim"] * facts["partial_rotary_factor"])
        if facts["vocab_size"] % _VOCABULARY_MULTIPLE:
            native["pad_vocab_size_multiple"] = 1
        return native

    def unpacked(self, stored: Tensors, model: Model, source: Source, job: Job) -> Tensors:
        renamed = {
            name.replace(".mlp.fc_in.", ".mlp.fc1.").replace(".mlp.fc_out.", ".mlp.fc2."): tensor
            for name, tensor in stored.items()
        }
        distinct = len(renamed) == len(stored)
        return super().unpacked(renamed if distinct else stored, model, source, job)


def _config(model_type: str, architecture: str) -> ConfigMap:
    return ConfigMap(
        _KEYS,
        required=("n_embd", "n_layer", "n_head", "vocab_size"),
        implied={"rope_theta": 10000.0, "rope_scaling": None, "tie_word_embeddings": False},
        constants={
            "architectures": [architecture],
            "model_type": model_type,
            "tie_word_embeddings": False,
        },
    )


PHI_MSFT = OldPhi(
    name="phi-msft",
    summary="Phi with transformer.h and a fused Wqkv",
    family=PHI,
    table={
        "transformer.embd.wte": "embed",
        "transformer.h.{layer}.ln": "attn_norm",
        "transformer.h.{layer}.mixer.Wqkv": join("q k v"),
        "transformer.h.{layer}.mixer.out_proj": "o",
        "transformer.h.{layer}.mlp.fc1": "up",
        "transformer.h.{layer}.mlp.fc2": "down",
        "lm_head.ln": "final_norm",
        "lm_head.linear": "head",
    },
    config=_config("phi-msft", "PhiForCausalLM"),
    model_types=("phi-msft",),
    telltale="transformer.embd.wte.weight",
    stores_tied_head=True,
)

MIXFORMER = OldPhi(
    name="mixformer",
    summary="Phi's first spelling, with the embedding and the head numbered as layers",
    family=PHI,
    table={
        "layers.0.wte": "embed",
        "layers.{layer+1}.ln": "attn_norm",
        "layers.{layer+1}.mixer.Wqkv": join("q k v"),
        "layers.{layer+1}.mixer.out_proj": "o",
        "layers.{layer+1}.mlp.fc1": "up",
        "layers.{layer+1}.mlp.fc2": "down",
        "layers.{layers+1}.ln": "final_norm",
        "layers.{layers+1}.linear": "head",
    },
    config=_config("mixformer-sequential", "MixFormerSequentialForCausalLM"),
    model_types=("mixformer-sequential",),
    telltale="layers.0.wte.weight",
    stores_tied_head=True,
)
