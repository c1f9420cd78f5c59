"""EXAONE 3: a Llama under the names of GPT-2."""

from refold.spellings import Family, OwnCode, Rows, Spelling, gguf, mlx, parts

_ROWS = Rows(
    {
        "transformer.wte": "embed",
        "transformer.h.{layer}.ln_1": "attn_norm",
        "transformer.h.{layer}.attn.attention.q_proj": "q",
        "transformer.h.{layer}.attn.attention.k_proj": "k",
        "transformer.h.{layer}.attn.attention.v_proj": "v",
        "transformer.h.{layer}.attn.attention.out_proj": "o",
        "transformer.h.{layer}.ln_2": "mlp_norm",
        "transformer.h.{layer}.mlp.c_fc_0": "gate",
        "transformer.h.{layer}.mlp.c_fc_1": "up",
        "transformer.h.{layer}.mlp.c_proj": "down",
        "transformer.ln_f": "final_norm",
        "lm_head": "head",
    }
)

EXAONE = Family(
    name="exaone",
    architecture="ExaoneForCausalLM",
    releases=("EXAONE 3.0", "EXAONE 3.5", "EXAONE Deep"),
    own_code=OwnCode(kin="llama"),
    other_classes=("LlamaForCausalLM",),  # the newest transformers runs it as that
    tower=parts.decoder(parts.ATTN_NORM, parts.attention(), parts.MLP_NORM, parts.mlp()),
    defaults={
        "vocab_size": 102400,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
    },
    renamed={
        "num_layers": "num_hidden_layers",
        "layer_norm_epsilon": "rms_norm_eps",
        "activation_function": "hidden_act",
    },
    hf=Spelling(engine="modeling_exaone.py", rows=_ROWS),
    gguf=Spelling(engine="src/models/exaone.cpp", rows=gguf.DECODER, rope_scalings=("llama3",)),
    mlx=Spelling(
        engine="models/exaone.py",
        rows=_ROWS,
        assumes=mlx.EVEN_HEADS,
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [EXAONE]
