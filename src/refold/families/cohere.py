"""Command-R: one LayerNorm for attention and MLP together, and interleaved rotary pairs."""

from refold.families.llama import LLAMA
from refold.mapping.table import interleaved, rows_of, without
from refold.model.family import Family

COHERE = Family(
    name="cohere",
    architecture="CohereForCausalLM",
    block="cohere",
    names={
        **without(LLAMA.names, "mlp_norm"),
        "model.layers.{layer}.self_attn.q_proj": interleaved("q"),
        "model.layers.{layer}.self_attn.k_proj": interleaved("k"),
        "model.layers.{layer}.self_attn.q_norm": rows_of(interleaved("q_norm"), "freq half"),
        "model.layers.{layer}.self_attn.k_norm": rows_of(interleaved("k_norm"), "freq half"),
    },
    axes={"q_norm": "group head half freq", "k_norm": "group half freq"},
    optional={"q_norm k_norm": "use_qk_norm"},
    defaults={
        "vocab_size": 256000,
        "hidden_size": 8192,
        "intermediate_size": 22528,
        "num_hidden_layers": 40,
        "num_attention_heads": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 8192,
        "layer_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": None,
        "logit_scale": 0.0625,
        "tie_word_embeddings": True,
    },
    biases={"q k v o": "attention_bias"},
    maths=("logit_scale",),
)

FAMILIES = [COHERE]
