"""Llamas that were released with code of their own: Yi, Baichuan, InternLM and InternLM2."""

from dataclasses import replace

from refold.containers.documents import Document
from refold.families.common import mlc
from refold.families.common.hf import hf_table
from refold.families.dialects.dialect import Dialect
from refold.families.llama import ALIBI_LAYERS, BAICHUAN_ALIBI, LLAMA
from refold.model.config import ABSENT, Config, rope_type
from refold.model.mapping.config_map import ConfigKey, ConfigMap, Facts, only_read
from refold.model.mapping.table import Table, join, overlay
from refold.model.parts.decoder import NORMALIZED_HEAD
from refold.tensors.tensor import Tensors

_NO_BIASES = {"attention_bias": False, "mlp_bias": False}
_CONTEXT = "max_position_embeddings"
_BAICHUAN_2_VOCABULARY = 125696
_MLC_CONSTANTS = {"use_cache": True, **mlc.DEFAULT_TOKENS}

YI = Dialect(
    name="yi",
    summary="the first Yi releases, with ln1 and ln2",
    family=LLAMA,
    table=overlay(
        hf_table(LLAMA),
        {"model.layers.{layer}.ln1": "attn_norm", "model.layers.{layer}.ln2": "mlp_norm"},
    ),
    config=ConfigMap(
        defaults={"rope_theta": 5e6, "rms_norm_eps": 1e-5},
        implied={**_NO_BIASES, "rope_scaling": None},
        constants={"architectures": ["YiForCausalLM"], "model_type": "Yi"},
        carries_others=True,
    ),
    model_types=("Yi", "yi"),
    telltale="layers.0.ln2.weight",
)


def _baichuan_family(facts: Facts) -> str:
    """No key says that the 13B has ALiBi. Its sizes do."""
    width = (facts["hidden_size"], facts["num_attention_heads"])
    alibi = facts["num_hidden_layers"] == ALIBI_LAYERS or width == (5120, 40)
    return (BAICHUAN_ALIBI if alibi else LLAMA).name


def _looks_second_generation(facts: Facts) -> bool:
    """Fine-tunes add tokens, so a little more counts too. The first generation has 64,000."""
    size = facts["vocab_size"]
    return isinstance(size, int) and 0 <= size - _BAICHUAN_2_VOCABULARY < 2048


def _unusual_head(facts: Facts) -> object:
    normalized = bool(facts.get(NORMALIZED_HEAD))
    return ABSENT if normalized == _looks_second_generation(facts) else normalized


BAICHUAN = Dialect(
    name="baichuan",
    summary="Baichuan 1 and 2, with a fused W_pack",
    family=LLAMA,
    table=overlay(hf_table(LLAMA), {"model.layers.{layer}.self_attn.W_pack": join("q k v")}),
    config=ConfigMap(
        {
            "model_max_length": _CONTEXT,
            _CONTEXT: ConfigKey(
                _CONTEXT,
                encode=lambda f: (
                    ABSENT if f.get("model_type") == BAICHUAN_ALIBI.name else f[_CONTEXT]
                ),
            ),
            # For refold alone: Baichuan's code has no such key.
            NORMALIZED_HEAD: ConfigKey(NORMALIZED_HEAD, encode=_unusual_head),
        },
        required=("hidden_size", "num_attention_heads", "num_hidden_layers", "vocab_size"),
        implied={**_NO_BIASES, "rope_theta": 10000.0, "rope_scaling": None}
        | {"model_type": _baichuan_family},
        guesses={NORMALIZED_HEAD: _looks_second_generation},
        derived=("num_key_value_heads", "head_dim"),
        constants={"architectures": ["BaichuanForCausalLM"], "model_type": "baichuan"},
        carries_others=True,
    ),
    model_types=("baichuan",),
    telltale="layers.0.self_attn.W_pack.weight",
    normalizes_head=True,
    other_families=(BAICHUAN_ALIBI,),
    mlc=mlc.InMlc(
        "baichuan",
        mlc.fused("W_pack"),
        mlc.keys("rms_norm_eps"),
        {"initializer_range": 0.02, "tie_word_embeddings": False, **_MLC_CONSTANTS},
        head="stored",
    ),
)


def _scaling_by_type(facts: Facts) -> Document | None:
    kind = rope_type(facts["rope_scaling"])
    known = kind in ("linear", "dynamic")
    return {"type": kind, "factor": facts["rope_scaling"].get("factor")} if known else None


