"""Where an engine ignores a fact, the file that refold writes makes it compute the source."""

import pytest

import refold
from tests.families import checks, tiny
from tests.support import cli, llama_cpp, models

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 96}
BETAS = {"rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.1}}


def errors(name, folder, path, *arguments):
    """How far llama.cpp is from transformers, after each token."""
    ids, actual = llama_cpp.logits(path, tiny.PROMPT, *arguments)
    expected = models.logits(tiny.load(name, folder), [ids])[0]
    return [tiny.error(*pair) for pair in zip(actual, expected, strict=True)]


@pytest.mark.parametrize("name", ["mistral", "phi3", "starcoder2"])
def test_an_ignored_window_becomes_the_context(tmp_path, name):
    folder, path = tiny.save(name, tmp_path / "hf", sliding_window=8), tmp_path / "model.gguf"
    report = refold.convert(folder, path, dtype="f32", verify=True)
    assert (report.mended, report.verified) == (["sliding_window"], "close")
    assert cli.run("inspect", path, "--json").json["context"] == 8
    found = errors(name, folder, path)
    assert max(found[:8]) < checks.BOUND < min(found[9:])
    refold.convert(path, tmp_path / "back")
    back = models.config_of(tmp_path / "back")
    assert (back["sliding_window"], back["max_position_embeddings"]) == (8, 384)


def test_accepting_a_window_keeps_the_long_context(tmp_path):
    folder, path = tiny.save("mistral", tmp_path / "hf", sliding_window=8), tmp_path / "m.gguf"
    report = refold.convert(folder, path, accept="sliding_window")
    assert (report.mended, report.accepted) == ([], ["sliding_window"])
    assert cli.run("inspect", path, "--json").json["context"] == 384


@pytest.mark.parametrize(
    ("name", "changes", "mend"),
    [
        ("gemma2", {"query_pre_attn_scalar": 10}, "query_pre_attn_scalar"),
        ("gemma3_text", {"query_pre_attn_scalar": 10}, "query_pre_attn_scalar"),
        ("deepseek_v3", {"rope_parameters": YARN}, "mscale_all_dim"),
    ],
)
def test_a_factor_is_folded_into_the_queries_and_taken_out_again(tmp_path, name, changes, mend):
    folder, path = tiny.save(name, tmp_path / "hf", **changes), tmp_path / "model.gguf"
    assert refold.convert(folder, path, dtype="f32", verify=True).mended == [mend]
    assert max(errors(name, folder, path)) < checks.BOUND
    refold.convert(path, tmp_path / "back", dtype="bf16")
    models.assert_same_bits(models.tensors(tmp_path / "back"), models.tensors(folder))


def test_other_betas_need_the_flag_that_the_refusal_names(tmp_path):
    folder, path = tiny.save("qwen3", tmp_path / "hf", **BETAS), tmp_path / "model.gguf"
    with pytest.raises(refold.RefoldError, match=r"(?s)--yarn-beta-fast.*--yarn-beta-slow"):
        refold.convert(folder, path)
    refold.convert(folder, path, dtype="f32", accept="rope_scaling")
    assert max(errors("qwen3", folder, path)) > checks.BOUND
    flags = ("--yarn-beta-fast", 2, "--yarn-beta-slow", 0.1)
    assert max(errors("qwen3", folder, path, *flags)) < checks.BOUND


def test_a_class_of_the_checkpoints_own_code_is_not_taken_for_the_stock_one(tmp_path):
    folder = tiny.save("llama", tmp_path / "hf")
    stock = models.config_of(folder)

    def with_class(name):
        code = {"architectures": [name], "auto_map": {"AutoModelForCausalLM": f"own.{name}"}}
        return models.save(folder, models.tensors(folder), stock | code)

    with pytest.raises(refold.RefoldError, match=r"(?s)'LoopedForCausalLM'.*--accept own_code"):
        refold.convert(with_class("LoopedForCausalLM"), tmp_path / "model.gguf")
    assert refold.convert(folder, tmp_path / "copy", dtype="f32").accepted == []
    assert refold.convert(with_class("LLaMAForCausalLM"), tmp_path / "model.gguf").accepted == []
