"""Checkpoints with known mistakes, made with NumPy alone."""

import json

import ml_dtypes
import numpy as np

from tests.support import arrays

BF16 = np.dtype(ml_dtypes.bfloat16)

# Rows of 256 values fit every ggml block. Q and O are square.
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_MODULES = {
    **{role: f"self_attn.{role}_proj" for role in "qkvo"},
    **{role: f"mlp.{role}_proj" for role in ("gate", "up", "down")},
    "norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
}


def name(layer, role, part="weight"):
    return f"model.layers.{layer}.{_MODULES[role]}.{part}"


def random_llama(dtype=BF16, seed=0, size=0.02, tails=None, **changes):
    """(tensors, config). `tails` is the degrees of freedom of a heavy-tailed distribution."""
    config, random = LLAMA | changes, np.random.default_rng(seed)
    hidden, inner, heads = (
        config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    kv = hidden // heads * config["num_key_value_heads"]
    layer = {"q": (hidden, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, hidden)}
    layer |= {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    layer |= {"norm": (hidden,), "mlp_norm": (hidden,)}
    shapes = {EMBED: (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes[HEAD] = shapes[EMBED]
    for number in range(config["num_hidden_layers"]):
        shapes |= {name(number, role): shape for role, shape in layer.items()}
        if config.get("attention_bias"):
            shapes |= {name(number, role, "bias"): layer[role][:1] for role in "qkvo"}
    tensors = {}
    for key, shape in shapes.items():
        values = random.standard_t(tails, shape) if tails else random.normal(size=shape)
        tensors[key] = (1 + 0.1 * values if "norm" in key else size * values).astype(dtype)
    return tensors, config


def save(folder, tensors, config=None, file="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    arrays.save_file(tensors, folder / file)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def load(folder):
    config = json.loads((folder / "config.json").read_text())
    return arrays.load_file(folder / "model.safetensors"), config


def interleaved(weight, heads):
    """What converters do to Q and K on the way from transformers to Meta's order."""
    return weight.reshape(heads, 2, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


def halved(weight, heads):
    return weight.reshape(heads, -1, 2, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


def missplit(parts, steps):
    """Fused in `steps` groups, and then cut as if the parts were stacked."""
    groups = [part.reshape(steps, -1, *part.shape[1:]) for part in parts]
    fused = np.concatenate(groups, axis=1).reshape(-1, *parts[0].shape[1:])
    return np.split(fused, np.cumsum([len(part) for part in parts])[:-1])


def with_every_fault(good, config):
    """(tensors, {name: (kind, words of the detail)}), with one mistake in each of many layers."""
    tensors, expected = dict(good), {}
    heads, groups = config["num_attention_heads"], config["num_key_value_heads"]

    def plant(layer, roles, change, kind, words=""):
        names = [name(layer, role) for role in roles.split()]
        results = change(*(good[key].astype(np.float32) for key in names))
        for key, values in zip(names, results if len(names) > 1 else [results], strict=True):
            tensors[key], expected[key] = values.astype(good[key].dtype), (kind, words)

    def setting(place, value):
        def change(weight):
            weight[place] = value(weight)
            return weight

        return change

    plant(0, "o", lambda w: w.T, "transposed")
    plant(1, "q", lambda w: interleaved(w, heads), "rotary-order", "once more")
    plant(2, "k", lambda w: halved(w, groups), "rotary-order", "once less")
    plant(3, "k", lambda w: halved(interleaved(w, 2 * groups), groups), "rotary-order", "heads of")
    plant(4, "q k v", lambda *w: missplit(w, groups), "row-order", f"{groups} groups")
    plant(5, "gate up", lambda *w: missplit(w, len(w[0])), "row-order", "interleaved")
    plant(6, "gate up", lambda *w: missplit(w, 4), "row-order", "4 ranks")
    plant(7, "gate up", lambda gate, up: (up, gate), "swapped", "layers.7.mlp")
    plant(8, "down", lambda w: good[name(9, "down")], "swapped", name(9, "down"))
    plant(9, "down", lambda w: good[name(8, "down")], "swapped", name(8, "down"))
    plant(10, "norm", lambda w: w + 1, "offset", "+ 1")
    plant(11, "down", lambda w: w * 0.5, "scaled", "* 0.")
    plant(12, "up", setting((5, 7), lambda w: np.nan), "non-finite", "1 NaN")
    plant(13, "down", lambda w: w.T, "transposed", "stores it as")
    plant(14, "down", lambda w: w.T.reshape(w.shape), "transposed", "reshaped")
    plant(15, "v", lambda w: w[:-8], "shape")
    plant(16, "down", setting(77, lambda w: 0), "values", "row 77")
    plant(17, "down", setting((9, 100), lambda w: 4 * np.abs(w[9]).max()), "values", "column 100")
    plant(18, "down", setting((3, slice(256, 512)), lambda w: 0), "values", "row 3")
    plant(19, "down", setting([4, 200], lambda w: w[[200, 4]]), "row-order")
    plant(20, "down", lambda w: np.roll(w, w.shape[1] // 2, axis=1), "row-order", "columns")
    plant(21, "gate", np.zeros_like, "values", "all zero")
    plant(22, "norm mlp_norm", lambda first, second: (second, first), "swapped", "layers.22")
    plant(23, "down", lambda w: w + 0.3 * w.std(), "offset")
    plant(24, "down", lambda w: w * 1.1, "scaled", "* 1.")
    plant(25, "down", lambda w: np.random.default_rng(1).normal(0, w.std(), w.shape), "values")
    plant(26, "k v", lambda k, v: (v, k), "swapped", "layers.26.self_attn")
    plant(27, "q", lambda w: w / 24, "scaled", "* 0.04")
    plant(28, "down", setting(slice(128, 256), lambda w: w[:128]), "values", "repeat")
    return tensors, expected


def kinds(report):
    return {mismatch["name"]: mismatch["kind"] for mismatch in report.mismatches}
