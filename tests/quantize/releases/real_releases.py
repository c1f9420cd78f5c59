"""The tensors of real releases, worked out from their configs without refold's tables."""

import math
import shutil

from tests.support import sparse


def mlp(prefix, hidden, inner):
    return {
        f"{prefix}.gate_proj": (inner, hidden),
        f"{prefix}.up_proj": (inner, hidden),
        f"{prefix}.down_proj": (hidden, inner),
    }


def experts(config, count):
    sizes = config["hidden_size"], config["moe_intermediate_size"]
    return {k: v for i in range(count) for k, v in mlp(f"mlp.experts.{i}", *sizes).items()}


def attention(config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    size = config.get("head_dim", hidden // heads)
    shared = (config["num_key_value_heads"] * size, hidden)
    shapes = {"q": (heads * size, hidden), "k": shared, "v": shared, "o": (hidden, heads * size)}
    return {f"self_attn.{name}_proj": shape for name, shape in shapes.items()}


def llama_layer(config, number):
    """The projections, and the tensors that stay as they are."""
    return attention(config) | mlp("mlp", config["hidden_size"], config["intermediate_size"]), {}


def qwen3_moe_layer(config, number):
    plain = {f"self_attn.{name}_norm.weight": (config["head_dim"],) for name in "qk"}
    plain["mlp.gate.weight"] = (config["num_experts"], config["hidden_size"])
    return attention(config) | experts(config, config["num_experts"]), plain


def deepseek_layer(config, number):
    hidden, heads, count = (
        config[k] for k in ("hidden_size", "num_attention_heads", "n_routed_experts")
    )
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    nope, rope, value = (config[f"{key}_head_dim"] for key in ("qk_nope", "qk_rope", "v"))
    projections = {
        "self_attn.q_a_proj": (q_rank, hidden),
        "self_attn.q_b_proj": (heads * (nope + rope), q_rank),
        "self_attn.kv_a_proj_with_mqa": (kv_rank + rope, hidden),
        "self_attn.kv_b_proj": (heads * (nope + value), kv_rank),
        "self_attn.o_proj": (hidden, heads * value),
    }
    plain = {
        "self_attn.q_a_layernorm.weight": (q_rank,),
        "self_attn.kv_a_layernorm.weight": (kv_rank,),
    }
    if number < config["first_k_dense_replace"]:
        return projections | mlp("mlp", hidden, config["intermediate_size"]), plain
    projections |= experts(config, count)
    projections |= mlp("mlp.shared_experts", hidden, config["moe_intermediate_size"])
    plain |= {"mlp.gate.weight": (count, hidden), "mlp.gate.e_score_correction_bias": (count,)}
    if number == config["num_hidden_layers"]:  # the MTP layer
        plain |= {f"{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head.norm")}
        table = (config["vocab_size"], hidden)
        plain |= {"embed_tokens.weight": table, "shared_head.head.weight": table}
        plain["eh_proj.weight"] = (hidden, 2 * hidden)
    return projections, plain


def fp8(outputs, inputs):
    grid = (math.ceil(outputs / 128), math.ceil(inputs / 128))
    return {"weight": ("F8_E4M3", (outputs, inputs)), "weight_scale_inv": ("F32", grid)}


def gptq(outputs, inputs, bits=3, group=-1):
    groups = inputs // group if group > 0 else 1
    return {
        "qweight": ("I32", (inputs // 32 * bits, outputs)),
        "qzeros": ("I32", (groups, outputs // 32 * bits)),
        "scales": ("F16", (groups, outputs)),
        "g_idx": ("I32", (inputs,)),
    }


def int8(outputs, inputs):
    return {
        "weight": ("I8", (outputs, inputs)),
        "SCB": ("F32", (outputs,)),
        "weight_format": ("U8", ()),
    }


def inventory(config, layer, scheme):
    """What is stored and what it decodes to, each as name: (type, shape)."""
    hidden, own = (
        config["hidden_size"],
        {"float16": "F16", "bfloat16": "BF16"}[config["torch_dtype"]],
    )
    table = (config["vocab_size"], hidden)
    plain = {
        "model.embed_tokens.weight": table,
        "lm_head.weight": table,
        "model.norm.weight": (hidden,),
    }
    stored, decoded = {}, {}
    for number in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
        prefix, (projections, rest) = f"model.layers.{number}", layer(config, number)
        rest |= {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
        plain |= {f"{prefix}.{name}": shape for name, shape in rest.items()}
        for name, shape in projections.items():
            decoded[f"{prefix}.{name}.weight"] = ("BF16", shape)
            stored |= {f"{prefix}.{name}.{leaf}": part for leaf, part in scheme(*shape).items()}
    for name, shape in plain.items():
        wide = name.endswith("correction_bias")
        stored[name], decoded[name] = (("F32" if wide else kind, shape) for kind in (own, "BF16"))
    return stored, decoded


def write(folder, source, tensors):
    places = {name: f"part-{i // 600}.safetensors" for i, name in enumerate(tensors)}
    sparse.write_sparse_shards(folder, tensors, places)
    for config in source.glob("*config.json"):
        shutil.copy(config, folder)
    return folder


# With each model's published count of parameters, in billions.
RELEASES = {
    "llama-3.1-8b-bnb-int8": (llama_layer, int8, 8.0),
    "llama-2-70b-gptq": (llama_layer, gptq, 69.0),
    "qwen3-30b-a3b-fp8": (qwen3_moe_layer, fp8, 30.5),
    "deepseek-v3-fp8": (deepseek_layer, fp8, 684.5),
}
