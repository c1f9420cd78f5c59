"""MLC's model types: the names of each, and the fields of its `model_config`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from refold.containers.documents import Document
from refold.families.common.hf import hf_table
from refold.families.gemma import GEMMA, GEMMA2
from refold.families.llama import LLAMA, MISTRAL
from refold.families.phi import PHI
from refold.families.phi3 import PHI3
from refold.families.qwen import QWEN2, QWEN3
from refold.job import Job
from refold.layouts.dialects.llama import INTERNLM2
from refold.layouts.dialects.phi import PHI_MSFT
from refold.mapping.config_map import ConfigMap
from refold.mapping.table import Table, join, norms_plus, overlay, without
from refold.model.config import Config, rope_type
from refold.model.family import Family
from refold.model.model import Model

_QKV, _GATE_UP = join("q k v"), join("gate up")
_SIZES = (
    *("hidden_size", "intermediate_size", "vocab_size"),
    *("num_hidden_layers", "num_attention_heads"),
)
DEFAULT_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_BASE = {"position_embedding_base": "rope_theta"}


@dataclass(frozen=True)
class ModelType:
    name: str
    family: Family  # what it is read as
    table: Table
    config: ConfigMap
    stores_tied_head: bool = False
    prefill_chunk: int = 8192
    # Facts that it stores and does not obey, each with the fact that it takes in its place, if any.
    ignores: Mapping[str, str] = field(default_factory=dict)

    def read_config(self, native: Document, where: str) -> Config:
        return {"model_type": self.family.name} | self.config.read(native, where)

    def write_config(self, model: Model) -> Document:
        return self.config.write(model) | {"head_dim": model.facts["head_dim"]}


class _Llama(ModelType):
    """MLC ignores rope scaling without a `rope_type`, and rejects any but Llama 3's."""

    def read_config(self, native: Document, where: str) -> Config:
        scaling = native.get("rope_scaling")
        obeyed = isinstance(scaling, dict) and "rope_type" in scaling
        return super().read_config(native, where) | {"rope_scaling": scaling if obeyed else None}

    def write_config(self, model: Model) -> Document:
        scaling = model.maths["rope_scaling"]
        known = rope_type(scaling) == "llama3"
        return super().write_config(model) | {"rope_scaling": scaling if known else None}


class _Mistral(ModelType):
    def read_config(self, native: Document, where: str) -> Config:
        window = native.get("sliding_window_size")
        unused = window in (None, 0, -1)
        return super().read_config(native, where) | {"sliding_window": None if unused else window}

    def write_config(self, model: Model) -> Document:
        window = model.maths["sliding_window"]
        return super().write_config(model) | {"sliding_window_size": window or -1}


class _Phi3(ModelType):
    """Of longrope, MLC reads the two lists, and only when there is a `type`."""

    def read_config(self, native: Document, where: str) -> Config:
        stated = super().read_config(native, where) | {"rope_scaling": None}
        if stated.get("original_max_position_embeddings") == 0:
            del stated["original_max_position_embeddings"]
        if isinstance(scaling := native.get("rope_scaling"), dict) and "type" in scaling:
            stated["rope_scaling"] = _longrope(scaling)
        return stated

    def write_config(self, model: Model) -> Document:
        scaling = model.maths["rope_scaling"]
        known = rope_type(scaling) == "longrope"
        return super().write_config(model) | {"rope_scaling": _longrope(scaling) if known else None}


def _longrope(scaling: Config) -> Config:
    return {"type": "longrope"} | {key: scaling.get(key) for key in ("short_factor", "long_factor")}


class _OldPhi(ModelType):
    """The dialect's own keys, except that MLC neither pads the vocabulary nor fixes theta."""

    def read_config(self, native: Document, where: str) -> Config:
        stated, _ = PHI_MSFT.read_config(native | {"pad_vocab_size_multiple": 1}, [], where)
        return stated | super().read_config(native, where)

    def write_config(self, model: Model) -> Document:
        native = PHI_MSFT.write_config(model, Job())
        sizes = {key: native[key] for key in native if key.startswith(("n_", "layer_", "rotary_"))}
        return sizes | super().write_config(model)


def _config(same: str, renamed: dict[str, str], constants: Document | None = None) -> ConfigMap:
    """`same` lists the fields that have transformers' names, besides the sizes."""
    keys = {key: key for key in (*_SIZES, *same.split())} | renamed
    return ConfigMap(keys, required=_SIZES, constants=constants or {})


def _fused(family: Family, attention: str) -> Table:
    """transformers' names, with two fusions."""
    fusions = {
        f"model.layers.{{layer}}.self_attn.{attention}": _QKV,
        "model.layers.{layer}.mlp.gate_up_proj": _GATE_UP,
    }
    return overlay(hf_table(family), fusions)


