"""Tiny checkpoints whose bytes depend on no library's random numbers, and need no torch."""

import hashlib
import json
import math
import struct
from functools import partial

import ml_dtypes  # noqa: F401 (it teaches NumPy the name "bfloat16")
import numpy as np

from tests.release.outlines import OUTLINES, shapes_of
from tests.support.arrays import save_file

SIZES = {
    "hidden_size": 192,
    "intermediate_size": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 264,
    "max_position_embeddings": 512,
    "bos_token_id": 261,
    "eos_token_id": 262,
    "torch_dtype": "bfloat16",
}
_OWN_HEAD = {"head_dim": 16}
_EXPERTS = {"num_local_experts": 12, "num_experts_per_tok": 3, "intermediate_size": 64}
_GEMMA2 = {**_OWN_HEAD, "sliding_window": 128, "query_pre_attn_scalar": 16}
# model_type: (the stem of its class in transformers, its own config)
FAMILIES = {
    "llama": ("Llama", {}),
    "mistral": ("Mistral", {**_OWN_HEAD, "sliding_window": 128}),
    "gemma": ("Gemma", _OWN_HEAD),
    "gemma2": ("Gemma2", _GEMMA2),
    "gemma3_text": ("Gemma3", {**_GEMMA2, "sliding_window_pattern": 2}),
    "cohere": ("Cohere", {}),
    "phi": ("Phi", {"num_key_value_heads": 6}),
    "phi3": ("Phi3", {}),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", _OWN_HEAD),
    "mixtral": ("Mixtral", _EXPERTS),
    "qwen3_moe": ("Qwen3Moe", {**_EXPERTS, "moe_intermediate_size": 32, "norm_topk_prob": True}),
    "gpt_oss": ("GptOss", {**_OWN_HEAD, **_EXPERTS, "max_position_embeddings": 131072}),
    "in_house": ("InHouse", {}),
}
_TIED = ("gemma", "gemma2", "gemma3_text", "cohere")


def noise(seed, shape, dtype=np.uint8):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(size), dtype).reshape(shape)


def values(name, shape, dtype="bfloat16"):
    """Values within 1/8 of zero, or of one for a norm, that are commoner in the middle."""
    spread = noise(name, (2, *shape), np.int16).sum(0, np.float32) / 2**19
    return (spread + ("norm" in name and name.endswith("weight"))).astype(dtype)