def _with_rope_type(scaling: object, _: Facts) -> Config:
    if isinstance(scaling, dict) and "type" in scaling:
        scaling = scaling | {"rope_type": scaling["type"]}
    return {"rope_scaling": scaling}


def _rotary(facts: Facts) -> Document:
    rotary, scaling = {"base": facts["rope_theta"], "type": "origin"}, facts["rope_scaling"]
    dynamic = rope_type(scaling) == "dynamic"
    return rotary | (
        {"type": "dynamic", "scaling_factor": scaling.get("factor")} if dynamic else {}
    )


def _from_rotary(rotary: Document, facts: Facts) -> Config:
    dynamic = {"type": "dynamic", "factor": rotary.get("scaling_factor", 1.0)}
    scaling = dynamic if rotary.get("type") == "dynamic" else None
    return {"rope_theta": rotary.get("base", 10000.0)} | _with_rope_type(scaling, facts)


def _stored_bias(native: Document, stated: Config, ranks: list[Tensors]) -> Document:
    biased = any(name.endswith((".wo.bias", ".o_proj.bias")) for name in ranks[0])
    return {} if "attention_bias" in stated else {"bias": biased}


_BIAS = ConfigKey("attention_bias", encode=lambda facts: bool(facts.get("attention_bias")))
_SCALING = ConfigKey("rope_scaling", encode=_scaling_by_type, decode=_with_rope_type, nullable=True)
_ROTARY = ConfigKey(kind=dict, encode=_rotary, decode=_from_rotary)
_INTERNLM_CONFIG = ConfigMap(
    {"bias": _BIAS, "rope_theta": only_read("rope_theta"), "rope_scaling": only_read(_SCALING)}
    | {"rotary": _ROTARY},
    implied={"mlp_bias": False},
    derived=("num_key_value_heads", "head_dim"),
    constants={"architectures": ["InternLMForCausalLM"], "model_type": "internlm"},
    carries_others=True,
)
INTERNLM = Dialect(
    name="internlm",
    summary="InternLM 1, with biases in attention",
    family=LLAMA,
    table=hf_table(LLAMA),
    config=_INTERNLM_CONFIG,
    model_types=("internlm",),
    measured=_stored_bias,
    mlc=mlc.InMlc(
        "internlm",
        mlc.fused("wqkv_pack"),
        mlc.keys("rms_norm_eps") | {"bias": "attention_bias"},
        {"bias": False, **_MLC_CONSTANTS},
        head="stored",
    ),
)

_INTERNLM2_TABLE: Table = {
    "model.tok_embeddings": "embed",
    "model.layers.{layer}.attention_norm": "attn_norm",
    "model.layers.{layer}.attention.wqkv": join("q k v", per="group"),
    "model.layers.{layer}.attention.wo": "o",
    "model.layers.{layer}.ffn_norm": "mlp_norm",
    "model.layers.{layer}.feed_forward.w1": "gate",
    "model.layers.{layer}.feed_forward.w3": "up",
    "model.layers.{layer}.feed_forward.w2": "down",
    "model.norm": "final_norm",
    "output": "head",
}
_MLC_FUSIONS: Table = {
    "model.layers.{layer}.attention.wqkv": join("q k v"),
    "model.layers.{layer}.feed_forward.gate_up_proj": join("gate up"),
}
INTERNLM2 = Dialect(
    name="internlm2",
    summary="InternLM2 and 2.5, with wqkv grouped by key/value head",
    family=LLAMA,
    table=_INTERNLM2_TABLE,
    config=replace(
        _INTERNLM_CONFIG,
        keys={"bias": _BIAS, "rope_scaling": _SCALING, "rotary": only_read(_ROTARY)},
        derived=("head_dim",),
        constants={"architectures": ["InternLM2ForCausalLM"], "model_type": "internlm2"},
    ),
    model_types=("internlm2",),
    telltale="layers.0.attention.wqkv.weight",
    measured=_stored_bias,
    mlc=mlc.InMlc(
        "internlm2",
        overlay(_INTERNLM2_TABLE, _MLC_FUSIONS),
        mlc.keys("num_key_value_heads rms_norm_eps rope_theta") | {"bias": "attention_bias"},
        {"bias": False, **_MLC_CONSTANTS},
        head="stored",
        prefill_chunk=2048,
    ),
)
