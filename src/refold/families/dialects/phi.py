"""The two older spellings of Phi: `mixformer` and `phi-msft`."""

from dataclasses import replace

from refold.containers.documents import Document
from refold.families.common import mlc
from refold.families.dialects.dialect import Dialect
from refold.families.phi import MLC, MSFT_ROWS, PHI
from refold.model.config import ABSENT, Config
from refold.model.mapping.config_map import ConfigKey, ConfigMap, Facts, Keys, only_read, whole
from refold.model.mapping.table import join
from refold.model.parts.positions import rotary_fraction
from refold.tensors.tensor import Tensors

_PADDING, _USUAL_PADDING = "pad_vocab_size_multiple", 64
_EMBEDDINGS = ("wte.weight", "embed_tokens.weight")
_IMPLIED = {"rope_scaling": None, "tie_word_embeddings": False}


def _rotated(size: int, facts: Facts) -> Config:
    head = facts["hidden_size"] // facts["num_attention_heads"]
    return {"partial_rotary_factor": rotary_fraction(min(size, head), head)}


_SIZES: Keys = {
    "n_embd": whole("hidden_size", required=True),
    "n_layer": whole("num_hidden_layers", required=True),
    "n_head": whole("num_attention_heads", required=True),
    "n_head_kv": "num_key_value_heads",
    "n_inner": ConfigKey(
        "intermediate_size",
        default=None,
        decode=lambda size, facts: {"intermediate_size": size or 4 * facts["hidden_size"]},
    ),
    "n_positions": "max_position_embeddings",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_dim": ConfigKey(
        "partial_rotary_factor",
        int,
        32,
        encode=lambda facts: int(facts["head_dim"] * facts["partial_rotary_factor"]),
        decode=_rotated,
    ),
    "vocab_size": whole("vocab_size", required=True),
}
_OTHERS: Keys = {
    "activation_function": "hidden_act",
    **{key: key for key in ("torch_dtype", "bos_token_id", "eos_token_id")},
}
_PADDED = ConfigKey(
    "vocab_size",
    int,
    _USUAL_PADDING,
    encode=lambda facts: 1 if facts["vocab_size"] % _USUAL_PADDING else ABSENT,
    decode=lambda step, facts: {"vocab_size": -(-facts["vocab_size"] // step) * step},
)


def _stored_vocabulary(native: Document, stated: Config, ranks: list[Tensors]) -> Document:
    """The old classes round the vocabulary up, so the tensor knows best."""
    rows = [tensor.rows for name, tensor in ranks[0].items() if name.endswith(_EMBEDDINGS)]
    return {"vocab_size": rows[0], _PADDING: 1} if rows else {}


def _config(model_type: str, architecture: str) -> ConfigMap:
    identity = {"architectures": [architecture], "model_type": model_type}
    return ConfigMap(
        {**_SIZES, **_OTHERS, _PADDING: _PADDED},
        implied={"rope_theta": 10000.0, **_IMPLIED},
        constants={**identity, "tie_word_embeddings": False},
    )


PHI_MSFT = Dialect(
    name="phi-msft",
    summary="Phi with transformer.h and a fused Wqkv",
    family=PHI,
    table={"transformer.embd.wte": "embed", **MSFT_ROWS},
    config=_config("phi-msft", "PhiForCausalLM"),
    model_types=("phi-msft",),
    telltale="transformer.embd.wte.weight",
    stores_tied_head=True,
    older={".mlp.fc_in.": ".mlp.fc1.", ".mlp.fc_out.": ".mlp.fc2."},
    measured=_stored_vocabulary,
    # The same keys, except that MLC neither pads the vocabulary nor fixes theta.
    mlc=replace(
        MLC,
        name="phi-msft",
        keys={
            **_SIZES,
            **{key: only_read(row) for key, row in _OTHERS.items()},
            **mlc.BASE,
            **mlc.HEAD_DIM,
        },
        constants={"model_type": "phi-msft"},
        implied=_IMPLIED,
    ),
)
MIXFORMER = replace(
    PHI_MSFT,
    name="mixformer",
    summary="Phi's first spelling, with the embedding and the head numbered as layers",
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
)
