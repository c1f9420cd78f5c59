"""Command-R: one LayerNorm for attention and MLP together, and interleaved rotary pairs."""

from refold.spellings import (
    ABSENT,
    ConfigKey,
    Family,
    Spelling,
    float_key,
    gguf,
    hf,
    join,
    mlx,
    parts,
    rope_type,
    rtp_llm,
    stored,
    written,
    wrong_if,
    zero_is,
)

_HF_ROWS = (
    hf.DECODER
    | hf.INTERLEAVED_QK
    | {
        "model.layers.{layer}.self_attn.q_norm": stored("q_norm", "... | freq half"),
        "model.layers.{layer}.self_attn.k_norm": stored("k_norm", "... | freq half"),
    }
)

COHERE = Family(
    name="cohere",
    architecture="CohereForCausalLM",
    releases=("Command R", "Command R+", "Aya"),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(qk_norm="each head"),
        parts.mlp(),
        parts.PARALLEL,
        norms=parts.LAYER_NORMS,
    ),
    defaults={
        "vocab_size": 256000,
        "hidden_size": 8192,
        "intermediate_size": 22528,
        "num_hidden_layers": 40,
        "num_attention_heads": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 8192,
        "rope_theta": 500000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "layer_norm_eps": 1e-05,
        "logit_scale": 0.0625,
    },
    biases={"q k v o": "attention_bias"},
    optional={"q_norm k_norm": "use_qk_norm"},
    hf=Spelling(engine="models/cohere", rows=_HF_ROWS),
    gguf=Spelling(
        name="command-r",
        engine="src/models/command-r.cpp",
        rows=gguf.DECODER
        | gguf.INTERLEAVED_QK
        | {
            "blk.{layer}.attn_q_norm": stored("q_norm", "... | freq half"),
            "blk.{layer}.attn_k_norm": stored("k_norm", "... | freq half"),
        },
        keys={
            "context_length": ConfigKey(  # the real one stands under another key
                "max_position_embeddings",
                int,
                encode=lambda f: f.get("model_max_length") or f["max_position_embeddings"] or 2048,
            ),
            "logit_scale": zero_is(1.0, float_key("logit_scale")),
            "rope.scaling.type": written(
                lambda facts: "none" if rope_type(facts["rope_scaling"]) == "default" else ABSENT
            ),
            "tokenizer.ggml.pre": gguf.pre_tokenizer("command-r"),
        },
        assumes={
            **gguf.EVEN_HEADS,
            "use_qk_norm": wrong_if(
                lambda facts: (facts["num_hidden_layers"] >= 64) != bool(facts.get("use_qk_norm")),
                "has norms on q and k if, and only if, there are 64 layers or more, so it "
                "will not load this file",
            ),
        },
        head="tied",
    ),
    mlx=Spelling(
        engine="models/cohere.py",
        rows=_HF_ROWS,
        engine_keys={"layer_norm_bias": False},
        assumes=mlx.EVEN_HEADS,
        head="tied",
    ),
    rtp_llm=Spelling(
        name="cohere",
        engine="models/llama.py",
        rows=rtp_llm.DECODER
        | {
            "layers.{layer}.self_attention_weights.qk_layernorm.{gamma|beta}": join("q_norm k_norm")
        },
        keys={**rtp_llm.SCALED, "use_qk_norm": "use_qk_norm", "logit_scale": "logit_scale"},
        assumes={
            "rope_theta": wrong_if(
                lambda _: True,
                "turns rotary positions off and ignores logit_scale in its Cohere class, so it "
                "needs correcting before it computes this model",
            )
        },
    ),
)

FAMILIES = [COHERE]
