"""InternLM3: a Llama with keys of its own for its biases."""

from refold.spellings import Family, OwnCode, Spelling, gguf, hf, mlx, parts, wrong_if

INTERNLM3 = Family(
    name="internlm3",
    architecture="InternLM3ForCausalLM",
    releases=("InternLM3",),
    own_code=OwnCode(
        kin="llama",
        facts=lambda f: {"attention_bias": bool(f.get("bias")), "mlp_bias": bool(f.get("bias"))},
    ),
    other_classes=("LlamaForCausalLM",),  # the newest transformers runs it as that
    tower=parts.decoder(parts.ATTN_NORM, parts.attention(), parts.MLP_NORM, parts.mlp()),
    defaults={
        "vocab_size": 128512,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 32,
    },
    biases={"q k v": "qkv_bias", "o gate up down": "bias"},
    hf=Spelling(engine="modeling_internlm3.py", rows=hf.DECODER),
    gguf=Spelling(
        name="llama",
        engine="src/models/llama.cpp",
        borrowed=True,
        rows=gguf.DECODER | gguf.INTERLEAVED_QK,
        biases="",
    ),
    mlx=Spelling(
        engine="models/internlm3.py",
        rows=hf.DECODER,
        assumes={
            **mlx.EVEN_HEADS,
            "bias": wrong_if(
                lambda facts: bool(facts.get("bias")) != bool(facts.get("qkv_bias")),
                "gives attention's output a bias by qkv_bias, and this model by bias",
            ),
        },
        rope_scalings=("linear", "dynamic"),
    ),
)

FAMILIES = [INTERNLM3]
