"""Llamas that were released with code of their own: Yi, Baichuan, InternLM and InternLM2."""

from refold.containers.documents import Document
from refold.model.config import ABSENT, Config, Facts, rope_type
from refold.model.keys import ConfigKey, only_read, written
from refold.model.mapping.config_map import ConfigMap, Unsure
from refold.model.parts.decoder import NORMALIZED_HEAD
from refold.model.rows import Rows, join, without
from refold.model.spelling import Spelling
from refold.spellings import hf, mlc
from refold.spellings.dialects.dialect import Dialect
from refold.tensors.tensor import Tensors

_LLAMA = without(hf.DECODER, "q_norm k_norm mlp_out_norm")
_MLC_LLAMA = without(mlc.DECODER, "q_norm k_norm mlp_out_norm")
_W_PACK = {"model.layers.{layer}.self_attn.W_pack": join("q k v")}
_ALIBI = "baichuan-alibi"
_NO_BIASES = {"attention_bias": False, "mlp_bias": False}
_CONTEXT = "max_position_embeddings"
_BAICHUAN_VOCABULARIES = {64000: False, 125696: True}  # and whether the head is normalised
_MLC_CONSTANTS = {key: written(v) for key, v in {"use_cache": True, **mlc.DEFAULT_TOKENS}.items()}

YI = Dialect(
    spelling=Spelling(
        name="yi",
        engine="modeling_yi.py",
        rows=_LLAMA
        | {"model.layers.{layer}.ln1": "attn_norm", "model.layers.{layer}.ln2": "mlp_norm"},
        assumes={**_NO_BIASES, "rope_scaling": None},
    ),
    summary="the first Yi releases, with ln1 and ln2",
    family="llama",
    reading=ConfigMap(
        defaults={"rope_theta": 5e6, "rms_norm_eps": 1e-5},
        constants={"architectures": ["YiForCausalLM"], "model_type": "Yi"},
        carries_others=True,
    ),
    model_types=("Yi", "yi"),
    telltale="layers.0.ln2.weight",
)


def _baichuan_family(facts: Facts) -> str:
    """Return the family, by the sizes: no key says that the 13B has ALiBi."""
    width = (facts["hidden_size"], facts["num_attention_heads"])
    alibi = facts["num_hidden_layers"] == 40 or width == (5120, 40)
    return _ALIBI if alibi else "llama"


def _normalizes_head(facts: Facts) -> bool | Unsure:
    """Return whether the vocabulary is Baichuan 2's and not 1's, or a little more after tuning."""
    size = facts["vocab_size"] if isinstance(facts["vocab_size"], int) else 0
    for released, normalizes in _BAICHUAN_VOCABULARIES.items():
        if 0 <= size - released < 2048:
            return normalizes
    return Unsure(size > max(_BAICHUAN_VOCABULARIES), is_likely=size < min(_BAICHUAN_VOCABULARIES))


def _unusual_head(facts: Facts) -> object:
    normalized, guess = bool(facts.get(NORMALIZED_HEAD)), _normalizes_head(facts)
    return ABSENT if guess in (normalized, Unsure(normalized, is_likely=True)) else normalized


BAICHUAN = Dialect(
    spelling=Spelling(
        name="baichuan",
        engine="modeling_baichuan.py",
        rows=_LLAMA | _W_PACK,
        keys={
            "model_max_length": _CONTEXT,
            _CONTEXT: ConfigKey(
                _CONTEXT,
                encode=lambda f: ABSENT if f.get("model_type") == _ALIBI else f[_CONTEXT],
            ),
            # For refold alone: Baichuan's code has no such key.
            NORMALIZED_HEAD: ConfigKey(NORMALIZED_HEAD, encode=_unusual_head),
        },
        assumes={**_NO_BIASES, "rope_theta": 10000.0, "rope_scaling": None}
        | {"model_type": _baichuan_family},
    ),
    summary="Baichuan 1 and 2, with a fused W_pack",
    family="llama",
    reading=ConfigMap(
        required=("hidden_size", "num_attention_heads", "num_hidden_layers", "vocab_size"),
        guesses={NORMALIZED_HEAD: _normalizes_head},
        derived=("num_key_value_heads", "head_dim"),
        constants={"architectures": ["BaichuanForCausalLM"], "model_type": "baichuan"},
        carries_others=True,
    ),
    model_types=("baichuan",),
    telltale="layers.0.self_attn.W_pack.weight",
    normalizes_head=True,
    mlc=Spelling(
        name="baichuan",
        engine="model/baichuan/baichuan_model.py",
        rows=_MLC_LLAMA | _W_PACK,
        keys={
            **mlc.fields("rms_norm_eps"),
            "initializer_range": written(0.02),
            "tie_word_embeddings": written(False),
            **_MLC_CONSTANTS,
        },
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

INTERNLM = Dialect(
    spelling=Spelling(
        name="internlm",
        engine="modeling_internlm.py",
        rows=_LLAMA,
        keys={
            "bias": _BIAS,
            "rope_theta": only_read("rope_theta"),
            "rope_scaling": only_read(_SCALING),
            "rotary": _ROTARY,
        },
        assumes={"mlp_bias": False},
    ),
    summary="InternLM 1, with biases in attention",
    family="llama",
    reading=ConfigMap(
        derived=("num_key_value_heads", "head_dim"),
        constants={"architectures": ["InternLMForCausalLM"], "model_type": "internlm"},
        carries_others=True,
    ),
    model_types=("internlm",),
    measured=_stored_bias,
    mlc=Spelling(
        name="internlm",
        engine="model/internlm/internlm_model.py",
        rows=_MLC_LLAMA | {"model.layers.{layer}.self_attn.wqkv_pack": join("q k v")},
        keys={**mlc.fields("rms_norm_eps"), "bias": _BIAS, **_MLC_CONSTANTS},
        head="stored",
    ),
)

_INTERNLM2_ROWS = Rows(
    {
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
)
INTERNLM2 = Dialect(
    spelling=Spelling(
        name="internlm2",
        engine="modeling_internlm2.py",
        rows=_INTERNLM2_ROWS,
        keys={"bias": _BIAS, "rope_scaling": _SCALING, "rotary": only_read(_ROTARY)},
        assumes={"mlp_bias": False},
    ),
    summary="InternLM2 and 2.5, with wqkv grouped by key/value head",
    family="llama",
    reading=ConfigMap(
        derived=("head_dim",),
        constants={"architectures": ["InternLM2ForCausalLM"], "model_type": "internlm2"},
        carries_others=True,
    ),
    model_types=("internlm2",),
    telltale="layers.0.attention.wqkv.weight",
    measured=_stored_bias,
    mlc=Spelling(
        name="internlm2",
        engine="model/internlm2/internlm2_model.py",
        rows=_INTERNLM2_ROWS
        | {
            "model.layers.{layer}.attention.wqkv": join("q k v"),
            "model.layers.{layer}.feed_forward.gate_up_proj": join("gate up"),
        },
        keys={
            **mlc.fields("num_key_value_heads rms_norm_eps rope_theta"),
            "bias": _BIAS,
            **_MLC_CONSTANTS,
            mlc.PREFILL_CHUNK: written(2048),
        },
        head="stored",
    ),
)