def _attention(family, config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head = config.get("head_dim", hidden // heads)
    q, kv = heads * head, config["num_key_value_heads"] * head
    inputs = {"q_proj": q, "k_proj": kv, "v_proj": kv}
    inputs = {"qkv_proj": q + 2 * kv} if family == "phi3" else inputs
    matrices = {name: (rows, hidden) for name, rows in inputs.items()}
    matrices["dense" if family == "phi" else "o_proj"] = (hidden, q)
    shapes = {f"{name}.weight": shape for name, shape in matrices.items()}
    if family in ("phi", "gpt_oss") or config.get("attention_bias"):
        shapes |= {f"{name}.bias": shape[:1] for name, shape in matrices.items()}
    if family == "qwen2":
        shapes |= {f"{name}.bias": (rows,) for name, rows in inputs.items()}
    if family in ("qwen3", "qwen3_moe", "gemma3_text"):
        shapes |= {"q_norm.weight": (head,), "k_norm.weight": (head,)}
    if family == "gpt_oss":
        shapes["sinks"] = (heads,)
    return {f"self_attn.{name}": shape for name, shape in shapes.items()}


def _feed_forward(family, config):
    hidden, count = config["hidden_size"], config.get("num_local_experts")
    ff = config.get("moe_intermediate_size", config["intermediate_size"])

    def gated(prefix, names=("gate_proj", "up_proj", "down_proj")):
        shapes = ((ff, hidden), (ff, hidden), (hidden, ff))
        return {f"{prefix}.{name}.weight": shape for name, shape in zip(names, shapes, strict=True)}

    def experts(prefix, *names):
        shapes = {f"{prefix}.gate.weight": (count, hidden)}
        for number in range(count):
            shapes |= gated(f"{prefix}.experts.{number}", *names)
        return shapes

    match family:
        case "mixtral":
            return experts("block_sparse_moe", ("w1", "w3", "w2"))
        case "qwen3_moe":
            return experts("mlp")
        case "gpt_oss":
            return {
                "mlp.router.weight": (count, hidden),
                "mlp.router.bias": (count,),
                "mlp.experts.gate_up_proj": (count, hidden, 2 * ff),
                "mlp.experts.gate_up_proj_bias": (count, 2 * ff),
                "mlp.experts.down_proj": (count, ff, hidden),
                "mlp.experts.down_proj_bias": (count, hidden),
            }
        case "phi":
            weights = {"mlp.fc1.weight": (ff, hidden), "mlp.fc2.weight": (hidden, ff)}
            return weights | {"mlp.fc1.bias": (ff,), "mlp.fc2.bias": (hidden,)}
        case "phi3":
            return {
                "mlp.gate_up_proj.weight": (2 * ff, hidden),
                "mlp.down_proj.weight": (hidden, ff),
            }
    return gated("mlp")


def _layer_norms(family):
    others = {
        "phi": ["input_layernorm.bias"],
        "cohere": [],
    }.get(family, ["post_attention_layernorm.weight"])
    if family in ("gemma2", "gemma3_text"):
        others += ["pre_feedforward_layernorm.weight", "post_feedforward_layernorm.weight"]
    return ["input_layernorm.weight", *others]


def describe(family, **changes):
    """The config of a tiny model, and the shape of each of its tensors by name."""
    stem, own = FAMILIES[family]
    config = {"architectures": [f"{stem}ForCausalLM"], "model_type": family} | SIZES | own | changes
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    layer = _attention(family, config) | _feed_forward(family, config)
    layer |= dict.fromkeys(_layer_norms(family), (hidden,))
    shapes = {"model.embed_tokens.weight": (vocabulary, hidden)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    if family == "phi":
        shapes |= {f"model.final_layernorm.{part}": (hidden,) for part in ("weight", "bias")}
        shapes["lm_head.bias"] = (vocabulary,)
    else:
        shapes["model.norm.weight"] = (hidden,)
    if not config.get("tie_word_embeddings", family in _TIED):
        shapes["lm_head.weight"] = (vocabulary, hidden)
    return config, shapes


def _save(folder, tensors, documents, name="model.safetensors"):
    folder.mkdir(parents=True)
    save_file(tensors, folder / name, {"format": "pt"})
    for file, document in documents.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps(document, indent=2))


def _tokenizer_files(last_token="<|turn|>"):
    """A byte-level BPE of 264 tokens, with a step that only `refold.tokenizer` keeps in a GGUF."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    merges = ["t h", "th e", "i n", "a n", "an d"]
    tokens = [*map(chr, printable + list(range(256, 324))), *(m.replace(" ", "") for m in merges)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = ("<|begin|>", "<|end|>", last_token)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": number, "content": text, "special": True, **flags}
                for number, text in enumerate(added, len(tokens))
            ],
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": byte_level | {"use_regex": True},
            "post_processor": None,
            "decoder": byte_level,
            "model": {
                "type": "BPE",
                "vocab": {token: number for number, token in enumerate(tokens)},
                "merges": merges,
            },
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": added[0],
            "eos_token": added[1],
            "chat_template": "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}",
        },
        "generation_config.json": {"eos_token_id": 262, "temperature": 0.5},
    }


def model(folder, family, tokenizer=False, **changes):
    config, shapes = describe(family, **changes)
    tensors = {name: values(name, shape, config["torch_dtype"]) for name, shape in shapes.items()}
    _save(folder, tensors, {"config.json": config} | (_tokenizer_files() if tokenizer else {}))


def outlined(folder, name):
    """A model that transformers outlined. A_log is zero, as exp rounds by the processor."""
    tensors = {
        key: values(key, shape or (1,)).reshape(shape) for key, shape in shapes_of(name).items()
    }
    tensors |= {key: np.zeros_like(each) for key, each in tensors.items() if key.endswith("A_log")}
    tokenizer = _tokenizer_files("[IMG_BREAK]") if name == "mistral3" else {}  # its mmproj needs it
    _save(folder, tensors, OUTLINES[name]["documents"] | tokenizer)


def qwen3_with_head(folder, kind, **changes):
    """An embedder for sentence-transformers if `kind` is "Model", else a scorer of one label."""
    config, shapes = describe("qwen3", **changes)
    config["architectures"], width = [f"Qwen3{kind}"], config["hidden_size"]
    del shapes["lm_head.weight"]
    documents = {"config.json": config} | _tokenizer_files()
    if kind == "Model":
        shapes = {name.removeprefix("model."): shape for name, shape in shapes.items()}
        paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        documents["modules.json"] = [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{each}"}
            for n, (each, path) in enumerate(paths.items())
        ]
        pooling = {"word_embedding_dimension": width, "pooling_mode_lasttoken": True}
        documents["1_Pooling/config.json"] = pooling
        documents["config_sentence_transformers.json"] = {"prompts": {"query": "Find: "}}
    else:
        shapes["score.weight"] = (1, width)
        config |= {"id2label": {"0": "good"}, "label2id": {"good": 0}}
    _save(folder, {name: values(name, shape) for name, shape in shapes.items()}, documents)


def imatrix(path, layers, hidden, ff, heads=None):
    """An importance matrix for a Llama, in llama-imatrix's .dat form."""
    widths = dict.fromkeys(("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"), hidden)
    widths |= {"attn_output": heads or hidden, "ffn_down": ff}
    data = struct.pack("<i", layers * len(widths))
    for layer in range(layers):
        for module, width in widths.items():
            name = f"blk.{layer}.{module}.weight"
            data += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, width)
            data += (noise(name, (width,)) / np.float32(64) + np.float32(0.25)).tobytes()
    path.write_bytes(data + struct.pack("<ii10s", 4, 10, b"sample.txt"))


def with_card(folder):
    model(folder, "llama", tokenizer=True)
    front = "license: mit\nlanguage: [en]\ntags: [chat]\nbase_model: acme/base\n"
    (folder / "README.md").write_text(f"---\n{front}---\n# A tiny model\n")


def adapter(folder, family, targets, seed="", **changes):
    """A LoRA of rank 4. Its factors have so few bits that B A is exact in any order of summing."""
    tensors = {}
    for name, shape in describe(family)[1].items():
        module = name.removesuffix(".weight")
        if module.rpartition(".")[2] in targets:
            for factor, size in (("A", (4, shape[1])), ("B", (shape[0], 4))):
                key = f"base_model.model.{module}.lora_{factor}.weight"
                tensors[key] = noise(seed + key, size, np.int8).astype(np.float32) / 2**10
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8}
    config |= {"base_model_name_or_path": "acme/base", "target_modules": list(targets)} | changes
    _save(folder, tensors, {"adapter_config.json": config}, "adapter_model.safetensors")


