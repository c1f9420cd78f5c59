"""PEFT models that trainers saved in pieces, as an adapter or merged."""

import shutil

import pytest

import refold
from tests.layouts.trainers.savers import students
from tests.support import adapters, models
from tests.support.models import assert_same_bits, torch


def factors_of(state):
    return {name.replace(".default", ""): t for name, t in state.items() if "lora_" in name}


def peft_model(state):
    model = students.with_lora(students.llama())
    model.load_state_dict(state)
    return model.eval()


@pytest.mark.parametrize("job", ["zero3-lora", "verl-lora"])
def test_ranks_give_the_adapter_or_the_merged_model(saved, expected, tmp_path, job):
    refold.convert(saved / job, tmp_path / "lora", to="peft")
    assert_same_bits(adapters.tensors(tmp_path / "lora"), factors_of(expected(job)))
    assert adapters.config_of(tmp_path / "lora")["lora_alpha"] == students.LORA["lora_alpha"]
    refold.convert(saved / job, tmp_path / "merged")
    merged = peft_model(expected(job)).merge_and_unload().state_dict()
    torch.testing.assert_close(models.tensors(tmp_path / "merged"), dict(merged))


@pytest.mark.parametrize("job", ["distcp-peft", "distcp-adapter"])
def test_a_distributed_checkpoint_gives_the_adapter_or_the_merged_model(saved, tmp_path, job):
    run, adapter = shutil.copytree(saved / job, tmp_path / "run"), saved / f"{job}-adapter"
    shutil.copy(adapter / adapters.CONFIG, run)
    students.llama().save_pretrained(base := tmp_path / "base")
    refold.convert(run, tmp_path / "lora", to="peft")
    assert_same_bits(adapters.tensors(tmp_path / "lora"), adapters.tensors(adapter))
    merged = dict(adapters.loaded(base, adapter).merge_and_unload().state_dict())
    refold.convert(base, tmp_path / "with", lora=run)
    torch.testing.assert_close(models.tensors(tmp_path / "with"), merged)
    if job == "distcp-peft":
        refold.convert(run, tmp_path / "alone", base=base / "config.json")
        torch.testing.assert_close(models.tensors(tmp_path / "alone"), merged)
