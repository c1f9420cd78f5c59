"""The manual's recipe for Ollama, on a server of the test's own that never pulls."""

import re

import pytest

import refold
from tests.support import models, oracles
from tests.support.ollama import serving

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def ollama(smollm, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("ollama")) as ollama:
        refold.convert(smollm, ollama.home / "model-Q8_0.gguf", quant="q8_0")
        yield ollama


def modelfiles():
    page = (oracles.ROOT / "docs/guides/publishing.md").read_text()
    return re.findall(r"```dockerfile\n(.*?)```", page, re.DOTALL)


def test_ollama_answers_and_stops(ollama):
    """With no word of where to stop, so that the GGUF's end token must do it."""
    ollama.create("plain", modelfiles()[1].partition("PARAMETER")[0])
    assert ollama.ask("show", model="plain")["details"]["quantization_level"] == "Q8_0"
    options = {
        "temperature": 0,
        "num_predict": 200,
        "repeat_penalty": 1,
        "num_thread": 1,
        "num_ctx": 256,
    }
    answer = ollama.ask("chat", model="plain", messages=QUESTION, options=options)
    assert "Paris" in answer["message"]["content"]
    assert answer["done_reason"] == "stop", answer


def test_the_manuals_template_gives_the_prompt_of_transformers(ollama, smollm):
    tokenizer = models.transformers.AutoTokenizer.from_pretrained(smollm)
    expected = tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    prompts = []
    for number, modelfile in enumerate(modelfiles()):
        ollama.create(f"m{number}", modelfile)
        options = {"num_thread": 1, "num_ctx": 256}
        request = {"messages": QUESTION, "options": options, "_debug_render_only": True}
        shown = ollama.ask("chat", model=f"m{number}", **request)
        prompts.append(shown["_debug_info"]["rendered_template"])
    without_system_message = expected[expected.index("<|im_start|>user") :]
    assert prompts == [without_system_message, expected]
