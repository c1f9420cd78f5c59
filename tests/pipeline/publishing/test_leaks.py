"""Outputs are made to be published, so they hold no path, password or live markup."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import refold
from refold.model.cards import markdown
from refold.model.cards.card import Card, card_file
from refold.storage.public_names import model_name
from tests.layouts.gguf import home_made
from tests.support import adapters, llama_cpp, models, oracles, web
from tests.support.files import contents

SECRETS = (b"home-of-ada", b"the-password", b"the-token")


@pytest.fixture(scope="module")
def home(tiny, tmp_path_factory):
    """A model and its adapter, with their paths wherever transformers 4 and PEFT write them."""
    home = tmp_path_factory.mktemp("home-of-ada")
    base = shutil.copytree(tiny("llama", hidden_size=192, intermediate_size=256), home / "base")
    config = models.config_of(base) | {"_name_or_path": str(home / "start")}
    (base / "config.json").write_text(json.dumps(config))
    (base / "README.md").write_text("---\nlicense: mit\n---\n")
    adapters.train(base, home / "tuned")
    data = [str(home / "data.jsonl"), "https://ada:the-password@example.org/d?key=the-token"]
    card = f"---\nbase_model: {base}\ndatasets: {json.dumps(data)}\n---\n"
    (home / "tuned" / "README.md").write_text(card)
    return home


def assert_clean(output, but=()):
    found = contents(output)
    for name, data in found.items() if isinstance(found, dict) else [(output.name, found)]:
        assert name in but or not any(secret in data for secret in SECRETS), name


@pytest.mark.parametrize(
    "to", ["hf", "gguf", "mlx", "mlc", "megatron", "meta", "rtp-llm", "codebook"]
)
def test_a_merged_model(home, tmp_path, to):
    refold.convert(home / "base", tmp_path / "out", lora=home / "tuned", to=to)
    assert_clean(tmp_path / "out")


@pytest.mark.parametrize("to", ["peft", "gguf", "mlx", "nemo", "megatron"])
def test_an_adapter_there_and_back(home, tmp_path, to):
    refold.convert(home / "tuned", tmp_path / "out", base=home / "base", to=to)
    assert_clean(tmp_path / "out", but=["README.md"] * (to == "peft"))  # the user's own, copied
    refold.convert(tmp_path / "out", tmp_path / "back", base=home / "base")
    assert_clean(tmp_path / "back", but=["README.md"] * (to == "peft"))
    assert adapters.config_of(tmp_path / "back")["base_model_name_or_path"] == "base"


@pytest.mark.parametrize("folder", ["", "/tuned"])
def test_the_secrets_of_a_url(home, tmp_path, folder):
    refold.convert(home / "tuned", tmp_path / "lora.gguf", base=home / "base")

    def address(server, path):
        return f"{server.url.replace('//', '//ada:the-password@')}{path}/?token=the-token"

    with web.serve(home if folder else home / "tuned", lists=True) as server:
        refold.convert(home / "base", tmp_path / "merged", lora=address(server, folder))
    with web.serve(home if folder else home / "base", lists=True) as server:
        base = address(server, folder and "/base")
        refold.convert(tmp_path / "lora.gguf", tmp_path / "peft", base=base)
    assert_clean(tmp_path / "merged")
    assert_clean(tmp_path / "peft")


@pytest.mark.parametrize(
    "text", ["/home-of-ada/" + "deep/" * 40 + "text.txt", r"C:\home-of-ada\text.txt"]
)
def test_an_importance_matrix_gives_only_names(home, tmp_path, text):
    writer = oracles.module("gguf").GGUFWriter(home / "matrix.gguf", "llama")
    writer.add_array("imatrix.datasets", [text])
    writer.add_tensor("blk.1.attn_q.weight.in_sum2", np.ones((1, 192), np.float32))
    writer.add_tensor("blk.1.attn_q.weight.counts", np.ones((1, 1), np.float32))
    home_made.finish(writer)
    refold.convert(home / "base", tmp_path / "m.gguf", quant="q4_0", imatrix=home / "matrix.gguf")
    keys = llama_cpp.metadata(tmp_path / "m.gguf")
    named = [keys[f"quantize.imatrix.{key}"][1] for key in ("file", "dataset")]
    assert named == ["matrix.gguf", "text.txt"]


@pytest.mark.parametrize(
    ("location", "name"),
    [
        ("meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-8B"),
        ("/home/ada/.cache/hub/models--Qwen--Qwen3-8B/snapshots/0a1b/", "Qwen/Qwen3-8B"),
        ("../runs/base/", "base"),
        ("file:///home/ada/base", "base"),
        ("https://ada:p@ss@example.org/?sig=a/b", "example.org"),
    ],
)
def test_a_models_public_name(location, name):
    assert model_name(location) == name


MARKUP = st.lists(
    st.sampled_from(
        [*"`*_[]()<>#!\\&;:@~|. a1\n\x7f\x85\u2028'\"", "---\n", "www.", "http://", "<b>"]
    )
).map("".join)


@given(MARKUP)
def test_any_name_stays_text_in_a_card(name):
    parser = oracles.module("markdown_it").MarkdownIt()
    body = f"# {markdown.plain(name)}\n\nThis is {markdown.code(name)}."
    blocks = parser.parse(body)
    assert [block.type for block in blocks[::3]] == ["heading_open", "paragraph_open"]
    for block in blocks[1::3]:
        assert {child.type for child in block.children} <= {"text", "code_inline"}
        assert markdown.one_line(name) in "".join(child.content for child in block.children)
    text = card_file(Card(author=name, license="mit", tags=(name, "no")), None, body).read()
    card = oracles.module("huggingface_hub").ModelCard(text.decode())
    assert (card.data.tags[-1], card.text.strip()) == ("no", body)
    assert card.data.get("model_creator", "") == markdown.one_line(name)