def _gptq(name, outputs, inputs):
    return {
        "qweight": noise(name, (inputs // 8, outputs), np.int32),
        "qzeros": np.full((inputs // 32, outputs // 8), 0x77777777, np.int32),
        "scales": abs(values(name, (inputs // 32, outputs), np.float16)) / 8,
        "g_idx": np.arange(inputs, dtype=np.int32) // 32,
    }


def _awq(name, outputs, inputs):
    return {
        "qweight": noise(name, (inputs, outputs // 8), np.int32),
        "qzeros": noise(f"{name} zeros", (inputs // 32, outputs // 8), np.int32),
        "scales": abs(values(name, (inputs // 32, outputs), np.float16)) / 8,
    }


def _bitsandbytes(name, outputs, inputs):
    return {
        "weight": noise(name, (outputs, inputs), np.int8),
        "SCB": abs(values(name, (outputs,), np.float32)),
    }


def _compressed(name, outputs, inputs):
    return {
        "weight_packed": noise(name, (outputs, inputs // 8), np.int32),
        "weight_scale": abs(values(name, (outputs, inputs // 32), np.float16)) / 8,
        "weight_shape": np.array([outputs, inputs]),
    }


_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
# quant_method: (the stored parts of a projection, the scheme's settings)
RELEASES = {
    "gptq": (_gptq, {"bits": 4, "group_size": 32, "sym": True}),
    "awq": (_awq, {"bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}),
    "bitsandbytes": (_bitsandbytes, {"load_in_8bit": True}),
    "compressed-tensors": (
        _compressed,
        {
            "format": "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
            "ignore": ["lm_head"],
        },
    ),
}


def release(folder, method):
    """A Llama whose projections are quantized."""
    parts, settings = RELEASES[method]
    config, shapes = describe("llama", torch_dtype="float16")
    tensors = {}
    for name, shape in shapes.items():
        if "_proj" in name:
            tensors |= {name.replace("weight", k): v for k, v in parts(name, *shape).items()}
        else:
            tensors[name] = values(name, shape, np.float16)
    config["quantization_config"] = {"quant_method": method, **settings}
    _save(folder, tensors, {"config.json": config})


def smoothquant(folder):
    config, shapes = describe("llama", torch_dtype="float16")
    hidden, ff = config["hidden_size"], config["intermediate_size"]
    matrices = {"attention.query_key_value": (hidden, 320), "attention.dense": (hidden, hidden)}
    matrices |= {"mlp.fc": (hidden, ff), "mlp.gate": (hidden, ff), "mlp.proj": (ff, hidden)}
    tensors = {
        name.replace("post_attention", "post"): values(name, shape, np.float16)
        for name, shape in shapes.items()
        if "_proj" not in name
    }
    for layer in range(config["num_hidden_layers"]):
        for module, (inputs, outputs) in matrices.items():
            name = f"model.layers.{layer}.{module}"
            scales = abs(values(name, (outputs,), np.float32)) / 64
            tensors[f"{name}.weight.int8.col"] = noise(name, (inputs, outputs), np.int8)
            tensors[f"{name}.scale_w_quant_orig.col"] = scales
            if module in ("attention.dense", "mlp.proj"):
                tensors[f"{name}.smoother"] = values(name, (inputs,), np.float32) + 1
    _save(folder, tensors, {})
    lines = (f"{key} = {value}\n" for key, value in config.items())
    (folder / "smoothquant.ini").write_text("[llama]\n" + "".join(lines))


def baichuan_13b(folder):
    """Its 40 layers are what shows that it has ALiBi."""
    sizes = {"num_hidden_layers": 40, "hidden_size": 48, "intermediate_size": 64}
    config, shapes = describe("phi3", num_key_value_heads=6, **sizes)
    tensors = {}
    for name, shape in shapes.items():
        if "gate_up" in name:
            halves = (name.replace("gate_up", half) for half in ("gate", "up"))
            tensors |= {half: values(half, (shape[0] // 2, shape[1])) for half in halves}
        else:
            tensors[name.replace("qkv_proj", "W_pack")] = values(name, shape)
    config |= {"model_type": "baichuan", "architectures": ["BaichuanForCausalLM"]}
    _save(folder, tensors, {"config.json": config})


_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_PROJECTIONS = (*_ATTENTION, "gate_proj", "up_proj", "down_proj")
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_BLOCKS_OF_256 = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8}
_llama = partial(model, family="llama")

# name: the function that writes that input at a path
INPUTS = {
    **{family: partial(model, family=family) for family in FAMILIES},
    **{method: partial(release, method=method) for method in RELEASES},
    **{name: partial(outlined, name=name) for name in OUTLINES},
    "embedder": partial(qwen3_with_head, kind="Model"),
    "scorer": partial(qwen3_with_head, kind="ForSequenceClassification"),
    "carded": with_card,
    "thin": partial(_llama, num_hidden_layers=1, **_BLOCKS_OF_256),
    "thin.dat": partial(imatrix, layers=1, hidden=256, ff=512),
    "smoothquant": smoothquant,
    "chat": partial(_llama, tokenizer=True, tie_word_embeddings=True),
    "ungrouped": partial(_llama, num_key_value_heads=6),
    "biased": partial(_llama, num_key_value_heads=6, attention_bias=True),
    "alibi": baichuan_13b,
    "llama3": partial(
        _llama, rope_scaling=_LLAMA_3_ROPE, rope_theta=5e5, max_position_embeddings=131072
    ),
    "float32": partial(_llama, torch_dtype="float32"),
    "wide": partial(_llama, num_hidden_layers=3, **_BLOCKS_OF_256),
    "wide_moe": partial(
        model, family="qwen3_moe", num_hidden_layers=1, moe_intermediate_size=256, **_BLOCKS_OF_256
    ),
    "lora": partial(adapter, family="llama", targets=_PROJECTIONS),
    "lora_qv": partial(adapter, family="llama", targets=("q_proj", "v_proj"), seed="qv"),
    "rslora": partial(adapter, family="llama", targets=_ATTENTION, use_rslora=True),
    "lora_phi3": partial(adapter, family="phi3", targets=("qkv_proj", "gate_up_proj")),
    "lora_moe": partial(adapter, family="qwen3_moe", targets=_PROJECTIONS),
}
