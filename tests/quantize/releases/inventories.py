"""The stored tensors of any real config, by transformers on the meta device and the real index."""

import json
import re
from functools import partial

from tests.quantize.releases import real_releases
from tests.support import oracles
from tests.support.models import torch, transformers

_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_SCHEMES = {"fp8": real_releases.fp8, "bitsandbytes": real_releases.int8}
_PROJECTION = re.compile(r"(proj|c_attn|proj_with_mqa|\.w[123k]|\.wkv|\.w[qo]_[ab])$")


def saved_shapes(config, model_type=None, architecture=None):
    """Return name: shape for all that `save_pretrained` would write."""
    settings = {k: v for k, v in config.items() if k not in ("model_type", "quantization_config")}
    loaded = transformers.AutoConfig.for_model(model_type or config["model_type"], **settings)
    with torch.device("meta"):
        model = getattr(transformers, architecture or config["architectures"][0])(loaded)
    state = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
    saved = oracles.module("transformers.core_model_loading").revert_weight_conversion(model, state)
    return {name: tuple(tensor.shape) for name, tensor in saved.items()}


def indexed_names(folder):
    found = [folder / name for name in _INDEXES if (folder / name).exists()]
    return json.loads(found[0].read_text())["weight_map"].keys() if found else None


def quantized(shapes, config):
    """Return name: (type, shape), with the language model's projections in the config's scheme."""
    settings = config.get("quantization_config") or {}
    scheme, stored = _SCHEMES.get(settings.get("quant_method")), {}
    if settings.get("quant_method") == "gptq":
        scheme = partial(real_releases.gptq, bits=settings["bits"], group=settings["group_size"])
    for name, shape in shapes.items():
        module = name.removesuffix(".weight")
        linear = len(shape) == 2 and _PROJECTION.search(module) and "weights_proj" not in name
        if scheme and linear and module not in settings.get("ignored_layers", ()):
            stored |= {f"{module}.{leaf}": part for leaf, part in scheme(*shape).items()}
        elif settings.get("quant_method") == "mxfp4" and len(shape) == 3:
            groups = (shape[0], shape[2], shape[1] // 32)
            stored |= {f"{name}_blocks": ("U8", (*groups, 16)), f"{name}_scales": ("U8", groups)}
        else:
            stored[name] = ("I64" if name.endswith("tid2eid") else "BF16", shape)
    return stored


def as_indexed(shapes, names):
    """Add the buffers, biases, tied head and lost wrapper's prefix that the index has."""
    if "model.embed_tokens.weight" in shapes.keys() - names:
        inside = re.compile(r"^model\.")
        shapes = {inside.sub("model.language_model.", name): s for name, s in shapes.items()}
    shapes = shapes | {name: (1,) for name in names if name.endswith("inv_freq")}
    for name in names - shapes.keys():  # AutoGPTQ gives every projection a bias
        if name.endswith(".bias") and (weight := name.replace(".bias", ".weight")) in shapes:
            shapes[name] = shapes[weight][:1]
    if "lm_head.weight" in names and "lm_head.weight" not in shapes:
        [embedding] = [shape for name, shape in shapes.items() if "embed" in name]
        return shapes | {"lm_head.weight": embedding}
    return shapes
