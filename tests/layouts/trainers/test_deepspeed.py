"""Checkpoints that DeepSpeed saved on two processes, against its `zero_to_fp32`."""

import shutil

import numpy as np
import pytest

import refold
from refold.write import plan
from tests.support import cli, models
from tests.support.files import contents
from tests.support.models import assert_same_bits, tensors, torch

STEP = "global_step2"
OPTIMIZER = "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"
MODULE = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
TIED = ("zero2", "zero3")


def in_f32(state):
    """As the `zero_to_fp32` script writes frozen parameters."""
    return {name: tensor.float() for name, tensor in state.items()}


@pytest.mark.parametrize("job", ["zero1", "zero2", "zero3"])
def test_it_gives_the_weights_of_zero_to_fp32(saved, expected, tmp_path, monkeypatch, job):
    monkeypatch.setattr(plan, "TILE_BYTES", 5000)
    report = refold.convert(saved / job, tmp_path / "hf", verify=True)
    assert_same_bits(tensors(tmp_path / "hf"), in_f32(expected(job, tied=job in TIED)))
    assert report.from_layout == "deepspeed"
    assert sorted(contents(tmp_path / "hf")) == ["config.json", "model.safetensors"]
    models.load(tmp_path / "hf")


def test_without_zero_the_module_is_the_model(saved, expected, tmp_path):
    refold.convert(saved / "zero0", tmp_path / "hf")
    assert_same_bits(tensors(tmp_path / "hf"), expected("zero0"))


def test_stage_1_keeps_the_frozen_parameters_that_zero_to_fp32_loses(saved, expected, tmp_path):
    refold.convert(saved / "zero1-frozen", tmp_path / "hf")
    module = torch.load(saved / "zero1-frozen" / STEP / "mp_rank_00_model_states.pt")["module"]
    assert len(expected("zero1-frozen")) < len(module)
    assert_same_bits(tensors(tmp_path / "hf"), in_f32(module) | expected("zero1-frozen"))


def test_a_cast_reaches_masters_and_frozen_parameters_alike(saved, expected, tmp_path):
    refold.convert(saved / "zero3", tmp_path / "hf", dtype="bf16")
    wanted = {name: tensor.bfloat16() for name, tensor in expected("zero3", tied=True).items()}
    assert_same_bits(tensors(tmp_path / "hf"), wanted)


def test_a_few_columns_are_read_across_ranks(saved, expected):
    name = "model.layers.1.mlp.up_proj.weight"  # whose middle row two ranks share
    ours = refold.open(saved / "zero3")[name][:, 40:52]
    assert np.array_equal(ours, expected("zero3")[name][:, 40:52].detach().numpy())


@pytest.mark.parametrize(
    "part", ["latest", STEP, f"{STEP}/{MODULE.format(1)}", f"{STEP}/{OPTIMIZER.format(1)}"]
)
def test_any_part_stands_for_the_whole(saved, part):
    assert refold.diff(saved / "zero3" / part, saved / "zero3").verdict == "identical"
    assert cli.run("inspect", saved / "zero3" / part, "--json").json["family"] == "llama"


def test_latest_chooses_the_step(saved, tmp_path):
    run = shutil.copytree(saved / "zero3", tmp_path / "run")
    (run / "latest").write_text("global_step1\n")
    assert refold.diff(run, run / "global_step1", exact=True).verdict == "identical"
    assert refold.diff(run, run / STEP, exact=True).verdict == "different"
    (run / "latest").write_text("global_step3")
    with pytest.raises(refold.RefoldError, match="points to 'global_step3', which is missing"):
        refold.open(run)


@pytest.mark.parametrize(
    ("job", "file", "message"),
    [
        ("zero3", OPTIMIZER.format(1), "rank 1 of 2 is missing"),
        ("zero3", OPTIMIZER.format(0), "rank 0 of 2 is missing"),
        ("zero3", MODULE.format(1), "rank 1 of 2 is missing"),
        ("zero3", MODULE.format(0), "rank 0's model state is missing"),
        ("zero2", OPTIMIZER.format(1), "rank 1 of 2 is missing"),
    ],
)
def test_a_missing_rank_is_named(saved, tmp_path, job, file, message):
    run = shutil.copytree(saved / job, tmp_path / "run")
    (run / STEP / file).unlink()
    with pytest.raises(refold.RefoldError, match=message) as refusal:
        refold.convert(run, tmp_path / "hf")
    assert file in str(refusal.value)
    assert cli.run("inspect", run, "--check").status == 1


