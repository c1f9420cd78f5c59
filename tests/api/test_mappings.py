"""A mapping of tensors as a source. What transformers saves of the same model is the judge."""

import errno
import weakref
from collections import Counter
from collections.abc import Mapping

import numpy as np
import pytest

import refold
from refold.write import plan
from tests.families import tiny
from tests.support import adapters, llama_cpp, models, oracles
from tests.support.files import contents
from tests.support.models import torch
from tests.write.test_resume import failing_after

UP, NORM = "model.layers.1.mlp.up_proj.weight", "model.norm.weight"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("mappings") / "model")


def trained(folder, dtype=torch.bfloat16):
    return tiny.randomized(models.load(folder), seed=1).to(dtype)


class Making(Mapping):
    """Makes each value when it is asked for, as a gather from other ranks would."""

    def __init__(self, state):
        self.state, self.asked, self.exported = state, Counter(), Counter()
        self.alive, self.most_alive = weakref.WeakSet(), 0

    def __getitem__(self, name):
        self.asked[name] += 1
        return OnlyDlpack(self.state[name], lambda: self.export(name))

    def export(self, name):
        self.exported[name] += 1
        values = self.state[name].view(torch.int16).numpy().copy().view(Tracked)
        self.alive.add(values)
        self.most_alive = max(self.most_alive, len(self.alive))
        return torch.from_numpy(values).view(torch.bfloat16)

    def __iter__(self):
        return iter(self.state)

    def __len__(self):
        return len(self.state)


class Tracked(np.ndarray):
    __hash__, __eq__ = object.__hash__, object.__eq__


class OnlyDlpack:
    def __init__(self, like, export):
        self.shape, self.dtype, self.export = like.shape, like.dtype, export

    def __dlpack__(self, **options):
        return self.export().__dlpack__(**options)

    def __dlpack_device__(self):
        return 1, 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe", "gpt2"])
def test_a_state_dict_gives_what_transformers_saves(tmp_path, family, dtype):
    folder = tiny.save(family, tmp_path / "base")
    model = trained(folder, dtype)
    report = refold.convert(model.state_dict(), tmp_path / "out", base=folder, verify=True)
    assert (report.verified, report.warnings) == ("identical", [])
    model.save_pretrained(tmp_path / "saved")
    models.assert_same_bits(models.tensors(tmp_path / "out"), models.tensors(tmp_path / "saved"))
    assert torch.equal(models.logits(tmp_path / "out"), models.logits(tmp_path / "saved"))
    assert (tmp_path / "out/tokenizer.json").exists()


@pytest.mark.parametrize(
    "options", [{"to": "gguf", "quant": "q4_k_m"}, {"to": "megatron", "tp": 2}], ids=str
)
def test_other_layouts_get_the_bytes_that_a_folder_gives(base, tmp_path, options):
    refold.convert(models.tensors(base), tmp_path / "live", base=base, **options)
    refold.convert(base, tmp_path / "stored", **options)
    if options["to"] == "gguf":
        llama_cpp.assert_same_tensors(tmp_path / "live/model.gguf", tmp_path / "stored/model.gguf")
    else:
        assert contents(tmp_path / "live") == contents(tmp_path / "stored")


def test_live_parameters_are_compared_with_a_file(base, tmp_path):
    model = models.load(base).bfloat16()
    refold.convert(base, gguf := tmp_path / "model.gguf")
    live = dict(torch.compile(torch.nn.Sequential(model)[0], backend="eager").named_parameters())
    assert refold.diff(live, gguf, base=base).verdict == "identical"
    model.get_parameter(UP).data[3, 5] += 1
    report = refold.diff(gguf, live, base=base)
    assert [mismatch["name"] for mismatch in report.mismatches] == [UP]


def test_any_array_may_be_a_value(tmp_path):
    mx = oracles.module("mlx.core")
    wide = torch.arange(48.0).reshape(6, 8)
    given = {
        "turned": wide.bfloat16().T,
        "strided": wide.reshape(2, 3, 8).permute(2, 0, 1)[1::2],
        "fp8": wide.to(torch.float8_e4m3fn),
        "scalar": torch.tensor(7),
        "flags": wide > 9,
        "empty": torch.zeros(0, 3),
    }
    others = {
        "numpy": np.arange(48, dtype=">f4").reshape(6, 8),
        "mlx": mx.arange(48).reshape(6, 8).astype(mx.bfloat16),
        "linear._extra_state": None,
    }
    mx.eval(others["mlx"])
    refold.convert(given | others, tmp_path / "model.safetensors")
    models.assert_same_bits(
        models.tensors(tmp_path), given | {"numpy": wide, "mlx": wide.bfloat16()}
    )


