"""Real MLX configs and indexes, over sparse files whose shapes come from mlx-lm's own classes."""

import json
import math

import pytest

import refold
from tests.layouts.mlx import engine
from tests.support import cli, models, oracles, sparse

nn = oracles.module("mlx.nn")


def language_model(config, names):
    """Return name: (type, shape). MLX is lazy, so this allocates no weights."""
    model_class, arguments = engine.utils._get_classes(config)
    model, settings = model_class(arguments.from_dict(config)), config["quantization"]
    model.set_dtype(engine.mx.bfloat16)
    nn.quantize(
        model,
        settings["group_size"],
        settings["bits"],
        class_predicate=lambda path, _: settings.get(path, f"{path}.scales" in names),
    )
    return {
        name: ("U32" if tensor.dtype == engine.mx.uint32 else "BF16", tuple(tensor.shape))
        for name, tensor in engine.flattened(model.parameters())
    }


@pytest.mark.parametrize("name", ["mistral-small-4-mlx", "qwen3.8-27b-mlx"])
def test_every_tensor_is_accounted_for(name, real, tmp_path):
    config = models.config_of(real / name)
    index = models.config_of(real / name, "model.safetensors.index.json")
    places, stored = index["weight_map"], language_model(config, index["weight_map"])
    towers = {each: ("BF16", (8,)) for each in places if each.startswith("vision_tower.")}
    assert sorted(places.keys() ^ (stored | towers).keys()) == []
    folder = sparse.write_sparse_shards(tmp_path / "in", stored | towers, places)
    (folder / "config.json").write_text(json.dumps(config))

    found = cli.run("inspect", folder, "--json").json
    weights = found["parameters"] - 8 * len(towers)
    assert found["layout"] == "mlx"
    if not towers:
        assert weights == pytest.approx(index["metadata"]["total_parameters"], rel=1e-6)
    for out in ("hf", "out.gguf"):
        report = refold.convert(folder, tmp_path / out, dry_run=True, text_only=True)
        assert sum(math.prod(row["shape"]) for row in report.tensors) == weights
