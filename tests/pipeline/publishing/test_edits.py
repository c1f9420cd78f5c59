"""`--set` as publishers use it, and what `inspect` shows of the result."""

import json
import shutil

import pytest

import refold
from tests.layouts.gguf import home_made
from tests.support import cli, llama_cpp
from tests.support.models import transformers

TEMPLATE = "{% for m in messages %}«{{ m.content }}»\n{% endfor %}\n"


@pytest.fixture(scope="module")
def sources(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("edits")
    shutil.copytree(tiny("llama", vocab_size=600), root / "Tiny-Chat")
    home_made.save_bpe(root / "Tiny-Chat")
    settings = root / "Tiny-Chat" / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": "{{ 1 }}"}))
    refold.convert(root / "Tiny-Chat", root / "model.gguf")
    return {"hf": root / "Tiny-Chat", "gguf": root / "model.gguf"}


@pytest.mark.parametrize("layout", ["hf", "gguf"])
def test_a_template_and_an_end_token_reach_both_engines(sources, tmp_path, layout):
    file = tmp_path / "chat.jinja"
    file.write_bytes(b"\xef\xbb\xbf" + TEMPLATE.replace("\n", "\r\n").encode())
    edits = ["--set", f"chat_template=@{file}", "--set", "eos_token_id=7", "--verify", "--json"]
    for name in ("out", "out.gguf"):
        result = cli.run("convert", sources[layout], tmp_path / name, *edits)
        assert (result.status, result.json.get("warnings")) == (0, []), result.stdout
        assert cli.run("inspect", tmp_path / name, "--json").json["end_tokens"] == [7]
    assert llama_cpp.metadata(tmp_path / "out.gguf")["tokenizer.chat_template"][1] == TEMPLATE
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == 7


@pytest.mark.parametrize(
    ("value", "meaning", "warns"),
    [
        ("@name.txt", "From a file", False),
        ("@@name.txt", "@name.txt", False),
        ("@handle", "@handle", False),
        ("@@handle", "@@handle", False),
        ("@mistyped.txt", "@mistyped.txt", True),
    ],
)
def test_an_at_sign_means_a_file_only_if_there_is_one(
    sources, tmp_path, monkeypatch, value, meaning, warns
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "name.txt").write_text("From a file")
    for settings in ({"general.name": value}, [f"general.name={value}"]):
        report = refold.convert(sources["gguf"], "out.gguf", set=settings, force=True)
        assert llama_cpp.metadata(tmp_path / "out.gguf")["general.name"][1] == meaning
        assert any("no file" in warning for warning in report.warnings) == warns


@pytest.mark.parametrize("layout", ["hf", "gguf"])
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ("eos_token_id=600", "outside the vocabulary of 600"),
        ("eos_token_id=[2,600]", "outside the vocabulary"),
        ("eos_token_id=</s>", "not the number of a token"),
        ("tokenizer.ggml.eot_token_id=600", "outside the vocabulary"),
        ("llama.context_length=0", "above zero"),
        ("llama.block_count=9", r"blk\.\d"),
        ("llama.attention.head_count=7", "heads|shape"),
        ('tokenizer.ggml.tokens=["a"]', "600 items|damaged"),
        ("tokenizer.chat_template=@mistyped.jinja", "neither a file nor a template"),
    ],
)
def test_an_edit_that_cannot_be_right_is_refused(sources, tmp_path, layout, edit, cause):
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(sources[layout], tmp_path / "out.gguf", set=[edit])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("layout", ["hf", "gguf"])
def test_a_mistyped_key_gets_a_warning(sources, tmp_path, layout):
    edits = ["llama.contxt_length=64", "llama.context_length=64"]
    [warning] = refold.convert(sources[layout], tmp_path / "out.gguf", set=edits).warnings
    assert "llama.contxt_length" in warning


def test_check_finds_an_end_token_outside_the_vocabulary(sources, tmp_path):
    key = "tokenizer.ggml.eos_token_id"
    path = shutil.copy(sources["gguf"], tmp_path / "model.gguf")
    field = llama_cpp.oracles.module("gguf").GGUFReader(path, "r+").get_field(key)
    field.parts[field.data[0]][0] = 600
    folder = shutil.copytree(sources["hf"], tmp_path / "hf")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 600]}')
    for source in (path, folder):
        result = cli.run("inspect", source, "--check", "--json")
        [problem] = result.json["problems"]
        assert (result.status, "outside the vocabulary" in problem) == (1, True)
    refold.convert(path, tmp_path / "mended.gguf", set={key: 2})
    assert cli.run("inspect", tmp_path / "mended.gguf", "--check").status == 0


def test_inspect_shows_what_a_publisher_checks(sources):
    config = json.loads((sources["hf"] / "config.json").read_text())
    for source in sources.values():
        shown = cli.run("inspect", source, "--json").json
        assert (shown["name"], shown["chat_template"]) == ("Tiny Chat", True)
        assert shown["context"] == config["max_position_embeddings"]
        assert config["eos_token_id"] in shown["end_tokens"]
        assert "metadata" not in shown
    assert cli.run("inspect", sources["hf"], "--metadata", "--json").json["metadata"] == config
    theirs = {key: value for key, (_, value) in llama_cpp.metadata(sources["gguf"]).items()}
    ours = cli.run("inspect", sources["gguf"], "--metadata", "--json").json["metadata"]
    assert list(ours) == list(theirs)
    assert ours["tokenizer.ggml.tokens"] == theirs["tokenizer.ggml.tokens"]
    text = cli.run("inspect", sources["gguf"], "--metadata").stdout
    assert all(key in text for key in theirs)
    assert "(600 items)" in text
