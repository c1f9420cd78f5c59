"""Random weights at real shapes, written without refold and kept between runs."""

import json
import math
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks.measure import WORK, remove

LLAMA_1B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_TYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "U8": np.uint8,
    "I32": np.int32,
}
_POOL = 2**22 + 1  # values repeat with this period, which divides no row


def cached(name, build):
    """The input `name`, made by `build(path)` unless an earlier run made it."""
    path, partial = WORK / name, WORK / f"partial-{name}"
    if not path.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        remove(partial)
        build(partial)
        partial.rename(path)
    return path


def write_random(folder, tensors, config=None):
    """`tensors` maps a name to (type, shape), or to (type, shape, low, high) for integers."""
    folder.mkdir(parents=True, exist_ok=True)
    header, end = {}, 0
    for name, (dtype, shape, *_) in tensors.items():
        offsets = [end, end := end + math.prod(shape) * np.dtype(_TYPES[dtype]).itemsize]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    random, pools = np.random.default_rng(0), {}
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for dtype, shape, *bounds in tensors.values():
            key = (dtype, *bounds)
            if key not in pools:
                values = (
                    random.integers(*bounds, _POOL) if bounds else random.normal(0, 0.02, _POOL)
                )
                pools[key] = values.astype(_TYPES[dtype])
            pool, count = np.roll(pools[key], random.integers(_POOL)), math.prod(shape)
            for start in range(0, count, _POOL):
                file.write(pool[: count - start].view(np.uint8))
    if config:
        (folder / "config.json").write_text(json.dumps(config, indent=2))


def llama_shapes(config=LLAMA_1B):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{i}.{name}.weight": shape for name, shape in layer.items()}
    return shapes | {"model.norm.weight": (hidden,)}


def llama_1b():
    """Llama 3.2 1B's layers with SmolLM2's tokenizer: 1.07B parameters, 2.1 GB."""

    def build(folder):
        from huggingface_hub import snapshot_download

        write_random(folder, {name: ("BF16", s) for name, s in llama_shapes().items()}, LLAMA_1B)
        files = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
        source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
        for name in files:
            shutil.copyfile(Path(source) / name, folder / name)

    return cached("llama-1b", build)
