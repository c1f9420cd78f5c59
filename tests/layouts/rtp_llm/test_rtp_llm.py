"""`rtp-llm`, judged by a forward pass over its ranks against transformers' logits."""

import json
import shutil
from functools import partial

import numpy as np
import pytest

import refold
from tests.layouts.rtp_llm.rtp_engine import (
    OUT,
    QKV,
    SIZES,
    UNSERVED,
    W1,
    W2,
    W13,
    Engine,
    assert_logits,
    index_of,
    stored_ranks,
)
from tests.support import cli, dialects
from tests.support.models import (
    assert_same_bits,
    config_of,
    logits,
    safetensors_torch,
    save,
    tensors,
    torch,
    transformers,
)

UNGROUPED = {"num_key_value_heads": 8, "rope_theta": 10000.0}
LINEAR = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 3000.0}}
MODELS = [
    ("llama", {}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, **LINEAR}),
    ("mistral", {"sliding_window": None, "num_key_value_heads": 4}),
    ("gemma", {"dtype": "float32", "num_key_value_heads": 1}),
    ("cohere", {"use_qk_norm": True}),
    ("qwen2", {}),
    ("qwen3", {}),
]


@pytest.fixture
def stock(tiny):
    return lambda family="llama", **options: tiny(family, **SIZES | options)


def written(source, folder, tp=1, **options):
    refold.convert(source, folder, to="rtp-llm", accept=UNSERVED, tp=tp, **options)
    return folder


def edit(folder, change):
    """Rewrite every part, and the index, with `change(tensors)`."""
    index, places = index_of(folder), {}
    for part in sorted(folder.glob("*.safetensors")):
        state = change({k: t.clone() for k, t in safetensors_torch.load_file(part).items()})
        save(folder, state, name=part.name)
        places |= dict.fromkeys(state, part.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index | {"weight_map": places}))


@pytest.mark.parametrize(("family", "options"), MODELS)
def test_ranks_compute_the_logits_and_read_back(stock, tmp_path, family, options):
    source = stock(family, **options)
    expected = logits(source)
    for tp, fused in ((1, True), (2, False), (4, True)):
        folder = written(
            source, tmp_path / str(tp), tp, set={"fuse_w13": fused, "enable_fp32_lm_head": tp == 4}
        )
        assert_logits(Engine(folder), expected)
        assert refold.diff(source, folder).verdict == (
            "close" if family == "gemma" else "identical"
        )
        refold.convert(folder, tmp_path / "back", force=True)
        if family != "gemma":
            assert_same_bits(tensors(tmp_path / "back"), tensors(source))
        torch.testing.assert_close(logits(tmp_path / "back"), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("dialect", "family", "options"),
    [
        (partial(dialects.meta, ranks=2, ffn_dim_multiplier=0.25), "llama", {}),
        (dialects.mistral, "mistral", {"sliding_window": None}),
        (dialects.yi, "llama", {}),
        (dialects.baichuan, "llama", UNGROUPED),
        (dialects.internlm, "llama", {**UNGROUPED, "attention_bias": True}),
        (dialects.internlm2, "llama", {}),
    ],
)
def test_a_dialect_goes_in_and_its_own_config_reads_back(stock, tmp_path, dialect, family, options):
    source = stock(family, **options)
    native = dialect(source, tmp_path / "native")
    folder = written(native, tmp_path / "out", 4)
    assert_logits(Engine(folder), logits(source))
    (folder / "config.json").unlink()  # RTP-LLM's converter copies its source's config instead
    for config in native.glob("*.json"):
        shutil.copy(config, folder)
    refold.convert(folder, tmp_path / "back")
    assert_same_bits(tensors(tmp_path / "back"), tensors(source))
    torch.testing.assert_close(logits(tmp_path / "back"), logits(source))


def test_phi3_is_served_as_a_mistral_within_its_window(stock, tmp_path):
    source = stock("phi3", sliding_window=40)
    report = refold.convert(source, tmp_path / "out", to="rtp-llm", tp=2)
    assert report.mended == ["sliding_window"]
    config = config_of(tmp_path / "out")
    assert (config["model_type"], config["max_sequence_length"]) == ("mistral", 40)
    assert_logits(Engine(tmp_path / "out"), logits(source))
    assert refold.diff(source, tmp_path / "out").verdict == "identical"


