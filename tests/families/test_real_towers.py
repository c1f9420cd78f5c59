"""SmolVLM's released weights, in llama.cpp and back in transformers."""

import json
import os
import shutil

import pytest

import refold
from tests.families import wrapped
from tests.support import llama_cpp, models, oracles
from tests.support.models import torch, transformers

PREPROCESSOR = "preprocessor_config.json"
load_processor = transformers.AutoProcessor.from_pretrained  # before mlx-vlm replaces it
Image = oracles.module("PIL.Image")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The folder and its GGUF."""
    root, source = tmp_path_factory.mktemp("smolvlm"), "HuggingFaceTB/SmolVLM-256M-Instruct"
    folder = oracles.hub_model(source)
    refold.convert(folder, root / "model.gguf")
    yield folder, root / "model.gguf"
    for path in root.glob("*.gguf"):
        path.unlink()


def test_llama_mtmd_cli_names_the_colour_of_an_image(released, tmp_path):
    source, path = tmp_path / "hf", tmp_path / "model.gguf"
    shutil.copytree(released[0], source, copy_function=os.symlink)
    # The release cuts an image into up to 17 tiles, which take seconds each.
    settings = models.config_of(source, PREPROCESSOR) | {"size": {"longest_edge": 512}}
    (source / PREPROCESSOR).unlink()
    (source / PREPROCESSOR).write_text(json.dumps(settings))
    refold.convert(source, path)
    Image.new("RGB", (512, 64), (20, 40, 220)).save(tmp_path / "image.png")
    inputs = ["--mmproj", path.with_name("mmproj-model.gguf"), "--image", tmp_path / "image.png"]
    flags = ["-n", 8, "-t", 1, "-c", 1024, "--temp", 0, "--no-warmup", "-fit", "off"]
    prompt = "What colour is this image? Answer in one word."
    answer = llama_cpp.run("llama-mtmd-cli", "-m", path, *inputs, "-p", prompt, *flags).stdout
    assert "blue" in answer.lower()


def test_it_comes_back_to_a_folder_that_transformers_loads(released, tmp_path):
    folder, path = released
    refold.convert(path, tmp_path / "back")
    models.assert_same_bits(models.tensors(tmp_path / "back"), models.tensors(folder))
    image = Image.radial_gradient("L").convert("RGB")
    turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]

    def logits(source):
        processor = load_processor(source)
        text = processor.apply_chat_template(turn, add_generation_prompt=True)
        inputs = processor(text=text, images=[image], do_image_splitting=False, return_tensors="pt")
        with torch.no_grad():
            return wrapped.load(source)(**inputs).logits

    assert torch.equal(logits(tmp_path / "back"), logits(folder))
    (tmp_path / "back/model.safetensors").unlink()
