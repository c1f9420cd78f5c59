"""Gemma 3n's vision tower, against timm. transformers' wrapper of that needs torchvision."""

import json
import sys
from unittest import mock

import numpy as np
import pytest

import refold
from refold.families.gemma3n_vision import TOWER
from refold.model.mapping.slots import slots
from refold.model.model import Model
from tests.families import checks, tiny
from tests.support import llama_cpp, models, mtmd, oracles
from tests.support.models import torch, transformers

TIMM = oracles.ROOT / ".oracles" / "timm"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not TIMM.exists(), reason="needs setup-all")]
SIDE, NARROW = 512, {"channel_multiplier": 0.125}
AUDIO = {"model.audio_tower.conformer.0.norm.weight": torch.ones(8, dtype=torch.bfloat16)}


def mobilenet(**arguments):
    """timm imports torchvision for what this does not use."""
    parts = ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets")
    parts += (".models", ".models.feature_extraction")
    if "timm" not in sys.modules:
        sys.modules.update({f"torchvision{part}": mock.MagicMock() for part in parts})
        with mock.patch.object(sys, "path", [str(TIMM), *sys.path]):
            oracles.module("timm")
        for part in parts:
            del sys.modules[f"torchvision{part}"]
    return sys.modules["timm"].create_model("mobilenetv5_300m_enc", **arguments)


def save(folder, tower):
    """Return the embedder, after saving a whole model in the form of the release."""
    text = tiny.save("gemma3n_text", folder, hidden_size=2048)
    config = models.config_of(text)
    eyes = transformers.Gemma3nVisionConfig(vocab_size=12, vocab_offset=588)
    embedder = transformers.models.gemma3n.modeling_gemma3n.Gemma3nMultimodalEmbedder(
        eyes, transformers.AutoConfig.from_pretrained(text)
    )
    state = {
        n.replace("model.", "model.language_model."): t for n, t in models.tensors(text).items()
    }
    for prefix, module in (
        ("vision_tower.timm_model", tower),
        ("embed_vision", tiny.randomized(embedder)),
    ):
        state |= {f"model.{prefix}.{name}": t for name, t in module.state_dict().items()}
    vision = {"model_type": "gemma3n_vision", "architecture": "mobilenetv5_300m_enc"}
    vision |= {"model_args": NARROW, "hidden_size": 2048, "vocab_size": 12, "rms_norm_eps": 1e-6}
    audio = transformers.Gemma3nAudioConfig().to_dict()
    outer = {"architectures": ["Gemma3nForConditionalGeneration"], "model_type": "gemma3n"}
    outer |= {"text_config": config, "vision_config": vision, "audio_config": audio}
    models.save(folder, {name: t.clone() for name, t in (state | AUDIO).items()}, outer)
    processor = {"size": {"height": SIDE, "width": SIDE}, "do_normalize": False}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return embedder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, tower = tmp_path_factory.mktemp("gemma3n") / "hf", mobilenet(**NARROW)
    for name, tensor in tower.state_dict().items():  # timm begins with blocks that add nothing
        if name.endswith("gamma"):
            tensor.fill_(0.3)
    return folder, tiny.randomized(tower), save(folder, tower)


def test_llama_cpp_computes_the_embeddings_of_timm(saved, tmp_path):
    folder, tower, embedder = saved
    with pytest.raises(refold.RefoldError, match="audio_config"):
        refold.convert(folder, tmp_path / "f32.gguf")
    refold.convert(folder, tmp_path / "f32.gguf", dtype="f32", accept=["audio_config"])
    image = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
    with torch.no_grad():
        states = tower.float()(torch.from_numpy(image / 255).float().permute(2, 0, 1)[None])
        expected = embedder.float()(inputs_embeds=states[0].flatten(1).T * 2048**0.5)
    actual = mtmd.embeddings(tmp_path / "f32.gguf", tmp_path / "mmproj-f32.gguf", image)
    assert tiny.error(actual, expected) < checks.BOUND


def test_it_comes_back_from_its_own_file_and_from_the_converters(saved, tmp_path):
    folder, ours = saved[0], tmp_path / "model.gguf"
    refold.convert(folder, ours, accept=["audio_config"], verify=True)
    with pytest.raises(refold.RefoldError, match="--base"):
        refold.convert(ours, tmp_path / "back")
    theirs = llama_cpp.convert(
        folder, tmp_path / "theirs.gguf", "bf16", "--mmproj", raw_config=True
    )
    for name, options in (("back", {}), ("theirs", {"mmproj": theirs})):
        refold.convert(ours, tmp_path / name, base=folder, **options)
        back, expected = models.tensors(tmp_path / name), models.tensors(folder)
        torch.testing.assert_close(back, expected, rtol=0, atol=1e-7, check_dtype=False)


def test_the_release_has_the_shapes_of_timms():
    with torch.device("meta"):
        state = mobilenet().state_dict()
    tower = Model(TOWER, {"text_hidden_size": 2048})
    found = slots(TOWER.spelling("hf").rows, tower.possible_keys(), tower.geometry, tower.layers)
    ours = {s.name.partition("timm_model.")[2]: s.shape for s in found if "timm" in s.name}
    assert ours == {name: tuple(tensor.shape) for name, tensor in state.items()}