def test_dynamic_rope_is_turned_off_within_the_context_and_read_back(stock, tmp_path):
    source = stock(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 3000.0})
    refold.convert(source, tmp_path / "out", to="rtp-llm")
    config = config_of(tmp_path / "out")
    assert (config["rope_scaling"], config["max_sequence_length"]) == (None, 256)
    assert_logits(Engine(tmp_path / "out"), logits(source))
    refold.convert(tmp_path / "out", tmp_path / "back")
    long = [list(range(100)) * 3]
    assert torch.equal(logits(tmp_path / "back", long), logits(source, long))


@pytest.mark.parametrize(
    ("family", "heads", "name"), [("llama", 2, "num_key_value_heads"), ("cohere", 4, "rope_theta")]
)
def test_what_the_engine_would_not_serve_is_refused(stock, tmp_path, family, heads, name):
    source = stock(family, num_key_value_heads=heads)
    with pytest.raises(refold.RefoldError, match=f"--accept {name}$"):
        refold.convert(source, tmp_path / "out", to="rtp-llm", tp=4)


def test_the_launch_line_has_a_world_size_that_fits_its_ranks(stock, tmp_path):
    result = cli.run("convert", stock(), tmp_path / "out", "--to", "rtp-llm", "--tp", 2, "--json")
    assert "MODEL_TYPE=llama TP_SIZE=2 EP_SIZE=2 WORLD_SIZE=2 ACT_TYPE=BF16 " in result.stdout


def test_files_shapes_and_types(stock, tmp_path):
    source = stock(attention_bias=True, head_dim=24)
    folder = written(source, tmp_path / "out", 4, max_shard_size="100KB")
    index, parts = index_of(folder), list(folder.glob("*.safetensors"))
    assert index["is_ft_style_weight"] is True
    assert index["__env__params__"] == {
        "TP_SIZE": "4",
        "EP_SIZE": "4",
        "WORLD_SIZE": "4",
        "ACT_TYPE": "BF16",
    }
    assert index["metadata"]["total_size"] == sum(part.stat().st_size for part in parts)
    assert index["weight_map"]["rank_03_00_03.global.embedding"] == (
        "model-03-00-part-00000.safetensors"
    )
    assert (folder / "model-03-00-part-00001.safetensors").exists()
    checked = cli.run("inspect", folder, "--check", "--json")
    assert (checked.status, checked.json["warnings"]) == (0, [])
    assert (folder / "done").read_bytes() == b""
    last = stored_ranks(folder)[3]
    assert {name: tuple(t.shape) for name, t in last.items() if "layers.1" not in name} == {
        "global.embedding": (200, 32),
        "layers.0.pre_layernorm_weights.gamma": (128,),
        f"layers.0.{QKV}.kernel": (128, 96),
        f"layers.0.{QKV}.bias": (1, 96),
        f"layers.0.{OUT}.kernel": (48, 128),
        f"layers.0.{OUT}.bias": (128,),
        "layers.0.post_layernorm_weights.gamma": (128,),
        f"layers.0.{W13}.kernel": (128, 80),
        f"layers.0.{W2}.kernel": (40, 128),
        "global.final_layernorm.gamma": (128,),
        "global.final_layernorm.beta": (128,),
        "global.lm_head": (56, 128),
    }
    assert {t.dtype for t in last.values()} == {torch.bfloat16}
    assert last["global.lm_head"].any(1).tolist() == [True] * 32 + [False] * 24
    config = config_of(folder)
    assert (config["rope_theta"], config["torch_dtype"]) == (3000, "bfloat16")
    assert config["max_sequence_length"] == 256
    assert "rope_parameters" not in config


@pytest.mark.parametrize(("tp", "shape"), [(1, (10, 16)), (4, (1, 48))])
def test_coheres_joined_norm(stock, tmp_path, tp, shape):
    [first, *_] = stored_ranks(written(stock("cohere", use_qk_norm=True), tmp_path / "out", tp))
    assert first["layers.0.self_attention_weights.qk_layernorm.gamma"].shape == shape


def test_gemmas_norms_are_rounded_once_and_reported(stock, tmp_path):
    report = refold.convert(stock("gemma"), tmp_path / "out", to="rtp-llm")
    assert any("Added 1 to norms" in text for text in report.lossy)
    expected = (tensors(stock("gemma"))["model.norm.weight"].float() + 1).bfloat16()
    assert torch.equal(stored_ranks(tmp_path / "out")[0]["global.final_layernorm.gamma"], expected)
    assert refold.diff(stock("gemma"), tmp_path / "out").verdict == "close"


