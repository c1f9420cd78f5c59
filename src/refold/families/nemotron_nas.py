"""Llama-Nemotron: a Llama in which a search has resized, replaced or removed each sublayer."""

from typing import Any

from refold.spellings import (
    Config,
    Facts,
    Family,
    OwnCode,
    Spelling,
    gguf,
    hf,
    mlx,
    parts,
    wrong_if,
)

_BLOCKS, _HEADS, _HIDDEN = "block_configs", "num_attention_heads", "hidden_size"
_WHOLE, _LINEAR, _NONE = "whole", "linear", "none"
_PLAIN = {"attention": {"n_heads_in_group": 1}, "ffn": {"ffn_mult": 4.0}}
_STEP = 256  # the size of an MLP is rounded up to a multiple of this


def _sublayer(facts: Facts, name: str) -> Any:
    return facts[_BLOCKS][facts[parts.LAYER]][name]


def _kind(facts: Facts, name: str) -> str:
    stated = _sublayer(facts, name)
    return (
        _NONE if stated.get("no_op") else _LINEAR if stated.get("replace_with_linear") else _WHOLE
    )


def _kinds(facts: Facts) -> list[tuple[str, str]]:
    """Return the kinds of attention and of MLP in each layer."""
    layers = ({**facts, parts.LAYER: layer} for layer in range(facts["num_hidden_layers"]))
    return [(_kind(each, "attention"), _kind(each, "ffn")) for each in layers]


def _kv_heads(facts: Facts) -> int:
    if _kind(facts, "attention") != _WHOLE:
        return 0
    return int(facts[_HEADS] // _sublayer(facts, "attention")["n_heads_in_group"])


def _mlp_size(facts: Facts) -> int:
    if _kind(facts, "ffn") != _WHOLE:
        return 0
    size = int(2 * _sublayer(facts, "ffn")["ffn_mult"] * facts[_HIDDEN] / 3)
    return -(-size // _STEP) * _STEP


def _unusual(facts: Config) -> Config:
    """Return the windows and sinks of a layer, which no engine here obeys."""
    stated = _sublayer(facts, "attention")
    return {key: stated[key] for key in ("window_length", "num_sink_tokens") if stated.get(key)}


def _either(name: str, norm: parts.Part, whole: parts.Parts, role: str) -> parts.Parts:
    """Return a sublayer, or the one matrix that replaces it, or nothing."""
    linear = parts.linear(role, _HIDDEN, _HIDDEN)
    kept = parts.When(lambda facts: _kind(facts, name) == _WHOLE, whole, linear)
    return parts.When(lambda facts: _kind(facts, name) != _NONE, (norm, kept))


def _decode_blocks(kv_heads: list[int], facts: Facts) -> Config:
    """Return the config of each layer, from llama.cpp's three arrays."""
    sizes = zip(facts["_heads"], kv_heads, facts["_mlp_sizes"], strict=True)
    blocks = [
        {
            "attention": {
                "n_heads_in_group": heads // groups if groups else None,
                "no_op": not heads,
                "replace_with_linear": bool(heads and not groups),
            },
            "ffn": {
                "ffn_mult": 1.5 * size / facts[_HIDDEN] or None,
                "no_op": not size,
                "replace_with_linear": False,
            },
        }
        for heads, groups, size in sizes
    ]
    return {_BLOCKS: blocks}


_ATTENTION = parts.Varying(
    (parts.attention(), parts.Part(restate=_unusual, restated=(_BLOCKS,))),
    {"num_key_value_heads": _kv_heads},
)

NEMOTRON_NAS = Family(
    name="nemotron-nas",
    architecture="DeciLMForCausalLM",
    releases=("Llama-Nemotron 51B", "Llama-Nemotron Super", "Llama-Nemotron Ultra"),
    own_code=OwnCode(),
    other_names=("nemotron_nas",),
    tower=parts.decoder(
        _either("attention", parts.ATTN_NORM, _ATTENTION, "attn_linear"),
        _either("ffn", parts.MLP_NORM, parts.mlp(_mlp_size), "mlp_linear"),
    ),
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        _BLOCKS: None,
    },
    derive=lambda facts: {_BLOCKS: facts[_BLOCKS] or [_PLAIN] * facts["num_hidden_layers"]},
    biases={"q k v o": "attention_bias", "gate up down": "mlp_bias"},
    hf=Spelling(
        engine="modeling_decilm.py",
        rows=hf.DECODER
        | {
            "model.layers.{layer}.self_attn.linear_attn": "attn_linear",
            "model.layers.{layer}.mlp.linear_mlp": "mlp_linear",
        },
    ),
    gguf=Spelling(
        name="deci",
        engine="src/models/deci.cpp",
        rows=gguf.DECODER
        | gguf.INTERLEAVED_QK
        | {"blk.{layer}.attn_output.{weight|bias}": "attn_linear"},  # the name that `o` has too
        keys={
            "feed_forward_length": gguf.by_layer(_mlp_size, lambda sizes, _: {"_mlp_sizes": sizes}),
            "attention.head_count": gguf.by_layer(
                lambda facts: 0 if _kind(facts, "attention") == _NONE else facts[_HEADS],
                lambda heads, _: {_HEADS: max(heads), "_heads": heads},
            ),
            "attention.head_count_kv": gguf.by_layer(_kv_heads, _decode_blocks),
        },
        assumes={
            _BLOCKS: wrong_if(
                lambda facts: (
                    _kinds(facts)[0][0] == _NONE
                    or any(
                        mlp != _WHOLE and (own, mlp) != (_NONE, _NONE) for own, mlp in _kinds(facts)
                    )
                ),
                "needs attention in the first layer, and a whole MLP in each layer that is not empty",
            )
        },
        biases="q k v o gate up down",
        rope_scalings=("llama3", "longrope"),
    ),
    mlx=Spelling(
        engine="models/nemotron-nas.py",
        rows=hf.DECODER
        | {
            "model.layers.{layer}.self_attn.linear": "attn_linear",
            "model.layers.{layer}.mlp.linear": "mlp_linear",
        },
        assumes=mlx.EVEN_HEADS,
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [NEMOTRON_NAS]
