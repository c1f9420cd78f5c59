"""A tiny GPT-OSS in the released MXFP4 form, made without refold."""

from tests.support import oracles
from tests.support.models import make_tiny, save, torch


def save_mxfp4(folder, **config):
    model = make_tiny("gpt_oss", **config)
    generator = torch.Generator().manual_seed(1)
    state = {}
    for name, tensor in model.state_dict().items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            state[name] = tensor
            continue
        experts, inputs, outputs = tensor.shape
        shape, random = (experts, outputs, inputs // 32), {"generator": generator}
        state[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **random).to(torch.uint8)
        state[f"{name}_scales"] = torch.randint(119, 124, shape, **random).to(torch.uint8)
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    settings = model.config.to_diff_dict() | {
        "architectures": ["GptOssForCausalLM"],
        "dtype": "bfloat16",
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": kept},
    }
    return save(folder, state, settings)


def decoded(state):
    """The fused BF16 form, by transformers' decoder."""
    decode = oracles.module("transformers.integrations.mxfp4").convert_moe_packed_tensors
    result = {name: t for name, t in state.items() if not name.endswith(("_blocks", "_scales"))}
    for name, blocks in state.items():
        if name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            result[stem] = decode(blocks, state[f"{stem}_scales"])
    return result
