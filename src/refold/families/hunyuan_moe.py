"""Hunyuan with experts, and a shared one of their size. Its config counts them for each layer."""

from refold.families.hunyuan_dense import ATTENTION, stretch_rope_base
from refold.spellings import Config, Family, Spelling, Unsupported, computed, gguf, hf, parts


def _derive_facts(facts: Config) -> Config:
    """Take a list of equal counts as one count. Any other list is refused as no number."""
    counts = {key: facts[key] or 1 for key in ("num_local_experts", "num_experts_per_tok")}
    same = {key: n[0] for key, n in counts.items() if isinstance(n, list) and len(set(n)) == 1}
    return (
        counts
        | same
        | stretch_rope_base(facts)
        | {"moe_intermediate_size": facts["intermediate_size"]}
    )


HUNYUAN_MOE = Family(
    name="hunyuan_v1_moe",
    architecture="HunYuanMoEV1ForCausalLM",
    releases=("Hunyuan-A13B",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        ATTENTION,
        parts.MLP_NORM,
        parts.experts(norm_topk_prob=True),
        parts.shared_expert("intermediate_size"),
    ),
    defaults={
        "vocab_size": 290943,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "head_dim": None,
        "num_local_experts": None,
        "num_experts_per_tok": None,
    },
    biases={"q k v o": "attention_bias"},
    renamed={"num_experts": "num_local_experts", "moe_topk": "num_experts_per_tok"},
    derive=_derive_facts,
    other_names=("hunyuan",),  # as in the vendor's own repository
    foreign=("use_cla", "use_mla"),
    hf=Spelling(
        engine="models/hunyuan_v1_moe",
        rows=hf.DECODER
        | {
            "model.layers.{layer}.self_attn.query_layernorm": "q_norm",
            "model.layers.{layer}.self_attn.key_layernorm": "k_norm",
            "model.layers.{layer}.mlp.gate.wg": "router",
            "model.layers.{layer}.mlp.shared_mlp.gate_proj": "shared_gate",
            "model.layers.{layer}.mlp.shared_mlp.up_proj": "shared_up",
            "model.layers.{layer}.mlp.shared_mlp.down_proj": "shared_down",
        },
        forms=hf.EXPERT_FORMS,
    ),
    gguf=Spelling(
        name="hunyuan-moe",
        engine="src/models/hunyuan-moe.cpp",
        rows=gguf.DECODER | gguf.EXPERTS,
        keys={
            **gguf.EXPERT_SIZES,
            "expert_feed_forward_length": computed(lambda f: f["intermediate_size"]),
            "expert_shared_feed_forward_length": computed(lambda f: f["intermediate_size"]),
            "expert_shared_count": computed(1),
        },
    ),
    mlx=Unsupported("mlx-lm does not normalise the weights of the chosen experts"),
)

FAMILIES = [HUNYUAN_MOE]
