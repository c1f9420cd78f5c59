"""Checkpoints that verl's manager saved on two processes, and larger meshes rank by rank."""

import shutil

import pytest

import refold
from tests.support import models, oracles
from tests.support.models import assert_same_bits, tensors, torch

dist = oracles.module("torch.distributed")
dtensor = oracles.module("torch.distributed.tensor")
debug = oracles.module("torch.distributed.tensor.debug")

ACTOR = "global_step_7/actor"
RANK = "model_world_size_2_rank_{}.pt"


@pytest.mark.parametrize("mesh", ["fsdp2", "replicas", "tp", "fsdp1", "fsdp1-no-mesh"])
def test_the_ranks_give_the_whole_model(saved, expected, tmp_path, mesh):
    report = refold.convert(saved / f"verl-{mesh}", tmp_path / "hf", verify=True)
    assert_same_bits(tensors(tmp_path / "hf"), expected(f"verl-{mesh}", tied=mesh == "fsdp2"))
    assert (report.from_layout, report.family) == ("verl", "llama")


@pytest.mark.parametrize("job", ["verl-fsdp2", "verl-fsdp1"])
def test_in_bf16_it_is_what_verl_merges(saved, tmp_path, job):
    refold.convert(saved / job / ACTOR / RANK.format(1), tmp_path / "hf", dtype="bf16")
    assert_same_bits(tensors(tmp_path / "hf"), tensors(saved / f"{job}-merged"))


def test_entry_chooses_the_critic(saved, tmp_path):
    run = shutil.copytree(saved / "verl-fsdp2", tmp_path / "run")
    shutil.copytree(saved / "verl-fsdp1" / ACTOR, run / "global_step_7/critic")
    for entry, job in ((None, "verl-fsdp2"), ("critic", "verl-fsdp1")):
        refold.convert(run, tmp_path / job, entry=entry)
        assert refold.diff(tmp_path / job, saved / job).verdict == "identical"


@pytest.mark.parametrize("rank", [0, 1])
def test_a_missing_rank_is_named(saved, tmp_path, rank):
    actor = shutil.copytree(saved / "verl-fsdp2" / ACTOR, tmp_path / "actor")
    alone = (actor / RANK.format(rank)).rename(tmp_path / "model.pt")
    with pytest.raises(refold.RefoldError, match=f"rank {rank} of 2 is missing"):
        refold.open(actor / RANK.format(1 - rank))
    with pytest.raises(refold.RefoldError, match="one rank's share"):
        refold.open(alone)


def test_plain_tensors_that_differ_between_ranks_are_refused(tmp_path):
    for rank in range(2):
        torch.save({"a.weight": torch.full((2, 3), rank + 1.0)}, tmp_path / RANK.format(rank))
    with pytest.raises(refold.RefoldError, match=r"a\.weight differs between ranks"):
        refold.open(tmp_path)


@pytest.mark.parametrize(
    "axes", [{"ddp": 2, "fsdp": 3}, {"fsdp": 2, "tp": 2}, {"fsdp": 7}], ids=str
)
def test_larger_meshes(tiny, tmp_path, axes):
    """Each rank in turn joins a process group that sends nothing, and torch cuts its share."""
    store = oracles.module("torch.testing._internal.distributed.fake_pg").FakeStore
    fsdp, parallel = (oracles.module(f"torch.distributed.{m}") for m in ("fsdp", "tensor.parallel"))
    stock, count = tiny("llama", dtype="float32"), torch.Size(axes.values()).numel()
    for rank in range(count):
        dist.init_process_group("fake", rank=rank, world_size=count, store=store())
        try:
            mesh = dtensor.init_device_mesh("cpu", (*axes.values(),), mesh_dim_names=(*axes,))
            model = models.load(stock)
            if "tp" in axes:
                plan = {"model.layers.*.mlp.up_proj": parallel.ColwiseParallel()}
                plan["model.layers.*.mlp.down_proj"] = parallel.RowwiseParallel()
                parallel.parallelize_module(model, mesh["tp"], plan, src_data_rank=None)
            fsdp.fully_shard(model, mesh=mesh["fsdp"] if "tp" in axes else mesh)
            torch.save(model.state_dict(), tmp_path / f"model_world_size_{count}_rank_{rank}.pt")
        finally:
            dist.destroy_process_group()
            debug._clear_sharding_prop_cache()  # which remembers this rank's mesh
    refold.convert(tmp_path, tmp_path / "hf", base=stock)
    assert_same_bits(tensors(tmp_path / "hf"), tensors(stock))


@pytest.mark.parametrize("folder", ["actor", "actor/model"], ids=["early", "current"])
def test_a_megatron_folder_takes_its_config_from_beside_it(tiny, tmp_path, folder):
    from tests.layouts.megatron.naming import megatron_state, stacked
    from tests.layouts.megatron.running import save_distributed

    stock, step = tiny("qwen3"), tmp_path / "global_step_3"
    save_distributed(
        step / folder / "dist_ckpt", stacked(megatron_state(models.make_tiny("qwen3")))
    )
    shutil.copytree(stock, step / folder / "huggingface", ignore=shutil.ignore_patterns("*tensors"))
    assert refold.convert(step, tmp_path / "hf").from_layout == "verl"
    assert_same_bits(tensors(tmp_path / "hf"), tensors(stock))