def test_resharding_equals_converting_the_source(stock, tmp_path):
    old = written(stock(), tmp_path / "old", 4, set={"fuse_w13": False})
    assert {t.dtype for t in tensors(old).values()} == {torch.bfloat16}
    assert f"rank_00_00_00.layers.0.{W1}.kernel" in refold.open(old)
    again, direct = written(old, tmp_path / "again", 2), written(stock(), tmp_path / "direct", 2)
    assert_same_bits(tensors(again), tensors(direct))
    assert config_of(again) == config_of(direct)
    assert (
        cli.run("inspect", old / "model-02-00-part-00000.safetensors", "--json").json["ranks"] == 4
    )


def test_a_config_that_refold_would_not_write_is_still_read(stock, tmp_path):
    folder = written(stock(), tmp_path / "out", 2)
    (folder / "config.json").write_text(json.dumps(config_of(folder) | {"rope_theta": 1000.5}))
    assert cli.run("inspect", folder, "--json").json["config"]["rope_theta"] == 1000.5


def test_a_tied_head_stays_tied_through_a_cast(stock, tmp_path):
    source = stock(tie_word_embeddings=True, dtype="float32")
    refold.convert(written(source, tmp_path / "out", 2, dtype="f16"), tmp_path / "back")
    assert_same_bits(tensors(tmp_path / "back"), {k: t.half() for k, t in tensors(source).items()})


def test_baichuan_2_keeps_its_raw_head(stock, tmp_path):
    source = stock(**UNGROUPED, dtype="float32")
    native, normalized = dialects.baichuan(source, tmp_path / "native"), {"normalize_head": True}
    report = refold.convert(native, tmp_path / "out", to="rtp-llm", set=normalized)
    assert any("MODEL_TYPE=baichuan2" in note for note in report.notes)
    state = tensors(source)
    assert torch.equal(stored_ranks(tmp_path / "out")[0]["global.lm_head"], state["lm_head.weight"])
    state["lm_head.weight"] = torch.nn.functional.normalize(state["lm_head.weight"])
    expected = logits(save(tmp_path / "baked", state, config_of(source)))
    assert_logits(Engine(tmp_path / "out"), expected)
    refold.convert(tmp_path / "out", tmp_path / "back")
    torch.testing.assert_close(logits(tmp_path / "back"), expected)


def test_baichuan_13b_gets_the_slopes_of_bloom(stock, tmp_path):
    heads = {"num_attention_heads": 12, "num_key_value_heads": 12, "hidden_size": 96}
    source = stock(**UNGROUPED | heads, num_hidden_layers=40, intermediate_size=8)
    native = dialects.baichuan(source, tmp_path / "native")
    folder = written(native, tmp_path / "out", 2)
    alibi = transformers.models.bloom.modeling_bloom.build_alibi_tensor
    slopes = torch.cat([rank["global.linear_bias_slopes"] for rank in stored_ranks(folder)])
    torch.testing.assert_close(slopes, alibi(torch.ones(1, 2), 12, torch.float32)[:, 0, 1])
    assert config_of(folder)["architectures"] == ["BaichuanForCausalLM"]
    refold.convert(folder, tmp_path / "back", to="baichuan")
    assert_same_bits(tensors(tmp_path / "back"), tensors(native))


