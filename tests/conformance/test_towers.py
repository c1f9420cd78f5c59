"""Every multimodal model: its towers in llama.cpp against transformers, and the way back."""

import copy

import numpy as np
import pytest

import refold
from refold.families import mentioning
from refold.families.common.towers import in_wrapper
from tests.conformance import checks, tiny
from tests.gguf import home_made
from tests.support import llama_cpp, models, mtmd
from tests.support.models import torch, transformers

WRAPPERS = {in_wrapper(tower).name: in_wrapper(tower) for tower in mentioning(listing="TOWERS")}


class Case:
    """`MULTIMODAL` gives a wrapper's text family, its settings, and how it embeds an image."""

    def __init__(self, name, root):
        self.text, settings, self.side, self.embed = tiny.listed("MULTIMODAL")[name]
        self.root, self.kind = root, getattr(transformers, WRAPPERS[name].architecture)
        text = tiny.config_of(self.text).to_dict()
        config = transformers.AutoConfig.for_model(
            name, text_config=text, **copy.deepcopy(settings)
        )
        self.folder, self.gguf = root / "hf", root / "model.gguf"
        tiny.randomized(self.kind(config)).save_pretrained(self.folder)
        home_made.save_bpe(self.folder)
        refold.convert(self.folder, self.gguf, verify=True)
        self.model = self.load(self.folder)

    def load(self, folder):
        model, info = self.kind.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not any(info.values()), info
        return model.eval()


@pytest.fixture(scope="module", params=WRAPPERS)
def case(request, tmp_path_factory):
    return Case(request.param, tmp_path_factory.mktemp(request.param))


def test_llama_cpp_computes_the_embeddings_and_logits_of_transformers(case):
    path = case.root / "f32.gguf"
    refold.convert(case.folder, path, dtype="f32")
    image = np.random.default_rng(0).integers(0, 256, (case.side, case.side, 3), np.uint8)
    actual = mtmd.embeddings(path, case.root / "mmproj-f32.gguf", image)
    with torch.no_grad():
        expected = case.embed(case.model, torch.tensor(image).permute(2, 0, 1) / 255)
    assert tiny.error(actual, expected) < checks.BOUND
    ids, logits = llama_cpp.logits(path, tiny.PROMPT)
    assert tiny.error(logits, models.logits(case.model, [ids])[0]) < checks.BOUND


def test_it_comes_back(case):
    refold.convert(case.gguf, case.root / "back")
    back = case.load(case.root / "back")
    original = {name: case.model.state_dict()[name] for name in back.state_dict()}
    torch.testing.assert_close(back.state_dict(), original, rtol=0, atol=1e-7)
    pixels = torch.rand(3, case.side, case.side)
    with torch.no_grad():
        torch.testing.assert_close(case.embed(back, pixels), case.embed(case.model, pixels))
    torch.testing.assert_close(models.logits(back), models.logits(case.model))
    assert refold.diff(case.folder, case.gguf).passed


def test_the_towers_can_be_named_or_left_out(case, tmp_path):
    (tmp_path / "alone.gguf").write_bytes(case.gguf.read_bytes())
    refold.convert(
        tmp_path / "alone.gguf", tmp_path / "whole", mmproj=case.root / "mmproj-model.gguf"
    )
    assert refold.diff(case.folder, tmp_path / "whole").passed
    report = refold.convert(case.folder, tmp_path / "text.gguf", text_only=True)
    assert [file["name"] for file in report.files] == ["text.gguf"]
    llama_cpp.assert_same_tensors(tmp_path / "text.gguf", case.gguf)
    refold.convert(case.gguf, tmp_path / "again.gguf")
    llama_cpp.assert_same_tensors(tmp_path / "mmproj-again.gguf", case.root / "mmproj-model.gguf")
