"""MTP layers go to GGUF and back, and llama.cpp drafts with them."""

import json
import re

import pytest

import refold
from refold.catalog import family_named
from tests.families import checks, mtp, tiny
from tests.support import llama_cpp, models
from tests.support.models import torch

QWEN = ("qwen3_5_text", "qwen3_5_moe_text")
ON_REQUEST = ("qwen3_next", "deepseek_v3", "glm4_moe_lite", "nemotron_h")


def has_mtp(path):
    return any(".nextn." in name for name in llama_cpp.tensors(path))


def count_of(name, number):
    return {family_named(name).tower.mtp_depth: number}


def released(name, folder):
    tiny.add_mtp_layers(name, tiny.save(name, folder))
    return folder


def count_drafts(path):
    """How many tokens llama.cpp accepted, and how many it drafted."""
    flags = ["-n", 24, "-t", 1, "-c", 256, "--temp", 0, "-st", "--no-warmup", "--ignore-eos", "-v"]
    job = ("-m", path, "-p", "a", "--spec-type", "draft-mtp")
    log = llama_cpp.run_until_logged("statistics draft-mtp", "llama-cli", *job, *flags).stderr
    found = re.search(r"(\d+) accepted / +(\d+) generated", log)
    return int(found[1]), int(found[2])


def save_predictable(name, folder, half):
    """Its next token follows from the last alone. Its MTP layer passes on one half of its input."""
    tensors = models.tensors(released(name, folder))
    for key, tensor in tensors.items():
        if re.search(r"(o_proj|out_proj|down_proj)(\.weight)?$", key):
            tensor *= 0.001
    tensors["model.embed_tokens.weight"] *= 16
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    letters = [number for text, number in vocabulary.items() if text.isascii() and text.isalpha()]
    head = tensors["lm_head.weight"]  # llama-cli stops at bytes that are not UTF-8
    head[[number for number in range(len(head)) if number not in letters]] = 0
    tensors["mtp.norm.weight"] = tensors["model.norm.weight"].clone()
    tensors["mtp.pre_fc_norm_embedding.weight"] *= 0
    tensors["mtp.fc.weight"] = torch.eye(2 * mtp.HIDDEN).bfloat16().chunk(2)[half].clone()
    return models.save(folder, tensors, models.config_of(folder))


@pytest.mark.parametrize("name", QWEN)
def test_llama_cpp_drafts_with_it(name, tmp_path):
    """Only the half with the next token's embedding predicts what the model does."""
    shares = []
    for half in (0, 1):
        path = tmp_path / f"{half}.gguf"
        refold.convert(save_predictable(name, tmp_path / str(half), half), path, quant="q8_0")
        accepted, drafted = count_drafts(path)
        shares.append(accepted / drafted)
    assert shares[0] > 0.8 and shares[1] < 0.2, shares


@pytest.mark.parametrize("name", QWEN)
def test_it_comes_back_and_is_quantized_as_llama_quantize_does(name, tmp_path):
    folder, path = released(name, tmp_path / "hf"), tmp_path / "model.gguf"
    assert not refold.convert(folder, path, verify=True).warnings
    refold.convert(path, tmp_path / "back", experts="split" if "moe" in name else None)
    refold.convert(folder, tmp_path / "same", experts="split" if "moe" in name else None)
    back, same = (models.tensors(tmp_path / side) for side in ("back", "same"))
    torch.testing.assert_close(back, same, rtol=0, atol=1e-7)
    assert models.config_of(tmp_path / "back")["mtp_num_hidden_layers"] == 1
    refold.convert(folder, tmp_path / "ours.gguf", quant="q4_k_m")
    theirs = llama_cpp.quantize(path, tmp_path / "theirs.gguf", "q4_k_m")
    llama_cpp.assert_same_tensors(tmp_path / "ours.gguf", theirs)


@pytest.mark.parametrize("name", ON_REQUEST)
def test_a_layer_that_the_pinned_build_refuses_is_written_on_request(name, tmp_path):
    folder = released(name, tmp_path / "hf")
    report = refold.convert(folder, tmp_path / "plain.gguf")
    [(key, count)] = count_of(name, 1).items()
    assert not has_mtp(tmp_path / "plain.gguf") and f"--set {key}={count}" in str(report.lossy)
    refold.convert(folder, tmp_path / "whole.gguf", set={key: count}, verify=True)
    assert has_mtp(tmp_path / "whole.gguf")
    llama_cpp.logits(tmp_path / "plain.gguf", tiny.PROMPT)
    with pytest.raises(AssertionError):  # it may exit before its log has the cause
        llama_cpp.logits(tmp_path / "whole.gguf", tiny.PROMPT)
    refold.convert(tmp_path / "whole.gguf", tmp_path / "q8.gguf", quant="q8_0")
    assert has_mtp(tmp_path / "q8.gguf")
    refold.convert(tmp_path / "whole.gguf", tmp_path / "back")
    assert refold.diff(folder, tmp_path / "back").passed
    assert models.tensors(tmp_path / "back").keys() == models.tensors(folder).keys()


@pytest.mark.parametrize("name", ["qwen3_5_text", "glm4_moe"])
def test_a_count_of_zero_leaves_it_out(name, tmp_path):
    plain, none = tiny.save(name, tmp_path / "plain"), count_of(name, 0)
    refold.convert(plain, tmp_path / "plain.gguf")
    folder = released(name, tmp_path / "hf")
    refold.convert(folder, tmp_path / "whole.gguf")
    for source in (folder, tmp_path / "whole.gguf"):
        refold.convert(source, tmp_path / "cut.gguf", set=none, force=True)
        llama_cpp.assert_same_tensors(tmp_path / "cut.gguf", tmp_path / "plain.gguf")
        ids, actual = llama_cpp.logits(tmp_path / "cut.gguf", tiny.PROMPT)
        assert (
            tiny.error(actual, models.logits(tiny.load(name, plain), [ids])[0]) < 6 * checks.BOUND
        )
    refold.convert(folder, tmp_path / "cut", set=none)
    assert models.tensors(tmp_path / "cut").keys() == models.tensors(plain).keys()
