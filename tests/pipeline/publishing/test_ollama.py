"""The manual's recipe for Ollama, on a server of the test's own that never pulls."""

import json
import os
import re
import socket
import subprocess
import time
import urllib.request

import pytest

import refold
from tests.support import models, oracles

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Ollama:
    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.program, self.home = oracles.file(oracles.OLLAMA), home
        self.env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": self.address}
        self.env |= {"OLLAMA_NO_CLOUD": "1"}

    def ask(self, route, **request):
        data = json.dumps(request | {"stream": False}).encode() if request else None
        with _DIRECT.open(f"http://{self.address}/api/{route}", data, timeout=600) as response:
            return json.load(response)

    def wait(self, server):
        while server.poll() is None:
            try:
                return self.ask("version")
            except OSError:
                time.sleep(0.1)
        return pytest.fail("Ollama did not start")

    def create(self, name, modelfile):
        (self.home / "Modelfile").write_text(modelfile)
        command = [self.program, "create", name]
        subprocess.run(command, cwd=self.home, env=self.env, check=True, capture_output=True)


@pytest.fixture(scope="module")
def ollama(smollm, tmp_path_factory):
    ollama = Ollama(tmp_path_factory.mktemp("ollama"))
    refold.convert(smollm, ollama.home / "model-Q8_0.gguf", quant="q8_0")
    command = [ollama.program, "serve"]
    with subprocess.Popen(command, env=ollama.env, stderr=subprocess.DEVNULL) as server:
        try:
            ollama.wait(server)
            yield ollama
        finally:
            server.terminate()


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
