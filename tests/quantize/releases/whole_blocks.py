"""A family's tiny model in sizes that every quantized type takes, and how transformers loads it."""

import refold
from tests.families import tiny
from tests.support import models
from tests.vllm_judge import families

_STATES = {"mamba_d_state": 64, "ssm_state_size": 128}
_RANKS = ("q_lora_rank", "o_lora_rank")


def save_in_whole_blocks(name, folder):
    """With sizes that 128 divides, as a release has, and the config's keys as refold makes them."""
    stated = vars(tiny.config_of(name))
    sizes = {
        key: -(-size // 128) * 128
        for key, size in stated.items()
        if ("intermediate" in key or key in _RANKS) and type(size) is int
    }
    sizes |= {key: size for key, size in _STATES.items() if key in stated}
    if name not in tiny.FAMILIES:
        sizes["num_key_value_heads"] = 8
    elif stated.get("num_key_value_heads") == 2:
        sizes |= {"head_dim": 64} if stated.get("head_dim") == 48 else {"num_key_value_heads": 4}
    sizes |= {
        "gemma4_text": {"hidden_size_per_layer_input": 32, "num_global_key_value_heads": 4},
        "gpt_bigcode": {"num_attention_heads": 2},
        "qwen3_vl_moe_text": {"moe_intermediate_size": 384},  # no release has square experts
        "mamba2": {"state_size": 64},
        "mimo_v2_flash": {"v_head_dim": 64},
    }.get(name, {})
    families.save(name, folder / "saved", **sizes)
    if name in families.NOT_RUN:
        return folder / "saved"
    refold.convert(folder / "saved", folder / "model.gguf")
    refold.convert(folder / "model.gguf", folder / "hf")
    return folder / "hf"


def loading_report(folder):
    """The tensors that transformers missed or left unused."""
    kind = getattr(models.transformers, models.config_of(folder)["architectures"][0])
    return kind.from_pretrained(folder, output_loading_info=True)[1]