def _gemma(family: Family, own_fields: str = "") -> ModelType:
    table = norms_plus(without(_fused(family, "qkv_proj"), "head"), family)
    constants = {"attention_bias": False, "hidden_activation": "gelu_pytorch_tanh"}
    config = _config(f"num_key_value_heads head_dim rms_norm_eps {own_fields}", _BASE, constants)
    return ModelType(family.name, family, table, config)


_PHI = overlay(PHI_MSFT.table, {"transformer.embd": "embed"})
_TYPES = (
    _Llama(
        "llama",
        LLAMA,
        _fused(LLAMA, "qkv_proj"),
        _config(
            "num_key_value_heads head_dim rms_norm_eps tie_word_embeddings",
            _BASE,
            {"pipeline_parallel_stages": 1, "disaggregation": False},
        ),
    ),
    _Mistral(
        "mistral",
        MISTRAL,
        _fused(MISTRAL, "qkv_proj"),
        _config("num_key_value_heads head_dim rms_norm_eps", _BASE, {"attention_sink_size": 4}),
        stores_tied_head=True,
    ),
    ModelType(
        "qwen2",
        QWEN2,
        _fused(QWEN2, "c_attn"),
        _config(
            "num_key_value_heads rms_norm_eps rope_theta hidden_act tie_word_embeddings",
            {},
            {"dtype": "float32"},
        ),
    ),
    ModelType(
        "qwen3",
        QWEN3,
        _fused(QWEN3, "c_attn"),
        _config(
            "num_key_value_heads head_dim rms_norm_eps rope_theta hidden_act tie_word_embeddings "
            "attention_bias",
            {},
            {"dtype": "float32", "attention_bias": False},
        ),
        prefill_chunk=2048,
    ),
    _gemma(GEMMA),
    replace(
        _gemma(
            GEMMA2,
            "attn_logit_softcapping final_logit_softcapping query_pre_attn_scalar sliding_window",
        ),
        ignores={"query_pre_attn_scalar": "head_dim", "attn_logit_softcapping": ""},
    ),
    ModelType(
        "internlm",
        LLAMA,
        _fused(LLAMA, "wqkv_pack"),
        _config(
            "rms_norm_eps",
            {"bias": "attention_bias"},
            {"bias": False, "use_cache": True, **DEFAULT_TOKENS},
        ),
        stores_tied_head=True,
    ),
    ModelType(
        "internlm2",
        LLAMA,
        overlay(
            INTERNLM2.table,
            {
                "model.layers.{layer}.attention.wqkv": _QKV,
                "model.layers.{layer}.feed_forward.gate_up_proj": _GATE_UP,
            },
        ),
        _config(
            "num_key_value_heads rms_norm_eps rope_theta",
            {"bias": "attention_bias"},
            {"bias": False, "use_cache": True, **DEFAULT_TOKENS},
        ),
        stores_tied_head=True,
        prefill_chunk=2048,
    ),
    ModelType(
        "baichuan",
        LLAMA,
        _fused(LLAMA, "W_pack"),
        _config(
            "rms_norm_eps",
            {},
            {
                "initializer_range": 0.02,
                "use_cache": True,
                "tie_word_embeddings": False,
                **DEFAULT_TOKENS,
            },
        ),
        stores_tied_head=True,
    ),
    ModelType(
        "phi",
        PHI,
        _PHI,
        _config("num_key_value_heads layer_norm_eps partial_rotary_factor", _BASE),
        stores_tied_head=True,
    ),
    _OldPhi(
        "phi-msft",
        PHI,
        _PHI,
        ConfigMap({"vocab_size": "vocab_size", **_BASE}, constants={"model_type": "phi-msft"}),
        stores_tied_head=True,
    ),
    _Phi3(
        "phi3",
        PHI3,
        {
            "transformer.embd": "embed",
            "transformer.h.{layer}.ln": "attn_norm",
            "transformer.h.{layer}.mixer.qkv_proj": _QKV,
            "transformer.h.{layer}.mixer.out_proj": "o",
            "transformer.h.{layer}.post_attention_layernorm": "mlp_norm",
            "transformer.h.{layer}.mlp.gate_up_proj": _GATE_UP,
            "transformer.h.{layer}.mlp.down_proj": "down",
            "transformer.norm": "final_norm",
            "lm_head": "head",
        },
        _config(
            "num_key_value_heads rms_norm_eps partial_rotary_factor tie_word_embeddings "
            "max_position_embeddings original_max_position_embeddings",
            _BASE,
            {"model_type": "phi3"},
        ),
    ),
)
MODEL_TYPES = {kind.name: kind for kind in _TYPES}
# The type that MLC's own converter gives a source in one of these layouts.
TYPE_OF_DIALECT = {
    "internlm": "internlm",
    "internlm2": "internlm2",
    "baichuan": "baichuan",
    "phi-msft": "phi-msft",
    "mixformer": "phi-msft",
}
