"""Phi 1 to 2: a parallel block with biases and partial rotary."""

from refold.spellings import Family, Spelling, gguf, hf, join, mlc, mlx, parts, without

_HF_ROWS = hf.DECODER | {
    "model.layers.{layer}.self_attn.dense": "o",
    "model.layers.{layer}.self_attn.q_layernorm": "q_norm",
    "model.layers.{layer}.self_attn.k_layernorm": "k_norm",
    "model.layers.{layer}.mlp.fc1": "up",
    "model.layers.{layer}.mlp.fc2": "down",
    "model.final_layernorm": "final_norm",
}

PHI = Family(
    name="phi",
    architecture="PhiForCausalLM",
    releases=("Phi-1.5", "Phi-2"),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(qk_norm="shared"),
        parts.mlp(gated=False),
        parts.PARALLEL,
        norms=parts.LAYER_NORMS,
    ),
    defaults={
        "vocab_size": 51200,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "hidden_act": "gelu_new",
        "max_position_embeddings": 2048,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "layer_norm_eps": 1e-05,
        "partial_rotary_factor": 0.5,
    },
    biases={"attn_norm q k v q_norm k_norm o up down final_norm head": True},
    optional={"q_norm k_norm": "qk_layernorm"},
    hf=Spelling(
        engine="models/phi",
        rows=_HF_ROWS,
        older=({"model.layers.{layer}.self_attn.query_key_value": join("q k v", per="group")},),
    ),
    gguf=Spelling(
        name="phi2",
        engine="src/models/phi2.cpp",
        rows=without(gguf.DECODER, "k_norm q_norm"),
        older=(gguf.FUSED_QKV,),
        keys={"tokenizer.ggml.pre": gguf.pre_tokenizer("phi-2")},
        assumes=gguf.EVEN_HEADS,
        head="stored",
    ),
    mlx=Spelling(
        engine="models/phi.py",
        rows=_HF_ROWS,
        assumes={**mlx.EVEN_HEADS, "qk_layernorm": False},
        head="stored",
    ),
    mlc=Spelling(
        name="phi",
        engine="model/phi/phi_model.py",
        rows={
            "model.layers.{layer}.self_attn.q_layernorm": "q_norm",
            "model.layers.{layer}.self_attn.k_layernorm": "k_norm",
            "transformer.embd": "embed",
            "transformer.h.{layer}.ln": "attn_norm",
            "transformer.h.{layer}.mixer.Wqkv": join("q k v"),
            "transformer.h.{layer}.mixer.out_proj": "o",
            "transformer.h.{layer}.mlp.fc1": "up",
            "transformer.h.{layer}.mlp.fc2": "down",
            "lm_head.ln": "final_norm",
            "lm_head.linear": "head",
        },
        keys={
            **mlc.fields("num_key_value_heads layer_norm_eps partial_rotary_factor"),
            **mlc.BASE,
        },
        head="stored",
    ),
    dialects=("phi-msft", "mixformer"),
)

FAMILIES = [PHI]
