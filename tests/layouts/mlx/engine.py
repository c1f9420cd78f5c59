"""MLX and mlx-lm, which judge refold's `mlx` layout."""

import json

import ml_dtypes
import numpy as np

from tests.support import oracles

mx = oracles.module("mlx.core")
utils = oracles.module("mlx_lm.utils")
caches = oracles.module("mlx_lm.models.cache")
flattened = oracles.module("mlx.utils").tree_flatten
mx.disable_compile()  # on a CPU it would start a C++ compiler for each formula


def to_mlx(values):
    if values.dtype == ml_dtypes.bfloat16:
        return mx.array(values.view(np.uint16)).view(mx.bfloat16)
    return mx.array(values)


def raw(array):
    return np.array(mx.contiguous(array).reshape(-1).view(mx.uint8))


def tensors_in(folder):
    return {
        n: t for file in folder.glob("model*.safetensors") for n, t in mx.load(str(file)).items()
    }


def assert_same_tensors(ours, theirs):
    ours, theirs = tensors_in(ours), tensors_in(theirs)
    assert ours.keys() == theirs.keys(), sorted(ours.keys() ^ theirs.keys())[:6]
    for name, tensor in theirs.items():
        assert (ours[name].shape, ours[name].dtype) == (tensor.shape, tensor.dtype), name
        assert (raw(ours[name]) == raw(tensor)).all(), name


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def load(folder):
    """In float32. mlx-lm fails if it misses a tensor or leaves one unused."""
    model, _ = utils.load_model(folder)
    model.set_dtype(mx.float32)
    return model


def logits(model, ids):
    return np.array(
        model(mx.array([ids]), cache=caches.make_prompt_cache(model))[0].astype(mx.float32)
    )


def convert(source, target, bits=None, group_size=None, mode="affine", recipe=None):
    """The steps of `mlx_lm.convert`, without the tokenizer and the model card."""
    model, config = utils.load_model(source)
    if recipe:
        builder = oracles.module("mlx_lm.convert").mixed_quant_predicate_builder
        recipe = builder(recipe, model, group_size or 64)
    if bits or recipe or mode != "affine":
        model, config = utils.quantize_model(
            model, config, group_size, bits, mode=mode, quant_predicate=recipe
        )
    utils.save_model(target, model)
    utils.save_config(config, target / "config.json")
    return target
