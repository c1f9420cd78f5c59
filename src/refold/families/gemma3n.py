"""Gemma 3n: several streams (AltUp), a low-rank residual (LAuReL), and per-layer embeddings."""

from statistics import NormalDist

from refold.spellings import (
    INSIDE,
    Config,
    Constant,
    Facts,
    Family,
    Spelling,
    computed,
    float_key,
    gguf,
    hf,
    layer_keys,
    mlx,
    padded,
    parts,
    per_layer,
    stack,
    unused,
    with_local_scaling,
    written,
    wrong_if,
)

_AXES = {
    "hidden": "hidden_size",
    "stream": "altup_num_inputs",
    "from": "altup_num_inputs",
    "rank": "laurel_rank",
}
_ALTUP = parts.Part(
    parts.roles(parts.Trait.SENSITIVE, altup_router="stream | hidden")
    | parts.roles(altup_scale="hidden")
    | parts.roles(altup_predict="stream from | mode", altup_correct="stream | mode"),
    {**_AXES, "mode": "altup_num_inputs"},
)
_LAUREL = parts.Part(parts.roles(laurel_down="rank | hidden", laurel_up="hidden | rank"), _AXES)
_MORE_STREAMS = parts.Part(
    parts.roles(parts.Trait.NUMBERED, stream_in="hidden | channel", stream_out="hidden | channel"),
    {
        "hidden": "hidden_size",
        "channel": "hidden_size",
        "expert": lambda f: f["altup_num_inputs"] - 1,
    },
)


def _usual_sparsity(facts: Facts) -> list[float]:
    return [0.95 if layer < 10 else 0.0 for layer in range(facts["num_hidden_layers"])]


def _derive_facts(facts: Config) -> Config:
    depth, sizes = facts["num_hidden_layers"], facts["intermediate_size"] or 16384
    return {
        "intermediate_size": sizes if isinstance(sizes, list) else [sizes] * depth,
        "activation_sparsity_pattern": facts["activation_sparsity_pattern"]
        or (_usual_sparsity(facts) if depth > 10 else [0.0] * depth),
        "layer_types": parts.full_every(5, facts),
        "hidden_act": facts["hidden_activation"],
    }


def _list_cutoffs(facts: Facts) -> list[float]:
    return [
        NormalDist().inv_cdf(share) if share else float("-inf")
        for share in facts["activation_sparsity_pattern"]
    ]


# Engines load keys and values for the layers that share those of an earlier one.
_UNUSED = Constant(
    0.0, lambda f: (f["num_key_value_heads"] * f["head_dim"], f["hidden_size"]), parts.reuses_keys
)
_UNUSED_NORM = Constant(0.0, lambda facts: (facts["head_dim"],), parts.reuses_keys)

_HF_ROWS = (
    hf.DECODER
    | per_layer.HF_ROWS
    | hf.OUTPUT_NORMS
    | {
        "model.altup_projections.{expert}": "stream_in",
        "model.altup_unembed_projections.{expert}": "stream_out",
        "model.layers.{layer}.altup.router_norm": "altup_norm",
        "model.layers.{layer}.altup.modality_router": "altup_router",
        "model.layers.{layer}.altup.correct_output_scale{|}": "altup_scale",
        "model.layers.{layer}.altup.prediction_coefs": "altup_predict",
        "model.layers.{layer}.altup.correction_coefs": "altup_correct",
        "model.layers.{layer}.laurel.linear_left": "laurel_down",
        "model.layers.{layer}.laurel.linear_right": "laurel_up",
        "model.layers.{layer}.laurel.post_laurel_norm": "laurel_norm",
    }
)