@pytest.mark.parametrize("options", [{}, {"to": "gguf"}, {"to": "megatron", "tp": 2}], ids=str)
def test_each_value_is_taken_once_and_let_go(base, tmp_path, monkeypatch, options):
    monkeypatch.setattr(plan, "TILE_BYTES", 2**14)
    source = Making(models.tensors(base))
    refold.convert(source, tmp_path / "out", base=base, dry_run=True, **options)
    assert not source.exported
    refold.convert(source, tmp_path / "out", base=base, threads=1, **options)
    assert max(count for name, count in source.exported.items() if "norm" not in name) == 1
    assert source.most_alive <= 3  # q, k and v
    assert refold.diff(base, tmp_path / "out").verdict == "identical"


def test_open_asks_only_for_what_is_read(base):
    source = Making(models.tensors(base))
    weights = refold.open(source, drop="lm_head.*")
    assert not source.asked
    assert torch.equal(torch.from_dlpack(weights[UP]), source.state[UP])
    assert source.asked.keys() == {UP}
    share = refold.open(source, base=base, to="rtp-llm", tp=2, rank=1)
    expected = refold.open(base, to="rtp-llm", tp=2, rank=1)
    assert {n: t.packed.tobytes() for n, t in share.items()} == {
        n: t.packed.tobytes() for n, t in expected.items()
    }


def test_no_work_is_resumed_since_the_weights_may_have_moved(base, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "TILE_BYTES", 2**14)
    state = models.tensors(base)
    with pytest.MonkeyPatch.context() as patch:
        failing_after(patch, 100, OSError(errno.ENOSPC, "No space left on device"))
        with pytest.raises(refold.RefoldError, match="No space"):
            refold.convert(state, tmp_path / "out", base=base)
    for tensor in state.values():
        tensor *= 2
    refold.convert(state, tmp_path / "out", base=base)
    models.assert_same_bits(models.tensors(tmp_path / "out"), state)


def test_a_peft_models_state_dict_is_merged(base, tmp_path):
    tuned = adapters.train(models.load(base), tmp_path / "lora", target_modules=["q_proj"])
    alpha = {"lora_alpha": adapters.config_of(tmp_path / "lora")["lora_alpha"]}
    refold.convert(tuned.state_dict(), tmp_path / "out", base=base, set=alpha)
    adapters.assert_same_logits(models.logits(tmp_path / "out"), models.logits(tuned))


@pytest.mark.parametrize("layout", ["hf", "gguf", "megatron"])
def test_weights_stand_for_their_checkpoint(base, tmp_path, layout):
    refold.convert(base, stored := tmp_path / "stored", to=layout)
    weights = refold.open(stored)
    assert refold.diff(weights, base).verdict == "identical"
    refold.convert(weights, tmp_path / "out")
    models.assert_same_bits(models.tensors(tmp_path / "out"), models.tensors(base))
    with pytest.raises(refold.RefoldError, match="source"):
        refold.convert(weights, stored, force=True)


@pytest.mark.parametrize("options", [{"dtype": "f16", "layers": "1"}, {"quant": "fp8"}], ids=str)
def test_changed_weights_bring_their_config_and_tokenizer(base, tmp_path, options):
    refold.convert(refold.open(base, **options), tmp_path / "out", verify=True)
    refold.convert(base, tmp_path / "expected", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "expected")


def test_lazy_tensors_mix_with_others(base, tmp_path):
    norm = torch.full((256,), 3).bfloat16()
    refold.convert({**refold.open(base), NORM: norm}, tmp_path / "out", base=base)
    models.assert_same_bits(models.tensors(tmp_path / "out"), models.tensors(base) | {NORM: norm})


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)  # as FSDP leaves a parameter between steps
    return tensor


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: {"model": state}, "model: is a dict, and not an array"),
        (lambda state: state | {UP: state[UP].to("meta")}, f"{UP}: its values cannot be read"),
        (lambda state: state | {UP: freed(state[UP])}, f"{UP}: its values cannot be read"),
        (lambda state: {name: torch.zeros(0) for name in state}, "ZeRO-3"),
        (lambda state: state | {3: state[UP]}, "the key 3"),
        (lambda state: state | {UP: np.array(["a"])}, "no checkpoint stores"),
        (lambda _: {}, "holds no tensors"),
    ],
)
def test_what_holds_no_weights_is_refused(base, tmp_path, change, cause):
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(change(models.tensors(base)), tmp_path / "out", base=base)
    assert not (tmp_path / "out").exists()


def test_a_share_is_refused(base, tmp_path):
    for options, cause in (({"tp": 2, "rank": 0}, "one rank's share"), ({}, 'to="hf"')):
        with pytest.raises(refold.RefoldError, match=cause):
            refold.convert(refold.open(base, to="meta", **options), tmp_path / "out")
    distributed = oracles.module("torch.distributed")
    sharding = oracles.module("torch.distributed.fsdp")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(refold.RefoldError, match="is a DTensor"):
            refold.diff(sharding.fully_shard(models.load(base)).state_dict(), base)
    finally:
        distributed.destroy_process_group()
