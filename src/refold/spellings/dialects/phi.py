"""The two older spellings of Phi: `mixformer` and `phi-msft`."""

from dataclasses import replace

from refold.containers.documents import Document
from refold.model.config import ABSENT, Config, Facts
from refold.model.keys import ConfigKey, Keys, as_keys, int_key, only_read, written
from refold.model.mapping.config_map import ConfigMap
from refold.model.parts.positions import rotary_fraction
from refold.model.rows import Rows, join
from refold.model.spelling import Spelling
from refold.spellings import mlc
from refold.spellings.dialects.dialect import Dialect
from refold.tensors.tensor import Tensors

_PADDING, _USUAL_PADDING = "pad_vocab_size_multiple", 64
_EMBEDDINGS = ("wte.weight", "embed_tokens.weight")
_ASSUMES = {"rope_scaling": None, "tie_word_embeddings": False}


def _decode_rotary_size(size: int, facts: Facts) -> Config:
    head = facts["hidden_size"] // facts["num_attention_heads"]
    return {"partial_rotary_factor": rotary_fraction(min(size, head), head)}


_SIZES: Keys = {
    "n_embd": int_key("hidden_size", required=True),
    "n_layer": int_key("num_hidden_layers", required=True),
    "n_head": int_key("num_attention_heads", required=True),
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
        decode=_decode_rotary_size,
    ),
    "vocab_size": int_key("vocab_size", required=True),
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
    """Return the embedding's rows as the vocabulary, which the old classes round up."""
    rows = [tensor.rows for name, tensor in ranks[0].items() if name.endswith(_EMBEDDINGS)]
    return {"vocab_size": rows[0], _PADDING: 1} if rows else {}


def _reading(model_type: str, architecture: str) -> ConfigMap:
    identity = {"architectures": [architecture], "model_type": model_type}
    return ConfigMap(constants={**identity, "tie_word_embeddings": False})


_MSFT_ROWS = Rows(
    {
        "transformer.embd.wte": "embed",
        "transformer.h.{layer}.ln": "attn_norm",
        "transformer.h.{layer}.mixer.Wqkv": join("q k v"),
        "transformer.h.{layer}.mixer.out_proj": "o",
        "transformer.h.{layer}.mlp.fc1": "up",
        "transformer.h.{layer}.mlp.fc2": "down",
        "lm_head.ln": "final_norm",
        "lm_head.linear": "head",
    }
)
PHI_MSFT = Dialect(
    spelling=Spelling(
        name="phi-msft",
        engine="modeling_phi.py",
        rows=_MSFT_ROWS,
        older=(
            {"transformer.h.{layer}.mlp.fc_in": "up", "transformer.h.{layer}.mlp.fc_out": "down"},
        ),
        keys={**_SIZES, **_OTHERS, _PADDING: _PADDED},
        assumes={"rope_theta": 10000.0, **_ASSUMES},
        head="stored",
    ),
    summary="Phi with transformer.h and a fused Wqkv",
    family="phi",
    reading=_reading("phi-msft", "PhiForCausalLM"),
    model_types=("phi-msft",),
    telltale="transformer.embd.wte.weight",
    measured=_stored_vocabulary,
    # The same keys, except that MLC neither pads the vocabulary nor fixes theta.
    mlc=Spelling(
        name="phi-msft",
        engine="model/phi/phi_model.py",
        rows=_MSFT_ROWS | {"transformer.embd": "embed"},
        keys={
            **_SIZES,
            **{key: only_read(row) for key, row in as_keys(_OTHERS).items()},
            **mlc.BASE,
            **mlc.HEAD_DIM,
            "model_type": written("phi-msft"),
        },
        assumes=_ASSUMES,
        head="stored",
    ),
)
MIXFORMER = replace(
    PHI_MSFT,
    spelling=replace(
        PHI_MSFT.spelling,
        name="mixformer",
        engine="modeling_mixformer_sequential.py",
        rows={
            "layers.0.wte": "embed",
            "layers.{layer+1}.ln": "attn_norm",
            "layers.{layer+1}.mixer.Wqkv": join("q k v"),
            "layers.{layer+1}.mixer.out_proj": "o",
            "layers.{layer+1}.mlp.fc1": "up",
            "layers.{layer+1}.mlp.fc2": "down",
            "layers.{layers+1}.ln": "final_norm",
            "layers.{layers+1}.linear": "head",
        },
        older=({"layers.{layer+1}.mlp.fc_in": "up", "layers.{layer+1}.mlp.fc_out": "down"},),
    ),
    summary="Phi's first spelling, with the embedding and the head numbered as layers",
    reading=_reading("mixformer-sequential", "MixFormerSequentialForCausalLM"),
    model_types=("mixformer-sequential",),
    telltale="layers.0.wte.weight",
)
