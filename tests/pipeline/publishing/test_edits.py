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
    ("value", "meaning", "mistyped"),
    [
        ("@name.txt", "From a file", False),
        ("@@name.txt", "@name.txt", False),
        ("@handle", "@handle", False),
        ("@@handle", "@@handle", False),
        ("@mistyped.txt", "@mistyped.txt", True),
    ],
)
def test_an_at_sign_means_a_file_only_if_there_is_one(
    sources, tmp_path, monkeypatch, value, meaning, mistyped
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "name.txt").write_text("From a file")
    for settings in ({"general.name": value}, [f"general.name={value}"]):
        options = {"set": settings, "force": True, "accept": "general.name"}
        report = refold.convert(sources["gguf"], "out.gguf", **options)
        assert llama_cpp.metadata(tmp_path / "out.gguf")["general.name"][1] == meaning
        assert report.accepted == ["general.name"] * mistyped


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
        ("general.name=@mistyped.txt", "no file mistyped.txt"),
        ("chat_template=chat.jinja", "only the text 'chat.jinja'"),
        ("tokenizer.chat_template.tool_use=tools/chat.j2", "only the text"),
        ("chat_template={% for m in messages %}{{ m }}", "does not parse, at line 1"),
        ("tokenizer.chat_template={{ messages[0 }}", "does not parse"),
        ("chat_template={% generation %}{{ m }}", "endgeneration"),
        pytest.param("chat_template={{ " + "(" * 9999, "too deeply", id="deep"),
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


def test_a_files_name_without_the_at_sign_gets_the_flag_that_works(sources, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chatml").write_text(TEMPLATE)
    key = "tokenizer.chat_template"
    with pytest.raises(refold.RefoldError, match=f"give --set {key}=@chatml"):
        refold.convert(sources["gguf"], "out.gguf", set=[f"{key}=chatml"])
    (tmp_path / "chatml").unlink()  # now it names one of llama.cpp's own formats
    assert refold.convert(sources["gguf"], "out.gguf", set=[f"{key}=chatml"]).edited == [key]


def test_what_transformers_renders_passes_and_is_never_run(sources, tmp_path):
    template = (
        "{% for m in messages %}{% if loop.index > 1 %}{% break %}{% endif %}{%- generation -%}"
        "{{ m.content | tojson }}{% endgeneration %}{% continue %}{% endfor %}"
    )
    refold.convert(sources["hf"], tmp_path / "out", set={"chat_template": template})
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    messages = [{"role": "user", "content": text} for text in "ab"]
    assert tokenizer.apply_chat_template(messages, tokenize=False) == '"a"'
    endless = "{{ 9 ** (9 ** 99) }}{{ raise_exception('no') }}"
    refold.convert(sources["hf"], tmp_path / "endless", set={"chat_template": endless})
    assert [cli.run("inspect", tmp_path / n, "--check").status for n in ("out", "endless")] == [
        0,
        0,
    ]


@pytest.mark.parametrize("name", ["out", "out.gguf"])
@pytest.mark.parametrize("template", ["{% if x %}", "chat.jinja"])
def test_check_finds_a_template_that_cannot_work(sources, tmp_path, name, template):
    options = {"set": {"chat_template": template}, "accept": "chat_template"}
    refold.convert(sources["hf"], tmp_path / name, **options)
    [problem] = cli.run("inspect", tmp_path / name, "--check", "--json").json["problems"]
    assert problem.startswith("The chat template ")


@pytest.mark.parametrize("layout", ["hf", "gguf"])
@pytest.mark.parametrize(
    ("key", "value", "is_an_edit"),
    [
        ("rope_theta", 500000.0, True),
        ("rope_theta", 10000.0, False),  # as it is
        ("rope_scaling", {"rope_type": "linear", "factor": 2.0}, True),  # in place of none
        ("eos_token_id", 7, True),
        ("chat_template", TEMPLATE, True),
        ("chat_template", "{{ 1 }}", False),
        ("tokenizer.chat_template", TEMPLATE, True),
        ("llama.context_length", 64, True),
        ("tokenizer.ggml.add_bos_token", False, True),
        ("tokenizer.ggml.pre", "qwen2", True),
        ("general.description", "A tiny model", False),
    ],
)
def test_the_verdict_names_what_overrules_the_source(
    sources, tmp_path, layout, key, value, is_an_edit
):
    report = refold.convert(sources[layout], tmp_path / "out.gguf", set={key: value})
    assert report.edited == [key] * is_an_edit


def test_supplying_a_fact_or_choosing_an_option_is_no_edit(tiny, tmp_path):
    refold.convert(tiny("llama"), tmp_path / "meta", to="meta")
    supplied = {"max_position_embeddings": 256, "chat_template": TEMPLATE}
    report = refold.convert(tmp_path / "meta", tmp_path / "hf", set=supplied, verify=True)
    assert (report.edited, report.verified) == ([], "identical")
    chosen = {"quant": "int4", "set": {"group_size": 32}}
    assert not refold.convert(tiny("llama"), tmp_path / "int4", **chosen).edited
    changed = supplied | {"rms_norm_eps": 0.1}
    assert refold.convert(tmp_path / "meta", tmp_path / "eps", set=changed).edited == [
        "rms_norm_eps"
    ]


def test_the_verdict_says_that_there_is_no_tokenizer(sources, tiny, tmp_path):
    for name, source in {"bare.gguf": tiny("llama"), "whole.gguf": sources["hf"]}.items():
        verdict = cli.run("convert", source, tmp_path / name, "--verify").stdout
        assert ("no tokenizer" in verdict) == (name == "bare.gguf")


def test_a_template_that_could_be_no_path_is_refused_as_text(tiny, tmp_path):
    with pytest.raises(refold.RefoldError, match="the template"):
        refold.convert(tiny("llama"), tmp_path / "out", set={"chat_template": "~z\0"})
