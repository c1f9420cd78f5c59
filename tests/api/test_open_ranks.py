"""`refold.open(..., tp=N, rank=r)`: one rank's weights or LoRA tensors, with nothing written."""

import numpy as np
import pytest

import refold
from refold.pipeline.registry import all_layouts
from refold.storage.blob import Blob
from tests.layouts.rtp_llm.rtp_engine import (
    OUT,
    QKV,
    SIZES,
    UNSERVED,
    W1,
    Engine,
    assert_logits,
    own,
)
from tests.support import cli, oracles
from tests.support.models import load, logits, torch

peft = oracles.module("peft")

WITH_RANKS = [each.name for each in all_layouts() if each.kind == "model" and "tp" in each.flags]
WIDE = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 1024}
EVERY_MODULE = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read_into, gather = [], Blob.read_into, Blob.gather

    def counted_read(blob, offset, out):
        counts.append(len(out))
        read_into(blob, offset, out)

    def counted_gather(blob, offsets, width):
        counts.append(len(offsets) * width)
        return gather(blob, offsets, width)

    monkeypatch.setattr(Blob, "read_into", counted_read)
    monkeypatch.setattr(Blob, "gather", counted_gather)
    return counts


def contents(weights):
    arrays = {name: np.asarray(tensor) for name, tensor in weights.items()}
    return {name: (a.dtype, a.shape, a.tobytes()) for name, a in arrays.items()}


def test_the_layouts_with_ranks():
    assert {"rtp-llm", "meta", "megatron"} <= set(WITH_RANKS)


@pytest.mark.parametrize("layout", WITH_RANKS)
def test_a_rank_is_what_convert_writes_and_reads_only_its_share(tiny, tmp_path, bytes_read, layout):
    source = tiny("llama", **WIDE, intermediate_size=384)
    size = (source / "model.safetensors").stat().st_size
    refold.convert(source, tmp_path / "out", to=layout, tp=4)
    shares = []
    for rank in range(4):
        bytes_read.clear()
        weights = refold.open(source, to=layout, tp=4, rank=rank)
        assert sum(bytes_read) < size / 100
        shares.append(contents(weights))
        assert 0.24 * size < sum(bytes_read) < 0.26 * size
        assert shares[-1] == contents(refold.open(tmp_path / "out", rank=rank))
    assert shares[0] != shares[1]
    assert contents(refold.open(tmp_path / "out")) == contents(refold.open(source, to=layout, tp=4))
    with pytest.raises(refold.RefoldError, match="numbered 0 to 3"):
        refold.open(source, to=layout, tp=4, rank=4)


def trained(source, folder, **settings):
    """An adapter with random factors, and the logits that PEFT gives with it."""
    model = peft.get_peft_model(load(source), peft.LoraConfig(r=3, lora_alpha=5, **settings))
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.1)
    model.save_pretrained(folder)
    return logits(model.eval())


@pytest.mark.parametrize(
    ("family", "settings", "fused_rank"),
    [
        ("llama", {"target_modules": EVERY_MODULE}, 9),
        ("llama", {"target_modules": ["q_proj", "v_proj"]}, 9),
        ("llama", {"target_modules": ["k_proj"], "use_rslora": True}, 9),
        ("llama", {"target_modules": EVERY_MODULE, "rank_pattern": {"v_proj": 5}}, 11),
        ("cohere", {"target_modules": EVERY_MODULE}, 9),
        ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}, 3),
    ],
)
def test_runtime_lora_gives_pefts_logits(tiny, tmp_path, family, settings, fused_rank):
    source = tiny(family, **SIZES)
    expected = trained(source, tmp_path / "lora", **settings)
    assert not torch.allclose(expected, logits(source), atol=1e-3)
    for tp in (1, 2, 4):
        refold.convert(source, tmp_path / str(tp), to="rtp-llm", tp=tp, accept=UNSERVED)
        ranks = [
            refold.open(tmp_path / "lora", to="rtp-llm", base=source, tp=tp, rank=rank)
            for rank in range(tp)
        ]
        assert own(ranks[0], 0)[f"layers.1.{QKV}.kernel.lora_A"].shape == (128, fused_rank)
        assert_logits(Engine(tmp_path / str(tp), ranks), expected)


def test_lora_shapes_and_merging(tiny, tmp_path):
    source = tiny("llama", **SIZES)
    expected = trained(source, tmp_path / "lora", target_modules=EVERY_MODULE)
    last = own(refold.open(tmp_path / "lora", to="rtp-llm", base=source, tp=4, rank=3), 3)
    shapes = [
        [last[f"layers.0.{name}.kernel.lora_{factor}"].shape for factor in "AB"]
        for name in (QKV, OUT, W1)
    ]
    assert shapes == [[(128, 9), (9, 64)], [(32, 3), (3, 128)], [(128, 3), (3, 40)]]
    merged = tmp_path / "merged"
    refold.convert(
        source, merged, to="rtp-llm", tp=4, lora=tmp_path / "lora", dtype="f32", accept=UNSERVED
    )
    assert_logits(Engine(merged), expected)
    refused = cli.run(
        "convert", tmp_path / "lora", tmp_path / "x", "--to=rtp-llm", "--base", source
    )
    assert refused.status == 2
    assert "no file format of its own" in " ".join(refused.stderr.split())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"target_modules": ["q_proj"], "use_dora": True}, "DoRA"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["norm"]}, "whole tensors"),
        ({"target_modules": ["embed_tokens"]}, "no place for an update|whole tensors"),
    ],
)
def test_what_the_runtime_cannot_apply_is_refused(tiny, tmp_path, settings, cause):
    trained(tiny("llama"), tmp_path / "lora", **settings)
    with pytest.raises(refold.RefoldError, match=cause):
        refold.open(tmp_path / "lora", to="rtp-llm", base=tiny("llama"), rank=0)
