"""Every family goes to GGUF and back to `hf`, and vLLM runs the result."""

import pytest

import refold
from refold.catalog import all_families
from tests.families import tiny
from tests.support import models
from tests.support.models import torch
from tests.vllm_judge import families
from tests.vllm_judge.engine import VllmError

pytestmark = pytest.mark.slow
BOUND = 0.001

JUDGED = sorted(all_families().keys() - families.NOT_RUN.keys())


@pytest.mark.parametrize("name", JUDGED)
def test_vllm_runs_what_comes_back_from_gguf(vllm, tmp_path, name):
    source, back = families.save(name, tmp_path / "hf"), tmp_path / "back"
    refold.convert(source, tmp_path / "model.gguf")
    refold.convert(tmp_path / "model.gguf", back)
    assert families.UNSEEN_KEYS.get(name, {}).items() <= models.config_of(back).items()
    options = families.options_for(name)
    actual = vllm.run(back, **options)
    if name in families.AS_THE_SOURCE:
        assert torch.equal(actual, vllm.run(source, **options))
    elif name not in families.ONLY_LOADS:
        assert tiny.error(actual, families.in_transformers(name, source)) < BOUND


def test_the_judge_sees_a_wrong_fact_and_a_missing_tensor(vllm, tmp_path):
    source = families.save("llama", tmp_path / "hf")
    refold.convert(source, tmp_path / "other", set={"rope_theta": 500})
    expected = families.in_transformers("llama", source)
    assert tiny.error(vllm.run(tmp_path / "other"), expected) > 10 * BOUND
    tensors = models.tensors(source)
    del tensors["model.layers.1.self_attn.k_proj.weight"]
    lacking = models.save(tmp_path / "lacking", tensors, models.config_of(source))
    with pytest.raises(VllmError, match="without a value"):
        vllm.run(lacking, only_loads=True)
