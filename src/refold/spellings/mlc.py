"""The names, and the fields of `model_config`, that MLC's model types share."""

from refold.containers.documents import Document
from refold.model.config import Facts, rope_type
from refold.model.keys import ConfigKey, Keys, written
from refold.model.parts.positions import ROTARY, WINDOW
from refold.model.rows import join, shared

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
PREFILL_CHUNK = "prefill_chunk_size"  # a spelling states its upper bound, if that is not 8192
DEFAULT_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BASE: Keys = {"position_embedding_base": "rope_theta"}
HEAD_DIM: Keys = {"head_dim": written(lambda facts: facts["head_dim"])}  # most types work it out
WINDOW_SIZE = ConfigKey(
    "sliding_window",
    default=-1,
    encode=lambda facts: WINDOW.maths(dict(facts))["sliding_window"] or -1,
    decode=lambda size, _: {"sliding_window": None if size in (0, -1) else size},
)
_SIZES = "hidden_size intermediate_size vocab_size num_hidden_layers num_attention_heads"


def fields(same: str) -> Keys:
    """Return the sizes, and the fields in `same`, all of which have transformers' names."""
    sizes = {key: ConfigKey(key, required=True) for key in _SIZES.split()}
    return {**sizes, **HEAD_DIM, **{key: key for key in same.split()}}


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
