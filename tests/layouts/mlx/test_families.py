"""Each family in mlx-lm against transformers, and against mlx-lm's own conversion."""

import json
import re

import pytest

import refold
from refold.catalog import all_families
from refold.model.rows import as_row
from refold.spellings.mlx import mlx_table
from tests.families import only_wrapped, tiny, wrapped
from tests.layouts.mlx import engine, families
from tests.support import cli, models
from tests.support.models import torch

IDS = list(range(3, 300, 23))
ONLY_WRAPPED = tiny.LOADABLE.keys() - tiny.FAMILIES.keys()


def as_released(name, original, ours, folder):
    """transformers' tensors with refold's config, since mlx-lm cannot read most of version 5's."""
    if name in families.NOT_AS_SAVED:
        return ours
    if name in families.RELEASED_FUSED:
        model, original = tiny.load(name, original), original.with_name("fused")
        model.to(torch.bfloat16).save_pretrained(original, save_original_format=False)
    if name in families.RELEASED_SPLIT:
        refold.convert(original, original := original.with_name("split"), experts="split")
    rename = families.RELEASED_NAMES.get(name, str)
    folder.mkdir()
    tensors = {rename(name): tensor for name, tensor in engine.tensors_in(original).items()}
    engine.mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    (folder / "config.json").write_text(json.dumps(engine.config_in(ours)))
    return folder


@pytest.mark.parametrize("name", [name for name in families.JUDGED if name in tiny.FAMILIES])
def test_a_family_both_ways(name, tmp_path):
    original = tiny.save(name, tmp_path / "hf", **families.CONFIGS.get(name, {}))
    expected = models.logits(tiny.load(name, original), [IDS])[0]
    report = refold.convert(original, tmp_path / "f32", to="mlx", dtype="f32")
    assert (report.mended, [text for text in report.warnings if "mlx-lm" in text]) == ([], [])
    actual = engine.logits(engine.load(tmp_path / "f32"), IDS)
    assert tiny.error(actual, expected) < (1e-3 if name in families.OTHER_GELU else 1e-4)

    refold.convert(original, tmp_path / "q4", to="mlx", quant="q4", set={"group_size": 32})
    refold.convert(original, tmp_path / "bf16", to="mlx")
    source = as_released(name, original, tmp_path / "bf16", tmp_path / "released")
    engine.assert_same_tensors(
        tmp_path / "q4", engine.convert(source, tmp_path / "their-q4", 4, 32)
    )
    engine.utils.load_model(tmp_path / "q4", lazy=True)

    theirs = engine.convert(source, tmp_path / "theirs")
    assert cli.run("inspect", theirs, "--json").json["layout"] == "mlx"
    refold.convert(theirs, tmp_path / "back")
    back = models.logits(tiny.load(name, tmp_path / "back"), [IDS])[0]
    if any(
        as_row(row).values for row in mlx_table(tiny.FAMILIES[name]).values()
    ):  # 1 + w has lost bits in BF16
        assert tiny.error(engine.logits(engine.load(theirs), IDS), back) < 1e-4
        assert refold.diff(original, theirs).passed
    else:
        torch.testing.assert_close(back, expected)


def without_towers(original, folder):
    """With the config as released, which for Step 3.5 is that of the language model."""
    config = models.config_of(original)
    config = config["text_config"] if config["model_type"] == "step3p7" else config
    config.pop("vision_config", None)
    tensors = {n: t for n, t in models.tensors(original).items() if not re.search("vision|vit", n)}
    return models.save(folder, tensors, config)


@pytest.mark.parametrize("name", [name for name in families.JUDGED if name in ONLY_WRAPPED])
def test_a_family_that_transformers_has_only_beside_a_tower(name, tmp_path):
    original = only_wrapped.NEWER[name](tmp_path / "hf")
    expected = models.logits(wrapped.load(original), [IDS])[0]
    refold.convert(original, tmp_path / "f32", to="mlx", dtype="f32", text_only=True, verify=True)
    assert tiny.error(engine.logits(engine.load(tmp_path / "f32"), IDS), expected) < 1e-4

    options = {"to": "mlx", "text_only": True}
    refold.convert(original, tmp_path / "q4", quant="q4", set={"group_size": 32}, **options)
    source = without_towers(original, tmp_path / "released")
    engine.assert_same_tensors(
        tmp_path / "q4", engine.convert(source, tmp_path / "their-q4", 4, 32)
    )

    theirs = engine.convert(source, tmp_path / "theirs")
    with pytest.raises(refold.RefoldError, match="towers"):
        refold.convert(theirs, tmp_path / "back")
    refold.convert(theirs, tmp_path / "back", base=original)
    back = models.logits(wrapped.load(tmp_path / "back"), [IDS])[0]
    assert tiny.error(engine.logits(engine.load(theirs), IDS), back) < 1e-4


def test_step_3_5_scales_the_positions_of_its_full_layers_only(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 4.0, "original_max_position_embeddings": 16}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    original = only_wrapped.save_step3(tmp_path / "hf", rope_scaling=scaling)
    expected = models.logits(wrapped.load(original), [IDS])[0]
    refold.convert(original, tmp_path / "f32", to="mlx", dtype="f32", text_only=True, verify=True)
    assert tiny.error(engine.logits(engine.load(tmp_path / "f32"), IDS), expected) < 1e-4
    assert engine.config_in(tmp_path / "f32")["rope_scaling"]["factor"] == 4


def test_gemma_4_runs_with_the_keys_and_values_that_its_releases_never_use(tmp_path):
    original = tiny.save("gemma4_text", tmp_path / "hf")
    expected = models.logits(tiny.load("gemma4_text", original), [IDS])[0]
    tensors = models.tensors(original)
    owned = [name for name in tensors if re.search(r"layers\.0\.self_attn\.[kv]_", name)]
    unused = {name.replace("layers.0", "layers.2"): tensors[name] + 1 for name in owned}
    assert unused and not unused.keys() & tensors.keys()
    released = models.save(tmp_path / "released", tensors | unused, models.config_of(original))
    refold.convert(released, tmp_path / "f32", to="mlx", dtype="f32", verify=True)
    assert tiny.error(engine.logits(engine.load(tmp_path / "f32"), IDS), expected) < 1e-4


def test_every_family_is_judged_or_has_a_reason():
    assert sorted([*families.JUDGED, *families.UNJUDGED]) == sorted(all_families())


@pytest.mark.parametrize("long", [1.0, 3.0])
def test_phimoe_keeps_the_long_rope_of_its_release(long, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 300.0, "original_max_position_embeddings": 96}
    rope |= {"short_factor": [1 + n / 9 for n in range(16)], "short_mscale": 1.24}
    rope |= {"long_factor": [long * n for n in rope["short_factor"]], "long_mscale": 1.24 * long}
    changes = families.CONFIGS["phimoe"] | {"rope_parameters": rope}
    original = tiny.save("phimoe", tmp_path / "hf", **changes)
    report = refold.convert(original, tmp_path / "f32", to="mlx", dtype="f32", verify=True)
    assert report.mended == ["rope_scaling"] * (long > 1)
    expected = models.logits(tiny.load("phimoe", original), [IDS])[0]
    assert tiny.error(engine.logits(engine.load(tmp_path / "f32"), IDS), expected) < 1e-4
