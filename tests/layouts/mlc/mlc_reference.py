"""MLC's quantization as plain NumPy formulas, and its parameters made from transformers' names."""

import ml_dtypes
import numpy as np

from tests.support import dialects
from tests.support.models import tensors, torch

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}


def _terms(scheme):
    bits = int(scheme[1])
    return bits, 32 // bits, 2 ** (bits - 1) - 1, TYPES[scheme[2:].partition("_")[0]]


def quantize(weight, scheme):
    """Words and scales, as [outputs, inputs]."""
    bits, per_word, zero, dtype = _terms(scheme)
    rows, cols = weight.shape
    groups = np.pad(weight.astype(dtype), ((0, 0), (0, -cols % (4 * per_word))))
    groups = groups.reshape(rows, -1, 4 * per_word)
    scales = np.abs(groups).max(-1) / dtype(zero)
    working = np.float32 if "bf16" in scheme else dtype
    with np.errstate(all="ignore"):
        steps = groups.astype(working) / scales[..., None].astype(working) + working(zero)
    codes = np.clip(np.rint(np.nan_to_num(steps)), 0, 2 * zero).astype(np.uint32).reshape(rows, -1)
    codes[:, cols:] = 0
    shifts = np.arange(per_word, dtype=np.uint32) * bits
    return (codes.reshape(rows, -1, per_word) << shifts).sum(-1, dtype=np.uint32), scales


def dequantize(words, scales, cols, scheme):
    bits, per_word, zero, dtype = _terms(scheme)
    codes = (words[..., None] >> np.arange(per_word) * bits & 2**bits - 1).reshape(len(words), -1)
    return ((codes - zero).astype(dtype) * scales.repeat(4 * per_word, 1))[:, :cols]


_LAYERS = {"model.layers": "transformer.h", "model.embed_tokens": "transformer.embd"}
_PHI = {
    "lm_head": "lm_head.linear",
    "model.final_layernorm": "lm_head.ln",
    "input_layernorm": "ln",
    "self_attn.dense": "mixer.out_proj",
    **_LAYERS,
}
_NAMES = {  # for each type, its fused attention matrix and its renames
    "qwen2": ("self_attn.c_attn", {}),
    "qwen3": ("self_attn.c_attn", {}),
    "internlm": ("self_attn.wqkv_pack", {}),
    "baichuan": ("self_attn.W_pack", {}),
    "internlm2": (
        "attention.wqkv",
        {
            "mlp.gate_up": "feed_forward.gate_up",
            **dialects.META_NAMES,
            "model.embed_tokens": "model.tok_embeddings",
        },
    ),
    "phi": ("mixer.Wqkv", _PHI),
    "phi-msft": ("mixer.Wqkv", _PHI),
    "phi3": (
        None,
        {
            "input_layernorm": "ln",
            "self_attn.o_proj": "mixer.out_proj",
            "self_attn": "mixer",
            "model.norm": "transformer.norm",
            **_LAYERS,
        },
    ),
}


def parameters(source, model_type, scheme):
    """What MLC stores for a transformers folder."""
    attention, renames = _NAMES.get(model_type, ("self_attn.qkv_proj", {}))
    state = {name: t.float() for name, t in tensors(source).items()}
    state = dialects.fused(state, attention)
    for gate in [name for name in state if "gate_proj" in name]:
        halves = [state.pop(gate), state.pop(gate.replace("gate", "up"))]
        state[gate.replace("gate", "gate_up")] = torch.cat(halves)
    stored = {}
    for name, tensor in dialects.renamed(state, renames).items():
        values = tensor.numpy() + ("gemma" in model_type and "norm" in name)
        embedding = "emb" in name
        spared = scheme.endswith("_2") and (embedding or "lm_head" in name)
        if scheme.startswith("q0") or values.ndim == 1 or spared:
            stored[name] = values.astype(TYPES[scheme[2:].partition("_")[0]])
            continue
        for suffix, part in zip(("q_weight", "q_scale"), quantize(values, scheme), strict=True):
            turned = scheme.endswith("_0") and not embedding
            stored[name.removesuffix("weight") + suffix] = part.T.copy() if turned else part
    return stored


def assert_same_arrays(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape), name
        assert actual[name].tobytes() == array.tobytes(), name
