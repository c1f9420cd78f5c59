"""MLC's mixtures, hybrids and encoders, against what MLC's own code made of the same models.

cases.json has a digest of the tensors that its converter wrote for each scheme, and the
`model_config` with which its model gave transformers' logits. docs/evidence/checked.md has how.
"""

import hashlib
import json
import shutil

import pytest

import refold
from tests.families import tiny
from tests.layouts.mlc import cases
from tests.layouts.mlc.test_converter import records
from tests.support import models

CHAT = "mlc-chat-config.json"
YARN = cases.rope(rope_type="yarn", factor=8.0, original_max_position_embeddings=48)


def digest(folder):
    return hashlib.md5(json.dumps(records(folder), sort_keys=True).encode()).hexdigest()


@pytest.mark.parametrize("case", cases.CASES)
def test_it_is_what_mlc_wrote_and_ran(case, tmp_path):
    source, theirs = cases.save(case, tmp_path / "hf"), json.loads(cases.RECORDED.read_text())[case]
    for quant in ("q0f16", "q4f16_1"):
        refold.convert(source, tmp_path / quant, to="mlc", quant=quant, verify=True)
        assert digest(tmp_path / quant) == theirs[quant]
        assert models.config_of(tmp_path / quant, CHAT)["model_config"] == theirs["model_config"]
    refold.convert(tmp_path / "q4f16_1", tmp_path / "copy", to="mlc")
    assert digest(tmp_path / "copy") == theirs["q4f16_1"]
    refold.convert(tmp_path / "q0f16", tmp_path / "back", dtype="f32")
    assert refold.diff(tmp_path / "q0f16", tmp_path / "back").verdict == "identical"
    assert refold.diff(source, tmp_path / "q0f16").verdict == "identical"


@pytest.mark.parametrize(
    ("case", "changes", "name"),
    [
        ("gemma3", cases.gemma_rope(1e6), "rope_local_base_freq"),
        ("ministral3", YARN, "rope_scaling"),
        ("deepseek_v3", YARN, "rope_scaling"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"num_experts_per_tok": 1}, "norm_topk_prob"),
        ("qwen3_5", {"hidden_act": "relu"}, "hidden_act"),
        ("olmo2", YARN, "rope_scaling"),
    ],
)
def test_what_mlc_computes_otherwise_is_refused(case, changes, name, tmp_path):
    source = cases.save(case, tmp_path / "hf", **changes)
    with pytest.raises(refold.RefoldError, match=f"give --accept {name}$"):
        refold.convert(source, tmp_path / "out", to="mlc")
    refold.convert(source, tmp_path / "out", to="mlc", quant="q0f32", accept=name)
    assert refold.diff(source, tmp_path / "out").verdict == "identical"


@pytest.mark.parametrize(
    ("case", "changes", "context"),
    [
        ("gemma3", {}, 20),
        ("gemma3", {"sliding_window": 4096, "max_position_embeddings": 2048}, 1024),
        ("ministral3", {}, 20),
        ("llama4", {}, 20),
    ],
)
def test_the_context_ends_where_mlc_would_differ(case, changes, context, tmp_path):
    refold.convert(cases.save(case, tmp_path / "hf", **changes), tmp_path / "out", to="mlc")
    assert models.config_of(tmp_path / "out", CHAT)["context_window_size"] == context


@pytest.mark.parametrize(
    ("case", "changes", "quant", "cause"),
    [
        ("mixtral", {}, "q4f16_0", "Give --quant q4f16_1"),
        ("qwen2_moe", {"mlp_only_layers": [0]}, None, "mlc layout"),
        ("llama4", {"interleave_moe_layer_step": 2}, None, "intermediate_size_mlp"),
    ],
)
def test_what_mlc_cannot_load_is_an_error(case, changes, quant, cause, tmp_path):
    source = cases.save(case, tmp_path / "hf", **changes)
    with pytest.raises(refold.RefoldError, match=cause) as error:
        refold.convert(source, tmp_path / "out", to="mlc", quant=quant)
    assert "--accept" not in str(error.value)


@pytest.mark.parametrize("case", ["qwen3_5", "deepseek_v3"])
def test_mtp_layers_are_left_out(case, tmp_path):
    source = cases.save(case, tmp_path / "hf")
    refold.convert(source, tmp_path / "plain", to="mlc")
    tiny.add_mtp_layers(cases.CASES[case][0], source)
    refold.convert(source, tmp_path / "out", to="mlc", verify=True)
    assert digest(tmp_path / "out") == digest(tmp_path / "plain")


def test_an_embedder_must_pool_as_mlc_does(real, tmp_path):
    source, release = cases.save("bert", tmp_path / "hf"), real / "acge-text-embedding"
    refold.convert(source, tmp_path / "plain", to="mlc")
    assert models.config_of(tmp_path / "plain", CHAT)["model_task"] == "embedding"
    shutil.copy(release / "modules.json", source)
    shutil.copytree(release / "1_Pooling", source / "1_Pooling", copy_function=shutil.copyfile)
    (source / "1_Pooling").chmod(0o755)
    with pytest.raises(refold.RefoldError, match=r"pools by mean(.|\n)*--accept pooling"):
        refold.convert(source, tmp_path / "out", to="mlc")
