"""What Lightning and torch's HuggingFaceStorageWriter saved on two processes."""

import os
import shutil

import pytest

import refold
from tests.support import models
from tests.support.models import assert_same_bits, tensors, torch

SHARD = "shard-{:05d}-model-{:05d}-of-00002.safetensors"


def test_lightning_gives_the_model_that_its_module_holds(saved, expected, tmp_path):
    [checkpoint] = (saved / "lightning/checkpoints").iterdir()
    refold.convert(checkpoint, tmp_path / "hf", base=saved / "zero1/config.json")
    assert_same_bits(tensors(tmp_path / "hf"), expected("lightning"))


class Harm:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_what_lightning_pickled_never_runs_and_is_never_a_weight(tmp_path):
    harm, weights = Harm(tmp_path / "ran"), {"net.a.weight": torch.ones(2)}
    state = {"pytorch-lightning_version": "2.0", "state_dict": weights, "hyper_parameters": harm}
    torch.save(state, tmp_path / "a.ckpt")
    assert list(refold.open(tmp_path / "a.ckpt")) == ["a.weight"]
    torch.save(state | {"state_dict": weights | {"net.b.weight": harm}}, tmp_path / "b.ckpt")
    with pytest.raises(refold.RefoldError, match="is code, not weights"):
        refold.open(tmp_path / "b.ckpt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("part", ["", SHARD.format(2, 1)])
def test_unconsolidated_shards_give_what_torch_consolidates(saved, expected, tmp_path, part):
    report = refold.convert(saved / "hf-shards" / part, tmp_path / "hf")
    assert_same_bits(tensors(tmp_path / "hf"), expected("hf-shards"))
    assert not any("ranks" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("shard-00001-*", "rank 0 of 2 is missing"),
        ("shard-00002-*", "rank 1 is missing"),
        (SHARD.format(1, 2), "rank 0 has no"),
        (SHARD.format(2, 2), "rank 1 has no"),
        ("*-model-00002-*", "model-00002-of-00002 is missing"),
    ],
)
def test_a_missing_shard_is_named(saved, tmp_path, lost, message):
    run = shutil.copytree(
        saved / "hf-shards", tmp_path / "run", ignore=shutil.ignore_patterns(lost)
    )
    with pytest.raises(refold.RefoldError, match=message):
        refold.open(run)


def test_without_a_config_the_last_rank_cannot_be_vouched_for(saved, tmp_path):
    run = shutil.copytree(
        saved / "hf-shards", tmp_path / "run", ignore=shutil.ignore_patterns("*.json")
    )
    with pytest.raises(refold.RefoldError, match=r"do not say how many ranks.*--base"):
        refold.convert(run, tmp_path / "hf", dry_run=True)
    refold.convert(run, tmp_path / "hf", base=saved / "hf-shards")
    models.load(tmp_path / "hf")


def test_two_ranks_of_fsdp_start_from_what_refold_wrote(saved, expected):
    source = models.load(saved / "start-fsdp/source").bfloat16()
    models.assert_same_bits(expected("start-fsdp"), source.state_dict())
