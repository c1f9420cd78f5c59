"""The names, and the fields of `model_config`, that MLC's model types share."""

from refold.containers.documents import Document
from refold.model.assumptions import Assumptions, wrong_if
from refold.model.config import Facts, rope_type
from refold.model.keys import ConfigKey, Keys, written
from refold.model.parts.positions import ROTARY, WINDOW
from refold.model.rows import join, shared, stack

DECODER = shared(
    {
        "model.embed_tokens": "embed",
        "model.layers.{layer}.input_layernorm": "attn_norm",
        "model.layers.{layer}.self_attn.q_norm": "q_norm",
        "model.layers.{layer}.self_attn.k_norm": "k_norm",
        "model.layers.{layer}.self_attn.o_proj": "o",
        "model.layers.{layer}.post_attention_layernorm": "mlp_norm",
        "model.layers.{layer}.post_feedforward_layernorm": "mlp_out_norm",
        "model.layers.{layer}.mlp.down_proj": "down",
        "model.norm": "final_norm",
        "lm_head": "head",
        "model.layers.{layer}.self_attn.qkv_proj": join("q k v"),
        "model.layers.{layer}.mlp.gate_up_proj": join("gate up"),
    }
)
OUTPUT_NORMS = shared(
    {
        "model.layers.{layer}.post_attention_layernorm": "attn_out_norm",
        "model.layers.{layer}.pre_feedforward_layernorm": "mlp_norm",
    }
)
EXPERTS = shared(
    {
        "model.layers.{layer}.mlp.gate": "router",
        "model.layers.{layer}.mlp.moe_gate_up_proj": stack(join("expert_gate expert_up")),
        "model.layers.{layer}.mlp.moe_down_proj": stack("expert_down"),
    }
)
FLOAT32 = "F32"  # in `types`: the role has it under every scheme
PREFILL_CHUNK = "prefill_chunk_size"  # a spelling states its upper bound, if that is not 8192
DEFAULT_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BASE: Keys = {"position_embedding_base": "rope_theta"}
HEAD_DIM: Keys = {"head_dim": written(lambda facts: facts["head_dim"])}  # most types work it out
ATTENTION_BIAS = ConfigKey("attention_bias", encode=lambda f: f.get("attention_bias", False))
WINDOW_SIZE = ConfigKey(
    "sliding_window",
    default=-1,
    encode=lambda facts: WINDOW.maths(dict(facts))["sliding_window"] or -1,
    decode=lambda size, _: {"sliding_window": None if size in (0, -1) else size},
)
# The fields of Qwen's mixtures, which have experts in every layer.
QWEN_EXPERTS: Keys = {
    "num_experts": "num_local_experts",
    "num_experts_per_tok": "num_experts_per_tok",
    "moe_intermediate_size": "moe_intermediate_size",
    "norm_topk_prob": "norm_topk_prob",
    "decoder_sparse_step": written(1),
    "dtype": written("float32"),
}
HEADS_DIVIDE_HIDDEN: Assumptions = {
    "num_attention_heads": wrong_if(
        lambda facts: facts["hidden_size"] % facts["num_attention_heads"],
        "compiles no model whose hidden size is not a multiple of its number of heads",
    )
}
_SIZES = "hidden_size intermediate_size vocab_size num_hidden_layers num_attention_heads"


def fields(same: str) -> Keys:
    """Return the sizes, and the fields in `same`, all of which have transformers' names."""
    sizes = {key: ConfigKey(key, required=True) for key in _SIZES.split()}
    return {**sizes, **HEAD_DIM, **{key: key for key in same.split()}}


def in_text_config(keys: Keys) -> Keys:
    """Return these fields inside `text_config`, and the size of the vocabulary beside it."""
    return {
        **{f"text_config.{name}": key for name, key in keys.items()},
        "text_config.vocab_size": written(lambda facts: facts["vocab_size"]),
        "vocab_size": keys["vocab_size"],
    }


def one_scaling(kind: str, type_key: str, *fields: str) -> Keys:
    """Return the row of a type that obeys only this kind of rope scaling, named under `type_key`.

    If `fields` are given, it reads only those, and takes any scaling to be of this kind.
    """

    def keep_fields(scaling: Document) -> Document:
        return {type_key: kind} | {key: scaling.get(key) for key in fields} if fields else scaling

    def encode(facts: Facts) -> Document | None:
        scaling = ROTARY.maths(dict(facts))["rope_scaling"]
        return keep_fields(scaling) if rope_type(scaling) == kind else None

    def decode(scaling: object, _: Facts) -> Document:
        obeyed = isinstance(scaling, dict) and type_key in scaling
        return {
            "rope_scaling": keep_fields(scaling) if isinstance(scaling, dict) and obeyed else None
        }

    return {"rope_scaling": ConfigKey("rope_scaling", default=None, encode=encode, decode=decode)}
