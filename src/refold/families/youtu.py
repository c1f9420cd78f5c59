"""Youtu-LLM: DeepSeek's latent attention, with no experts."""

from refold.spellings import (
    Family,
    Spelling,
    computed,
    gguf,
    hf,
    latent,
    megatron,
    mlx,
    parts,
    written,
)

YOUTU = Family(
    name="youtu",
    architecture="YoutuForCausalLM",
    releases=("Youtu-LLM",),
    tower=parts.decoder((parts.ATTN_NORM, parts.latent_attention(), parts.MLP_NORM), parts.mlp()),
    defaults={
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "num_key_value_heads": 16,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
    },
    biases={"q_down kv_down k_rope o": "attention_bias"},
    hf=Spelling(
        engine="models/youtu",
        rows=hf.DECODER | latent.HF_ROWS,
        # Its class zeroes the padding token's embedding, even in a model that it loads.
        respell=lambda config, _: config | {"pad_token_id": None},
    ),
    gguf=Spelling(
        name="deepseek2",
        engine="src/models/deepseek2.cpp",
        rows=gguf.DECODER | latent.GGUF_ROWS,
        older=(latent.GGUF_JOINED_KV,),
        keys={
            **latent.GGUF_KEYS,
            "leading_dense_block_count": computed(lambda facts: facts["num_hidden_layers"]),
            "expert_feed_forward_length": written(lambda facts: facts["intermediate_size"]),
            "expert_shared_count": written(0),
        },
        assumes={
            **latent.ALL_HEADS,
            "rope_interleave": True,
            **latent.GGUF_WHOLE_QUERY_BY_DEPTH,
            **latent.GGUF_ASSUMES,
        },
    ),
    mlx=Spelling(
        name="youtu_llm",
        engine="models/youtu_llm.py",
        rows=hf.DECODER | latent.HF_ROWS,
        keys={"rope_traditional": written(lambda facts: facts["rope_interleave"])},
        assumes={**mlx.SMALL_EPS, **latent.PLAIN_SCALE},
        engine_keys={"mlp_bias": False},
        rope_scalings=mlx.ANY_SCALING,
    ),
    megatron=Spelling(
        engine="core/models/gpt/gpt_model.py",
        rows=megatron.DECODER | latent.MEGATRON_ROWS,
    ),
)

FAMILIES = [YOUTU]
