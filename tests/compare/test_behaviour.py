"""What changes a model's output and is no weight: config, tokenizer, and a GGUF's own keys."""

import json
import shutil

import numpy as np
import pytest

import refold
from tests.compare.faults import BF16, EMBED, HEAD, name, random_llama, save
from tests.layouts.gguf import home_made
from tests.support import cli

SMALL = {"num_hidden_layers": 2, "vocab_size": 600, "intermediate_size": 256}
YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("source"), *random_llama(**SMALL))
    home_made.save_bpe(folder, chat_template=home_made.TEMPLATE)
    return folder


def edited(source, folder, file, change):
    shutil.copytree(source, folder)
    document = json.loads((folder / file).read_text())
    change(document)
    (folder / file).write_text(json.dumps(document))
    return folder


def with_config(source, folder, **changes):
    return edited(source, folder, "config.json", lambda config: config.update(changes))


def in_layout(folder, layout):
    if layout == "hf":
        return folder
    output, chat = folder.with_name(f"{folder.name}-{layout}"), {"conv_template": "LM"}
    refold.convert(folder, output, to=layout, set=chat if layout == "mlc" else {})
    return output


def keys(report):
    assert not report.mismatches
    assert report.verdict == ("different" if report.config else "identical")
    return [row["key"] for row in report.config]


def exchange_ids(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


def cut_as_qwen(tokenizer):
    tokenizer["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = home_made.PATTERNS["qwen2"]


TOKENIZER_FAULTS = {
    "vocabulary": ("tokenizer.json", exchange_ids),
    "merges": ("tokenizer.json", lambda t: t["model"]["merges"].reverse()),
    "pre_tokenizer": ("tokenizer.json", cut_as_qwen),
    "add_bos_token": ("tokenizer.json", lambda t: t.update(post_processor=None)),
    "added_tokens": ("tokenizer.json", lambda t: t["added_tokens"][-1].update(special=True)),
    "pad_token": ("tokenizer_config.json", lambda t: t.update(pad_token="<|turn|>")),
    "chat_template": ("tokenizer_config.json", lambda t: t.update(chat_template="{{ 1 }}")),
}


@pytest.mark.parametrize("layout", ["hf", "gguf", "mlc", "rtp-llm"])
@pytest.mark.parametrize("fault", TOKENIZER_FAULTS)
def test_a_tokenizer_fault(source, tmp_path, fault, layout):
    wrong = edited(source, tmp_path / "wrong", *TOKENIZER_FAULTS[fault])
    report = refold.diff(source, in_layout(wrong, layout))
    assert report.verdict == "different" and not report.mismatches
    assert f"tokenizer.{fault}" in [row["key"] for row in report.config]


@pytest.mark.parametrize("layout", ["hf", "gguf"])
def test_a_lost_stop_token(source, tmp_path, layout):
    sides = []
    turn = json.loads((source / "tokenizer.json").read_text())["added_tokens"][-2]["id"]
    for label, stops in (("a", [2, turn]), ("b", [2, 0])):
        sides.append(shutil.copytree(source, tmp_path / label))
        (sides[-1] / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    assert keys(refold.diff(sides[0], in_layout(sides[0], layout))) == []
    assert keys(refold.diff(sides[0], in_layout(sides[1], layout))) == ["tokenizer.stop_tokens"]


def test_what_one_side_does_not_state_is_a_warning(source, tmp_path):
    bare = edited(source, tmp_path / "a", "tokenizer_config.json", lambda t: t.pop("chat_template"))
    result = cli.run("diff", source, bare)
    assert result.status == 0 and "B does not state chat_template" in result.stderr
    assert "not compared: chat template" in result.stdout
    (bare / "tokenizer.json").unlink()
    report = refold.diff(source, bare)
    assert report.passed and "tokenizer" in report.not_compared and report.warnings


def test_the_scope_is_one_line(source, tmp_path):
    done = cli.run("convert", source, gguf := tmp_path / "model.gguf", "--verify")
    scope = "compared: tensors, config, tokenizer; not compared: "
    assert "Checked with refold's own reader: tensors, config, tokenizer.\n" in done.stdout
    assert done.stdout.endswith(f"with llama.cpp, run:\n    refold diff {source} {gguf} --run\n")
    done = cli.run("convert", source, tmp_path / "q.gguf", "--verify", "--quant", "q8_0")
    assert "The output is the quantization of the source" in done.stdout
    assert f"{scope}outputs in real engines (--run)" in cli.run("diff", source, gguf).stdout
    assert "not compared: config, tokenizer" in cli.run("diff", gguf, gguf, "--bytes").stdout
    only = refold.diff(source, gguf, only=EMBED)
    assert only.not_compared[:3] == ["tensors outside --only", "config", "tokenizer"]


@pytest.mark.parametrize("layout", ["hf", "gguf"])
def test_the_context_counts_under_yarn(source, tmp_path, layout):
    long = with_config(source, tmp_path / "long", rope_scaling=YARN)
    short = with_config(long, tmp_path / "short", max_position_embeddings=128)
    assert keys(refold.diff(long, in_layout(long, layout))) == []
    assert keys(refold.diff(long, in_layout(short, layout)))
    plain = with_config(source, tmp_path / "plain", max_position_embeddings=128)
    assert keys(refold.diff(source, in_layout(plain, layout))) == []


def test_the_context_counts_under_dynamic_rope(source, tmp_path):
    long = with_config(source, tmp_path / "a", rope_scaling=YARN | {"rope_type": "dynamic"})
    assert keys(refold.diff(long, with_config(long, tmp_path / "b", max_position_embeddings=16)))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"gain": 2.0}, ["gain"]),
        ({"inner_config": {"gain": 3, "dropout": 0.5}}, ["inner_config.gain"]),
        ({"rope_scaling": YARN}, ["rope_scaling"]),
        ({"max_position_embeddings": 64}, ["max_position_embeddings"]),
        ({"model_type": "other"}, ["model_type"]),
        ({"use_cache": False, "transformers_version": "9", "attention_dropout": 0.1}, []),
    ],
)
def test_every_key_of_an_unknown_family_counts(source, tmp_path, change, expected):
    own = {"model_type": "novel", "gain": 1.0, "inner_config": {"gain": 1}, "use_cache": True}
    ours = with_config(source, tmp_path / "a", **own)
    assert keys(refold.diff(ours, with_config(ours, tmp_path / "b", **change))) == expected


