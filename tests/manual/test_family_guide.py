"""The guide's example is a family that llama.cpp and transformers agree on."""

from refold.families import olmo2
from tests.families import checks, tiny
from tests.manual.test_examples import BLOCK
from tests.support import oracles


def test_the_example_converts_a_model(tmp_path, monkeypatch):
    text = (oracles.ROOT / "docs/contributing/adding-a-family.md").read_text("utf-8")
    [source] = [block for language, block in BLOCK.findall(text) if language == "python"]
    exec(source, names := {})
    monkeypatch.setattr(olmo2, "FAMILIES", names["FAMILIES"])
    folder = tiny.save("olmo2", tmp_path / "hf")
    assert checks.llama_cpp_error("olmo2", folder, tmp_path / "model.gguf") < checks.BOUND
