"""Nomic BERT: rotary positions, a gated MLP, and no biases but those of its norms and heads."""

from refold.spellings import Family, Keys, Spelling, encoders, gguf, join, parts, without, written

# transformers does without these, and vLLM reads them.
_RELEASE_KEYS: Keys = {
    "activation_function": written(lambda f: "swiglu" if f["hidden_act"] == "silu" else "geglu"),
    **dict.fromkeys(("mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias"), written(False)),
    "rotary_emb_interleaved": written(False),
    "rotary_emb_scale_base": written(None),
    "layer_norm_epsilon": written(lambda facts: facts["layer_norm_eps"]),
    "n_inner": written(lambda facts: facts["intermediate_size"]),
    "n_embd": written(lambda facts: facts["hidden_size"]),
    "n_layer": written(lambda facts: facts["num_hidden_layers"]),
}

NOMIC_BERT = Family(
    name="nomic_bert",
    architecture="NomicBertForMaskedLM",
    releases=("Nomic Embed",),
    tower=encoders.post_norm_encoder(
        parts.TOKEN_TYPES,
        sublayers=(
            parts.attention(),
            encoders.OWN_KEYS,
            parts.ATTN_SUM_NORM,
            parts.mlp(),
            parts.MLP_SUM_NORM,
        ),
    ),
    defaults={
        "vocab_size": 30528,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "layer_norm_eps": 1e-12,
        "tie_word_embeddings": True,
        # Only the release's own code reads these five.
        "prenorm": False,
        "causal": False,
        "activation_function": "swiglu",
        "rotary_emb_fraction": 1.0,
        "rotary_emb_interleaved": False,
        "type_vocab_size": 2,
        "rope_theta": 1000.0,
        "rope_scaling": None,
    },
    biases={
        "embed_norm attn_sum_norm mlp_sum_norm pooler head_dense head_norm head": True,
        "next_sentence": True,
    },
    aliases={
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "layer_norm_epsilon": "layer_norm_eps",
        "rotary_emb_base": "rope_theta",
    },
    foreign=("moe_every_n_layers",),
    heads=(*encoders.usual_heads(pooler=True, answers=False), encoders.BERT_CLASSIFIER),
    hf=Spelling(
        engine="models/nomic_bert",
        # vLLM matches the modules in floats by a name that is not their path.
        in_memory={"encoder.layers.": ".encoder.layer.", "attn.Wqkv": "attention.qkv_proj"},
        rows={
            "nomic_bert.embeddings.word_embeddings": "embed",
            "nomic_bert.embeddings.token_type_embeddings": "token_types",
            "nomic_bert.emb_ln": "embed_norm",
            "nomic_bert.encoder.layers.{layer}.attn.Wqkv": join("q k v"),
            "nomic_bert.encoder.layers.{layer}.attn.out_proj": "o",
            "nomic_bert.encoder.layers.{layer}.norm1": "attn_sum_norm",
            "nomic_bert.encoder.layers.{layer}.mlp.fc11": "up",
            "nomic_bert.encoder.layers.{layer}.mlp.fc12": "gate",
            "nomic_bert.encoder.layers.{layer}.mlp.fc2": "down",
            "nomic_bert.encoder.layers.{layer}.norm2": "mlp_sum_norm",
            "nomic_bert.pooler.dense": "pooler",
            "cls.predictions.transform.dense": "head_dense",
            "cls.predictions.transform.layer_norm": "head_norm",
            "cls.predictions.{decoder.weight|bias}": "head",
            "cls.predictions.decoder.bias{|}": "head_bias_copy",
        },
        older=(
            {
                "nomic_bert.embeddings.LayerNorm": "embed_norm",
                "nomic_bert.layers.{layer}.self_attn.q_proj": "q",
                "nomic_bert.layers.{layer}.self_attn.k_proj": "k",
                "nomic_bert.layers.{layer}.self_attn.v_proj": "v",
                "nomic_bert.layers.{layer}.self_attn.o_proj": "o",
                "nomic_bert.layers.{layer}.post_attention_layernorm": "attn_sum_norm",
                "nomic_bert.layers.{layer}.post_mlp_layernorm": "mlp_sum_norm",
                "nomic_bert.layers.{layer}.mlp.gate_proj": "gate",
                "nomic_bert.layers.{layer}.mlp.up_proj": "up",
                "nomic_bert.layers.{layer}.mlp.down_proj": "down",
            },
        ),
        keys=_RELEASE_KEYS,
        state_dict="older",
    ),
    gguf=Spelling(
        name="nomic-bert",
        engine="src/models/nomic-bert.cpp",
        rows=without(gguf.DECODER | encoders.GGUF_ROWS | gguf.FUSED_QKV, "pooler"),
        older=(encoders.GGUF_ONE_ROW[0],),
        keys=encoders.GGUF_KEYS,
        assumes=gguf.EVEN_HEADS,
        head="none",
    ),
)

FAMILIES = [NOMIC_BERT]