GEMMA3N = Family(
    name="gemma3n_text",
    architecture="Gemma3nForCausalLM",
    releases=("Gemma 3n",),
    tower=parts.decoder(
        (parts.norm("altup_norm"), _ALTUP, parts.ATTN_NORM, _LAUREL, parts.norm("laurel_norm")),
        (parts.sharing_attention(), parts.ATTN_OUT_NORM, parts.MLP_NORM),
        (
            parts.Varying(
                parts.mlp(),
                {"intermediate_size": lambda facts: facts["intermediate_size"][facts[parts.LAYER]]},
            ),
            parts.MLP_OUT_NORM,
            parts.PER_LAYER_INPUT,
        ),
        embedding=(parts.SCALED_EMBEDDING, parts.PER_LAYER_EMBEDDING, _MORE_STREAMS),
    ),
    defaults={
        "vocab_size": 262400,
        "hidden_size": 2048,
        "intermediate_size": None,
        "num_hidden_layers": 35,
        "num_attention_heads": 8,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-06,
        "rope_theta": 1000000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "rope_local_base_freq": 10000.0,
        "rope_local_scaling": None,
        "sliding_window": 512,
        "layer_types": None,
        "hidden_activation": "gelu_pytorch_tanh",
        "activation_sparsity_pattern": None,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 15,
        "laurel_rank": 64,
        "altup_num_inputs": 4,
        "altup_active_idx": 0,
        "altup_correct_scale": True,
        "final_logit_softcapping": 30.0,
    },
    biases={"q k v o": "attention_bias"},
    derive=_derive_facts,
    layer_keys={
        "num_kv_shared_layers": layer_keys.entangling,
        "hidden_size_per_layer_input": layer_keys.entangling,
    },
    hf=Spelling(
        engine="models/gemma3n",
        in_memory={
            f".{name}": f".self_decoder.{name}"
            for name in ("per_layer_model_projection", "altup_projections")
        },
        rows=_HF_ROWS,
        respell=with_local_scaling,
    ),
    gguf=Spelling(
        name="gemma3n",
        engine="src/models/gemma3n.cpp",
        rows=gguf.DECODER
        | per_layer.GGUF_ROWS
        | {
            "per_layer_token_embd": padded("layer_embed", to="vocab_size"),
            "altup_proj": stack("stream_in"),
            "altup_unembd_proj": stack("stream_out"),
            "blk.{layer}.altup_router_norm": "altup_norm",
            "blk.{layer}.altup_router": "altup_router",
            "blk.{layer}.altup_correct_scale": "altup_scale",
            "blk.{layer}.altup_predict_coef": "altup_predict",
            "blk.{layer}.altup_correct_coef": "altup_correct",
            "blk.{layer}.laurel_l": "laurel_down",
            "blk.{layer}.laurel_r": "laurel_up",
            "blk.{layer}.laurel_post_norm": "laurel_norm",
        },
        constants={
            "blk.{layer}.attn_k.weight": _UNUSED,
            "blk.{layer}.attn_v.weight": _UNUSED,
            "blk.{layer}.attn_k_norm.weight": _UNUSED_NORM,
        },
        keys={
            "feed_forward_length": gguf.by_layer(
                lambda f: f["intermediate_size"][f[parts.LAYER]],
                lambda sizes, _: {"intermediate_size": sizes},
            ),
            **gguf.windows(5),
            "rope.freq_base_swa": float_key("rope_local_base_freq", 10000.0),
            # llama.cpp reads none of the computed keys: its code has the values of the releases.
            "altup.active_idx": computed(lambda facts: facts["altup_active_idx"]),
            "altup.num_inputs": computed(lambda facts: facts["altup_num_inputs"]),
            "embedding_length_per_layer_input": computed(
                lambda facts: facts["hidden_size_per_layer_input"]
            ),
            "attention.shared_kv_layers": computed(lambda facts: facts["num_kv_shared_layers"]),
            "activation_sparsity_scale": written(_list_cutoffs),
            "final_logit_softcapping": computed(30.0, float),
        },
        assumes={
            "num_kv_shared_layers": lambda facts: max(facts["num_hidden_layers"] - 20, 0),
            "vocab_size_per_layer_input": unused(lambda facts: min(facts["vocab_size"], 262144)),
            "activation_sparsity_pattern": _usual_sparsity,
            **gguf.A_SLIDING_LAYER,
            **per_layer.GGUF_ASSUMES,
            "intermediate_size": wrong_if(
                lambda facts: len(set(facts["intermediate_size"])) > 1,
                "needs MLPs of one size, and these are not",
            ),
            "per_layer_tokens": wrong_if(
                lambda f: f["vocab_size_per_layer_input"] > f["vocab_size"],
                "needs no more per-layer embeddings than tokens",
            ),
            **gguf.ONE_ROPE_GAIN,
        },
        biases="",
    ),
    mlx=Spelling(
        name="gemma3n",
        engine="models/gemma3n.py",
        rows=_HF_ROWS,
        prefixes=INSIDE,
        constants={
            "model.layers.{layer}.self_attn.k_proj.weight": _UNUSED,
            "model.layers.{layer}.self_attn.v_proj.weight": _UNUSED,
            "model.layers.{layer}.self_attn.k_norm.weight": _UNUSED_NORM,
        },
        assumes={
            "attention_bias": False,
            "rope_scaling": None,
            "rope_local_scaling": None,
            **mlx.BOTH_KINDS_OF_LAYER,
        },
        head="tied",
    ),
)

FAMILIES = [GEMMA3N]