@pytest.mark.parametrize("file", [MODULE.format(0), OPTIMIZER.format(0)])
@pytest.mark.parametrize("renamed", [False, True])
def test_one_rank_is_never_a_model(saved, tmp_path, file, renamed):
    alone = shutil.copy(saved / "zero3" / STEP / file, tmp_path / ("model.pt" if renamed else file))
    with pytest.raises(refold.RefoldError, match=r"one rank's file|missing"):
        refold.convert(alone, tmp_path / "hf")
    with pytest.raises(refold.RefoldError, match=r"one rank's file|missing"):
        refold.convert(alone, tmp_path / "hf", from_="hf")


def test_placeholders_saved_as_a_model_point_to_the_masters(saved, expected, tmp_path):
    run = shutil.copytree(saved / "zero3", tmp_path / "run")
    models.save(run, torch.load(run / STEP / MODULE.format(0))["module"])
    with pytest.raises(refold.RefoldError, match=r"placeholders.*--from deepspeed"):
        refold.open(run)
    refold.convert(run, tmp_path / "hf", from_="deepspeed")
    assert_same_bits(tensors(tmp_path / "hf"), in_f32(expected("zero3", tied=True)))


def test_stage_2_without_its_optimizer_gives_the_16_bit_weights_and_says_so(saved, tmp_path):
    run = shutil.copytree(saved / "zero2", tmp_path / "run", ignore=shutil.ignore_patterns("bf16*"))
    report = refold.convert(run, tmp_path / "hf")
    module = torch.load(run / STEP / "mp_rank_00_model_states.pt")["module"]
    del module["lm_head.weight"]
    assert_same_bits(tensors(tmp_path / "hf"), module)
    assert any("F32 master weights" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (f"zero3/global_step1/{MODULE.format(1)}", MODULE.format(1), "of another step"),
        (f"zero3-lora/{STEP}/{OPTIMIZER.format(1)}", OPTIMIZER.format(1), "different checkpoints"),
        (f"zero3/{STEP}/{OPTIMIZER.format(1)}", OPTIMIZER.format(2), "has a file of rank 2"),
        (f"zero3/{STEP}/{MODULE.format(1)}", "mp_rank_01_model_states.pt", "tensor, pipeline"),
    ],
)
def test_a_file_that_does_not_belong_is_refused(saved, tmp_path, source, target, message):
    run = shutil.copytree(saved / "zero3", tmp_path / "run")
    shutil.copy(saved / source, run / STEP / target)
    with pytest.raises(refold.RefoldError, match=message):
        refold.open(run)


def test_force_does_not_replace_a_run(saved, tiny, tmp_path):
    run = shutil.copytree(saved / "zero3", tmp_path / "run")
    before = contents(run)
    result = cli.run("convert", tiny("llama"), run, "--force")
    after = contents(run)
    assert result.status == 2 or all(after[f] == before[f] for f in before if "global_step" in f)
    assert result.status == 0 or after == before


def test_parameters_that_were_excluded_as_frozen_need_the_base(saved, expected, tmp_path):
    run = shutil.copytree(saved / "zero3", tmp_path / "run")
    base = models.save(tmp_path / "base", expected("zero3", tied=True), models.config_of(run))
    (run / "config.json").unlink()
    for rank in range(2):
        state = torch.load(file := run / STEP / MODULE.format(rank), weights_only=False)
        torch.save(state | {"frozen_param_shapes": None}, file)
    with pytest.raises(refold.RefoldError, match=r"no values for model\.layers\.0\.mlp.*--base"):
        refold.convert(run, tmp_path / "hf")
    refold.convert(run, tmp_path / "hf", base=base)
    torch.testing.assert_close(models.logits(tmp_path / "hf"), models.logits(base))
