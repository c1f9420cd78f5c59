"""torchtitan's names in its release 0.4, and those that 0.3 and 0.2 have in their place."""

from refold.model.rows import interleaved, join, shared, stack

DECODER = shared(
    {
        "tok_embeddings": "embed",
        "layers.{layer}.attention_norm": "attn_norm",
        "layers.{layer}.attention.q_norm": "q_norm",
        "layers.{layer}.attention.k_norm": "k_norm",
        "layers.{layer}.attention.wo": "o",
        "layers.{layer}.ffn_norm": "mlp_norm",
        "layers.{layer}.feed_forward.w2": "down",
        "norm": "final_norm",
        "layers.{layer}.attention.qkv_linear.wqkv": join("q k v", per="group"),
        "layers.{layer}.feed_forward.w13": join("gate up"),
        "lm_head": "head",
    }
)
INTERLEAVED_QKV = shared(
    {"layers.{layer}.attention.qkv_linear.wqkv": interleaved(join("q k v", per="group"))}
)
EXPERTS = shared(
    {
        "layers.{layer}.feed_forward.router.gate": "router",
        "layers.{layer}.feed_forward.routed_experts.w13": stack(join("expert_gate expert_up")),
        "layers.{layer}.feed_forward.routed_experts.w2": stack("expert_down"),
    }
)
OLDER_ATTENTION = (
    shared(
        {
            "layers.{layer}.attention.qkv_linear.wq": "q",
            "layers.{layer}.attention.qkv_linear.wk": "k",
            "layers.{layer}.attention.qkv_linear.wv": "v",
        }
    ),
    shared(
        {
            "layers.{layer}.attention.wq": "q",
            "layers.{layer}.attention.wk": "k",
            "layers.{layer}.attention.wv": "v",
        }
    ),
)
OLDER_INTERLEAVED_ATTENTION = tuple(
    shared({name: row if row == "v" else interleaved(row) for name, row in table.items()})
    for table in OLDER_ATTENTION
)
OLDER_OTHERS = (
    shared(
        {
            "layers.{layer}.feed_forward.w1": "gate",
            "layers.{layer}.feed_forward.w3": "up",
            "layers.{layer}.moe.router.gate": "router",
            "layers.{layer}.moe.routed_experts.inner_experts.w1_EFD{|}": stack("expert_gate"),
            "layers.{layer}.moe.routed_experts.inner_experts.w3_EFD{|}": stack("expert_up"),
            "layers.{layer}.moe.routed_experts.inner_experts.w2_EDF{|}": stack("expert_down"),
        }
    ),
    shared(
        {
            "layers.{layer}.feed_forward.w1": "gate",
            "layers.{layer}.feed_forward.w3": "up",
            "layers.{layer}.moe.router.gate": "router",
            "layers.{layer}.moe.experts.w1{|}": stack("expert_gate"),
            "layers.{layer}.moe.experts.w3{|}": stack("expert_up"),
            "layers.{layer}.moe.experts.w2{|}": stack("expert_down"),
        }
    ),
    shared({"output": "head"}),
)
