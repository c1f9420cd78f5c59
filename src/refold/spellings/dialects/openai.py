"""GPT-OSS as OpenAI released it."""

from refold.model.config import ABSENT, TIED, Facts
from refold.model.mapping.config_map import ConfigMap
from refold.model.part import Formula
from refold.model.rows import Table, join, stack
from refold.model.spelling import Spelling
from refold.spellings.dialects.dialect import Dialect

_VOCABULARY = 201088  # of the releases
_TABLE: Table = {
    "embedding": "embed",
    "block.{layer}.attn.norm.{scale|}": "attn_norm",
    "block.{layer}.attn.qkv": join("q k v"),
    "block.{layer}.attn.sinks{|}": "sinks",
    "block.{layer}.attn.out": "o",
    "block.{layer}.mlp.norm.{scale|}": "mlp_norm",
    "block.{layer}.mlp.gate": "router",
    "block.{layer}.mlp.mlp1_{weight.blocks|bias}": stack(
        join("expert_gate expert_up", per="expert_ff")
    ),
    "block.{layer}.mlp.mlp2_{weight.blocks|bias}": stack("expert_down"),
    "norm.{scale|}": "final_norm",
    "unembedding": "head",
}
_KEYS = {
    "num_hidden_layers": "num_hidden_layers",
    "num_experts": "num_local_experts",
    "experts_per_token": "num_experts_per_tok",
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "swiglu_limit": "swiglu_limit",
    "head_dim": "head_dim",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_key_value_heads",
    "sliding_window": "sliding_window",
    "initial_context_length": "rope_scaling.original_max_position_embeddings",
    "rope_theta": "rope_theta",
    "rope_scaling_factor": "rope_scaling.factor",
    "rope_ntk_alpha": "rope_scaling.beta_slow",
    "rope_ntk_beta": "rope_scaling.beta_fast",
}


def _stretched_context(facts: Facts) -> int:
    factor, first = (
        facts[f"rope_scaling.{k}"] for k in ("factor", "original_max_position_embeddings")
    )
    if not (0 < factor < 2**32 and 0 < first < 2**32):
        raise ValueError("its rope settings are not positive numbers")
    return int(factor * first)


def _token_of_release(token: int) -> Formula:
    return lambda facts: token if facts["vocab_size"] == _VOCABULARY else ABSENT


OPENAI = Dialect(
    spelling=Spelling(
        name="gpt-oss",
        engine="gpt_oss/torch/model.py",
        claims=lambda config: (
            "model_type" not in config and {"experts_per_token", "swiglu_limit"} <= config.keys()
        ),
        rows=_TABLE,
        keys=_KEYS,
        assumes={
            "rope_scaling.rope_type": "yarn",
            "rope_scaling.truncate": False,
            "rms_norm_eps": 1e-5,
            "attention_bias": True,
            "hidden_act": "silu",
            "max_position_embeddings": _stretched_context,
        },
        head="stored",
    ),
    summary="OpenAI's GPT-OSS release, the original/ folder",
    family="gpt_oss",
    reading=ConfigMap(
        required=("num_hidden_layers", "num_experts", "vocab_size", "hidden_size"),
        defaults={
            "rope_scaling.original_max_position_embeddings": 4096,
            "rope_scaling.factor": 32.0,
            "rope_scaling.beta_slow": 1.0,
            "rope_scaling.beta_fast": 32.0,
        },
        guesses={
            TIED: False,
            "eos_token_id": _token_of_release(200002),
            "pad_token_id": _token_of_release(199999),
        },
    ),
)