@pytest.mark.parametrize(("tp", "fused", "groups"), [(1, True, 8), (2, False, 2), (4, True, 2)])
def test_smoothquant_stays_int8(stock, tmp_path, tp, fused, groups):
    export = dialects.smoothquant(stock(num_key_value_heads=groups), tmp_path / "export")
    refold.convert(export, tmp_path / "decoded", dtype="f32")
    folder = written(export, tmp_path / "out", tp, set={"fuse_w13": fused})
    last = stored_ranks(folder)[-1]
    assert {t.dtype for name, t in last.items() if name.endswith(".kernel")} == {torch.int8}
    assert last[f"layers.1.{W2}.kernel"].shape == (160 // tp, 128)
    assert last[f"layers.1.{W2}.smoother"].shape == (160 // tp,)
    assert (folder / "smoothquant.ini").exists()
    # Beside int8 kernels the engine computes in F16, and casts nothing.
    assert last["global.embedding"].dtype == torch.float16
    refold.convert(folder, tmp_path / "rounded", dtype="f32")
    assert_logits(Engine(folder), logits(tmp_path / "rounded"))
    torch.testing.assert_close(
        logits(tmp_path / "rounded"), logits(tmp_path / "decoded"), atol=0.02, rtol=0
    )
    assert refold.diff(export, folder).verdict == "close"
    again, direct = written(folder, tmp_path / "again", 2), written(export, tmp_path / "direct", 2)
    assert_same_bits(tensors(again), tensors(direct))
    floats = written(export, tmp_path / "floats", tp, dtype="f32")
    assert {t.dtype for t in tensors(floats).values()} == {torch.float32}
    assert not (floats / "smoothquant.ini").exists()
    assert_logits(Engine(floats), logits(tmp_path / "decoded"))


def test_other_forms_that_its_converter_writes(stock, tmp_path):
    """No expert parallelism, data-parallel replicas, and a vocabulary that is not split."""
    whole = tensors(stock())

    def change(state):
        [prefix] = {key.partition(".")[0] for key in state}
        state[f"{prefix}.global.embedding"] = whole["model.embed_tokens.weight"]
        state[f"{prefix}.global.lm_head"] = whole["lm_head.weight"]
        return {f"{key[:8]}{dp:02d}_00{key[13:]}": t for key, t in state.items() for dp in (0, 1)}

    edit(written(stock(), tmp_path / "out", 2), change)
    refold.convert(tmp_path / "out", tmp_path / "back")
    assert_same_bits(tensors(tmp_path / "back"), whole)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("layers.1.pre_layernorm_weights.gamma", lambda t: t + 1, "should hold the same values"),
        (f"layers.0.{QKV}.kernel", lambda t: t.roll(1, 0), "should hold the same values"),
        ("global.final_layernorm.beta", lambda t: t + 1, "beta of rank 1 is not what"),
        (f"layers.0.{W2}.kernel", lambda t: t.T, "has the shape"),
        (f"layers.0.{W2}.kernel", lambda t: t.to(torch.int8), "needs scales"),
        (f"layers.0.{OUT}.kernel", None, "Rank 1 lacks"),
    ],
)
def test_a_damaged_rank_is_refused(stock, tmp_path, name, damage, cause):
    def change(state):
        if (tensor := state.pop(f"rank_01_00_01.{name}", None)) is not None and damage:
            state[f"rank_01_00_01.{name}"] = damage(tensor)
        return state

    edit(written(stock(), tmp_path / "out", 4), change)
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(tmp_path / "out", tmp_path / "back")
    assert not (tmp_path / "back").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: {k: t for k, t in state.items() if "rank_01" not in k}, "a rank is missing"),
        (lambda state: {k[1:]: t for k, t in state.items()}, "starts with its ranks"),
        (
            lambda state: {k: t.to(torch.int8) if "kernel" in k else t for k, t in state.items()},
            "packed for one kind of device",
        ),
    ],
)
def test_a_checkpoint_that_cannot_be_read_is_refused(stock, tmp_path, change, cause):
    edit(written(stock(), tmp_path / "out", 2), change)
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(tmp_path / "out", tmp_path / "back")


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", {"tp": 3}, "3 ranks cannot share"),
        ("llama", {"tp": 4}, "4 ranks cannot share 3 query heads"),
        ("llama", {"set": {"rope_theta": 1000.5}}, "rope_theta is 1000.5"),
        ("llama", {"set": {"hidden_act": "relu"}}, "hidden_act"),
        ("llama", {"set": {"rope_scaling": {"rope_type": "yarn", "factor": 2}}}, "length for yarn"),
        ("llama", {"set": {"fuse_w13": "maybe"}}, "Choose from: true, false"),
        ("qwen2", {"set": LINEAR}, "rope_scaling"),
        ("phi3", {"set": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("gemma2", {}, "cannot hold a gemma2"),
        ("phi", {}, "cannot hold a phi"),
    ],
)
def test_what_the_engine_would_compute_wrongly_is_refused(tiny, tmp_path, family, options, cause):
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(tiny(family), tmp_path / "out", to="rtp-llm", **options)


def test_the_forward_pass_notices_a_plain_slice_of_w13(stock, tmp_path):
    engine = Engine(written(stock(), tmp_path / "out", 2))
    [whole] = Engine(written(stock(), tmp_path / "whole")).ranks
    name = f"layers.0.{W13}.kernel"
    for rank, columns in zip(engine.ranks, np.split(whole[name], 2, 1), strict=True):
        rank[name] = columns
    with pytest.raises(AssertionError):
        assert_logits(engine, logits(stock()))
