"""mlx-vlm, which judges the multimodal models of refold's `mlx` layout."""

import contextlib
import io
import sys
from unittest import mock

import numpy as np

from tests.layouts.mlx import engine
from tests.layouts.mlx.engine import mx
from tests.support import oracles

sys.path.append(str(oracles.file(oracles.ROOT / ".oracles" / "mlx-vlm")))
package = oracles.module("mlx_vlm")
utils = oracles.module("mlx_vlm.utils")
_converter = sys.modules["mlx_vlm.convert"]


def logits(folder, ids, inputs):
    """In float32. mlx-vlm fails if it misses a tensor or leaves one unused."""
    model = utils.load_model(folder)
    model.set_dtype(mx.float32)
    arrays = {name: mx.array(np.asarray(value)) for name, value in inputs.items()}
    ids, pixels = mx.array([ids]), arrays.pop("pixel_values", None)
    # These are the steps of its generation.
    embedded = model.get_input_embeddings(ids, pixels, mask=None, **arrays).to_dict()
    more = arrays | {name: value for name, value in embedded.items() if value is not None}
    cache = oracles.module("mlx_vlm.models.cache").make_prompt_cache(model.language_model)
    return np.array(model.language_model(ids, cache=cache, **more).logits[0].astype(mx.float32))


def convert(source, target, **options):
    """`mlx_vlm.convert`, without the processor, which a tiny model lacks, and without a card."""
    with (
        mock.patch.object(utils, "load_processor", lambda *_, **__: None),
        mock.patch.object(_converter, "create_model_card"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        _converter.convert(str(source), str(target), **options)
    return target


def with_config(original, ours, folder, change):
    """transformers' tensors with refold's config, since mlx-vlm cannot read version 5's."""
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), change(engine.tensors_in(original)))
    (folder / "config.json").write_bytes((ours / "config.json").read_bytes())
    return folder