def test_a_key_on_one_side_is_a_warning(source, tmp_path):
    ours = with_config(source, tmp_path / "a", model_type="novel")
    report = refold.diff(ours, with_config(ours, tmp_path / "b", gain=2.0))
    assert report.passed and report.warnings == ["Only B's config states gain."]
    assert "keys that only B states" in report.not_compared


@pytest.mark.parametrize("architecture", ["llama", "novel"])
def test_a_key_that_only_llama_cpp_reads(source, tmp_path, architecture):
    refold.convert(source, gguf := tmp_path / "plain.gguf")
    key, files = f"{architecture}.attention.scale", []
    for scale in (0.5, 0.25):
        files.append(tmp_path / f"{scale}.gguf")
        refold.convert(gguf, files[-1], set={"general.architecture": architecture, key: scale})
    assert "scale" in keys(refold.diff(*files))[0]
    if architecture == "llama":
        assert "scale" in keys(refold.diff(source, files[0]))[0]


def test_nothing_comparable_is_no_verdict(tmp_path):
    values = np.ones((4, 4), np.float32)
    a, b = save(tmp_path / "a", {"x": values}), save(tmp_path / "b", {"y": values})
    result = cli.run("diff", a, b)
    assert (result.status, result.stdout) == (2, "") and "nothing to compare" in result.stderr
    result = cli.run("diff", a, b, "--bytes")  # which compares the names themselves
    assert result.status == 1 and "1 tensors only in A" in result.stdout


@pytest.mark.parametrize(
    ("setting", "skipped"),
    [
        ("tokenizer.chat_template={{ 1 }}", "chat template"),
        ("tokenizer.ggml.add_bos_token=false", "BOS and EOS"),
        ("tokenizer.ggml.pre=qwen2", "merges, pre-tokenizer, added tokens"),
        ("eos_token_id=7", "added tokens, special tokens, stop tokens, BOS and EOS"),
        ("tokenizer.ggml.eos_token_id=7", "added tokens, special tokens, stop tokens, BOS and EOS"),
        ("llama.rope.freq_base=123.0", "config"),
    ],
)
def test_verify_excuses_only_what_was_asked_for(source, tmp_path, setting, skipped):
    result = cli.run("convert", source, tmp_path / "a.gguf", "--verify", "--set", setting)
    said = " ".join((result.stdout + result.stderr).split())
    assert result.status == 0 and f"Not compared: {skipped}." in said
    refold.convert(source, tmp_path / "plain.gguf")
    assert refold.convert(tmp_path / "plain.gguf", tmp_path / "b.gguf", set=setting, verify=True)
    assert refold.diff(tmp_path / "plain.gguf", tmp_path / "b.gguf").verdict == "different"


def test_a_fine_tune_is_ranked_and_its_new_tokens_are_named(tmp_path):
    base, config = random_llama(num_hidden_layers=4)
    tuned, random = dict(base), np.random.default_rng(1)
    for layer, role, size in ((2, "v", 0.3), (0, "v", 0.1), (1, "down", 0.03), (2, "q", 0.05)):
        weight = base[name(layer, role)].astype(np.float32)
        tuned[name(layer, role)] = (weight + random.normal(0, 0.02 * size, weight.shape)).astype(
            BF16
        )
    tuned |= {key: np.concatenate([base[key], base[key][:8]]) for key in (EMBED, HEAD)}
    sides = (
        save(tmp_path / "base", base, config),
        save(tmp_path / "tuned", tuned, config | {"vocab_size": 308}),
    )
    report = refold.diff(*sides)
    assert [row["role"] for row in report.changes["roles"]] == ["v_proj", "q_proj", "down_proj"]
    assert [row["layer"] for row in report.changes["layers"]] == [2, 0, 1]
    shown = cli.run("diff", *sides).stdout
    assert "grown in B from 300 to 308 rows; the shared ones are equal" in shown
    assert "most changed roles" in shown
