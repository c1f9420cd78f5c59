"""Released weights of two dense families, in llama.cpp and back in transformers."""

import pytest

import refold
from tests.families import checks, tiny
from tests.support import llama_cpp, models, oracles
from tests.support.models import torch, transformers

# llama-results sizes its output without padding, and aborts on some numbers of tokens.
PROMPT = "In 1969, two men walked on the Moon.\nIt's  said that café owners didn't watch it live."


@pytest.fixture(scope="module", params=["openai-community/gpt2", "EleutherAI/pythia-70m"])
def released(request, tmp_path_factory):
    """The folder, its GGUF in F32, the prompt's ids, and transformers' logits."""
    folder, path = oracles.hub_model(request.param), tmp_path_factory.mktemp("real") / "f32.gguf"
    refold.convert(folder, path, dtype="f32", verify=True)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(PROMPT).input_ids
    yield folder, path, ids, models.logits(folder, [ids])[0]
    path.unlink()


def test_llama_cpp_computes_the_logits_of_transformers(released):
    _, path, ids, expected = released
    tokens, actual = llama_cpp.logits(path, PROMPT)
    assert tokens == ids
    # These models add a large number to all the logits of a position, which would hide an error.
    actual, expected = (x - x.mean(-1, keepdim=True) for x in (torch.as_tensor(actual), expected))
    assert tiny.error(actual, expected) < checks.BOUND


def test_it_comes_back_to_a_folder_that_transformers_loads(released, tmp_path):
    _, path, ids, expected = released
    refold.convert(path, tmp_path / "back")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "back")(PROMPT).input_ids == ids
    assert torch.equal(models.logits(tmp_path / "back", [ids])[0], expected)
    (tmp_path / "back/model.safetensors").unlink()


def test_a_copy_keeps_the_released_names_and_masks(released):
    folder = released[0]
    with oracles.module("safetensors").safe_open(folder / "model.safetensors", "pt") as file:
        assert sorted(refold.open(folder, to="hf")) == sorted(file.keys())
