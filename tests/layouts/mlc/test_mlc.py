"""`mlc`, judged by TVM's readers and writer, a published index, and transformers."""

import hashlib
import json
import pickle
import shutil

import numpy as np
import pytest

import refold
from refold.containers.mlc_cache import write_cache
from refold.storage.local import LocalFolder
from refold.tensors.leaves import InMemory
from tests.layouts.mlc.mlc_reference import assert_same_arrays, dequantize, parameters, quantize
from tests.support import cli, dialects, oracles
from tests.support.models import (
    assert_same_bits,
    config_of,
    logits,
    save,
    tensors,
    torch,
    transformers,
)
from tests.support.sparse import write_sparse

tvm = oracles.module("tvm")
tvmjs = oracles.module("tvm.contrib.tvmjs")

CHAT, INDEX, OLD_INDEX = "mlc-chat-config.json", "tensor-cache.json", "ndarray-cache.json"
THETA, UNGROUPED = {"rope_theta": 3000.0}, {"num_key_value_heads": 6}
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
MODELS = [
    ("llama", None, "llama", {"rope_parameters": LLAMA_3 | THETA, "head_dim": 24}),
    ("llama", None, "llama", {"tie_word_embeddings": True}),
    ("mistral", None, "mistral", THETA),
    ("qwen2", None, "qwen2", THETA),
    ("qwen3", None, "qwen3", {"attention_bias": True, **THETA}),
    ("gemma", None, "gemma", THETA),
    ("gemma2", None, "gemma2", {}),
    ("phi", None, "phi", THETA),
    ("phi", dialects.phi_msft, "phi-msft", {}),
    ("phi", dialects.mixformer, "phi-msft", {}),
    ("phi3", None, "phi3", {"sliding_window": 5, **THETA}),
    ("phi3", None, "phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 8}),
    ("llama", dialects.internlm, "internlm", {"attention_bias": True, **UNGROUPED}),
    ("llama", dialects.internlm2, "internlm2", THETA),
    ("llama", dialects.baichuan, "baichuan", UNGROUPED),
    ("llama", None, "internlm2", {"attention_bias": True}),
]
SCHEMES = ["q0f16", "q0f32", "q4f16_0", "q4f16_1", "q4f16_2", "q4f32_1", "q4bf16_0", "q3f16_1"]


def written(source, folder, **options):
    refold.convert(source, folder, to="mlc", **options)
    return folder


def python_reader(path):
    loaded, _ = tvmjs.load_tensor_cache(str(path), tvm.cpu())
    return {name: tensor.numpy() for name, tensor in loaded.items()}


def cpp_reader(folder, names):
    tvm.get_global_func("vm.builtin.tensor_cache.clear")()
    tvm.get_global_func("vm.builtin.tensor_cache.load")(str(folder), 1, 0)
    loaded = tvm.get_global_func("vm.builtin.param_array_from_cache_by_name")(list(names))
    return {name: tensor.numpy() for name, tensor in zip(names, loaded, strict=True)}


def tvm_writer(arrays, folder, encoding="f32-to-bf16", metadata=None):
    folder.mkdir()
    options = {"meta_data": metadata or {}, "shard_cap_mb": 1 / 16, "show_progress": False}
    tvmjs.dump_tensor_cache(arrays, str(folder), encode_format=encoding, **options)
    return folder


def change_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


@pytest.mark.parametrize(("family", "dialect", "model_type", "options"), MODELS)
def test_each_model_type(tiny, tmp_path, family, dialect, model_type, options):
    stock = tiny(family, **options)
    source = dialect(stock, tmp_path / "native") if dialect else stock
    uncapped = {"accept": "attn_logit_softcapping"} if family == "gemma2" else {}
    folder, exact = written(source, tmp_path / "out", **uncapped), "gemma" not in family
    chat = config_of(folder, CHAT)
    assert (chat["model_type"], chat["quantization"]) == (model_type, "q0bf16")
    assert_same_arrays(python_reader(folder), parameters(stock, model_type, "q0bf16"))
    assert refold.diff(source, folder).verdict == ("identical" if exact else "close")
    refold.convert(folder, tmp_path / "back")
    torch.testing.assert_close(
        logits(tmp_path / "back"), logits(stock), atol=0 if exact else 0.05, rtol=0
    )
    small = written(source, tmp_path / "small", quant="q4f16_0", **uncapped)
    assert_same_arrays(python_reader(small), parameters(stock, model_type, "q4f16_0"))
    assert refold.diff(source, small).verdict == "close"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_loads_in_tvm_and_decodes(tiny, tmp_path, scheme):
    source = tiny("qwen2")
    folder = written(source, tmp_path / "out", quant=scheme.upper(), max_shard_size="32KiB")
    expected = parameters(source, "qwen2", scheme)
    assert_same_arrays(cpp_reader(folder, expected), expected)
    assert_same_arrays(python_reader(folder / OLD_INDEX), expected)
    assert refold.diff(source, folder).verdict in ("identical", "close")
    refold.convert(folder, tmp_path / "back", dtype="f32")
    name = "model.layers.1.self_attn.o_proj.weight"
    weight = tensors(source)[name].float().numpy()
    if not scheme.startswith("q0"):
        weight = dequantize(*quantize(weight, scheme), 96, scheme).astype(np.float32)
    np.testing.assert_allclose(tensors(tmp_path / "back")[name], weight, atol=3e-8, rtol=0)
    copy = written(folder, tmp_path / "copy")
    assert_same_arrays(python_reader(copy), expected)
    assert config_of(copy, CHAT) == config_of(folder, CHAT)


def test_shards_and_index_are_those_of_tvms_writer(tiny, tmp_path):
    ours = written(tiny("llama"), tmp_path / "ours", quant="q0f16", max_shard_size="64KiB")
    arrays = {
        name: np.asarray(t) for name, t in refold.open(tiny("llama"), to="mlc", dtype="f16").items()
    }
    index = config_of(ours, INDEX)
    theirs = tvm_writer(arrays, tmp_path / "theirs", "raw", index["metadata"])
    assert len(index["records"]) > 3
    for file in theirs.iterdir():
        assert (ours / file.name).read_bytes() == file.read_bytes(), file.name
    assert (ours / OLD_INDEX).read_bytes() == (ours / INDEX).read_bytes()
    for shard in index["records"]:
        assert shard["md5sum"] == hashlib.md5((ours / shard["dataPath"]).read_bytes()).hexdigest()
    size = sum(array.nbytes for array in arrays.values())
    assert index["metadata"] == {"ParamSize": len(arrays), "ParamBytes": size, "BitsPerParam": 16}


@pytest.mark.parametrize("scheme", ["q0f32", "q4f32_1", "q3f16_0"])
def test_reading_what_tvm_writes(tiny, tmp_path, scheme):
    """Its writer cuts float32 to bfloat16, so its own reader says what the values are."""
    source = tiny("llama", dtype="float32")
    theirs = tvm_writer(parameters(source, "llama", scheme), tmp_path / "theirs")
    expected = python_reader(theirs)
    (theirs / INDEX).rename(theirs / OLD_INDEX)
    shutil.copy(written(source, tmp_path / "ours", quant=scheme) / CHAT, theirs)
    assert_same_arrays(
        python_reader(written(theirs / "params_shard_1.bin", tmp_path / "copy")), expected
    )
    assert refold.diff(source, theirs).verdict == "close"


def test_transposing_a_scheme_requantizes_nothing(tiny, tmp_path):
    plain = written(tiny("llama"), tmp_path / "plain", quant="q3f16_1")
    assert not refold.convert(plain, tmp_path / "turned", to="mlc", quant="q3f16_0").lossy
    expected = parameters(tiny("llama"), "llama", "q3f16_0")
    assert_same_arrays(python_reader(tmp_path / "turned"), expected)


def test_a_folder_without_its_config_takes_one_from_the_base(tiny, tmp_path):
    theirs = tvm_writer(parameters(tiny("phi3"), "phi3", "q0f32"), tmp_path / "theirs")
    assert cli.run("inspect", theirs, "--json").json["family"] is None
    refold.convert(theirs, tmp_path / "back", base=tiny("phi3"))
    assert_same_bits(tensors(tmp_path / "back"), tensors(tiny("phi3")))


def published_records(real):
    index = config_of(real / "mlc-phi-3-mini-q4f16_1", OLD_INDEX)
    return index, {r["name"]: r for shard in index["records"] for r in shard["records"]}


def test_a_phi3_plan_matches_the_published_index(real, tmp_path):
    config = config_of(real / "phi-3-mini-merge")
    with torch.device("meta"):
        model = transformers.Phi3ForCausalLM(transformers.Phi3Config(**config))
    (tmp_path / "hf").mkdir()
    shapes = {name: ("BF16", t.shape) for name, t in model.state_dict().items()}
    write_sparse(tmp_path / "hf" / "model.safetensors", shapes)
    shutil.copy(real / "phi-3-mini-merge" / "config.json", tmp_path / "hf")
    plan = refold.convert(
        tmp_path / "hf", tmp_path / "out", to="mlc", quant="q4f16_1", dry_run=True
    )
    types = {"float16": "F16", "uint32": "U32"}
    index, records = published_records(real)
    assert {row["name"]: (list(row["shape"]), row["dtype"]) for row in plan.tensors} == {
        name: (record["shape"], types[record["dtype"]]) for name, record in records.items()
    }
    assert plan.bits_per_weight == pytest.approx(index["metadata"]["BitsPerParam"])


def test_the_published_phi3_folder_is_read(real, tmp_path):
    for file in (real / "mlc-phi-3-mini-q4f16_1").iterdir():
        (tmp_path / file.name).symlink_to(file)
    for shard in published_records(real)[0]["records"]:
        with (tmp_path / shard["dataPath"]).open("wb") as file:
            file.truncate(shard["nbytes"])
    summary = cli.run("inspect", tmp_path, "--json").json
    assert (summary["layout"], summary["family"]) == ("mlc", "phi3")
    assert (summary["parameters"], len(summary["tensors"])) == (3_821_079_552, 325)


@pytest.mark.parametrize("quant", [None, "q4f16_1"])
def test_from_gguf_in_one_step_equals_the_route_through_hf(tiny, smollm, tmp_path, quant):
    source = shutil.copytree(tiny("llama", vocab_size=49152, hidden_size=192), tmp_path / "source")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm / name, source)
    refold.convert(source, tmp_path / "model.gguf", quant=None if quant else "q8_0")
    refold.convert(tmp_path / "model.gguf", tmp_path / "hf")
    direct = written(tmp_path / "model.gguf", tmp_path / "direct", quant=quant)
    routed = written(tmp_path / "hf", tmp_path / "routed", quant=quant)
    assert_same_arrays(python_reader(direct), python_reader(routed))
    assert config_of(direct, CHAT) == config_of(routed, CHAT)
    assert "tokenizer.json" in config_of(direct, CHAT)["tokenizer_files"]


def test_a_mistral_stores_its_tied_head_and_reads_back_tied(tiny, tmp_path):
    source = tiny("mistral", tie_word_embeddings=True)
    assert "lm_head.weight" in python_reader(written(source, tmp_path / "out"))
    refold.convert(tmp_path / "out", tmp_path / "back")
    assert_same_bits(tensors(tmp_path / "back"), tensors(source))


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", {"set": {"rope_scaling": {"rope_type": "linear", "factor": 2}}}, "rope_scaling"),
        ("llama", {"set": {"hidden_act": "relu"}}, "hidden_act"),
        ("llama", {"set": {"conv_template": "klingon"}}, "Choose from"),
        ("llama", {"quant": "q4f16_1", "dtype": "bf16"}, "Leave out --dtype"),
        ("llama", {"quant": "q4_k_m"}, "not a type of the mlc layout"),
        ("cohere", {}, "cannot hold a cohere"),
        ("gpt_oss", {}, "cannot hold a gpt_oss"),
    ],
)
def test_what_mlc_would_compute_wrongly_is_refused(tiny, tmp_path, family, options, cause):
    with pytest.raises(refold.RefoldError, match=cause):
        written(tiny(family), tmp_path / "out", **options)


def test_an_overflow_of_float16_is_counted(tiny, tmp_path):
    state = tensors(tiny("llama"))
    state["model.norm.weight"] = torch.full((96,), 1e6, dtype=torch.bfloat16)
    source = save(tmp_path / "large", state, config_of(tiny("llama")))
    report = refold.convert(source, tmp_path / "out", to="mlc", quant="q0f16", accept="overflow")
    assert report.overflows == 96


def test_check_finds_one_flipped_bit_by_its_checksum(tiny, tmp_path):
    folder = written(tiny("llama"), tmp_path / "out", quant="q4f16_1", verify=True)
    assert cli.run("inspect", folder, "--check").status == 0
    data = bytearray((folder / "params_shard_0.bin").read_bytes())
    data[100] ^= 1
    (folder / "params_shard_0.bin").write_bytes(data)
    checked = cli.run("inspect", folder, "--check", "--json")
    assert checked.status == 1
    assert "params_shard_0.bin" in checked.stdout


def test_a_plan_survives_pickling_for_other_processes(tmp_path):
    values = np.arange(6, dtype=np.float16)
    shard, index, _ = pickle.loads(pickle.dumps(write_cache({"x": InMemory(values)}, {}, None)))
    (tmp_path / shard.name).write_bytes(values.tobytes())
    [(_, text)] = index.patch(LocalFolder(tmp_path), [])
    assert text.decode() == hashlib.md5(values.tobytes()).hexdigest()


def _first(**fields):
    return lambda index: index["records"][0]["records"][0].update(fields)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        (INDEX, lambda index: index.update(records=None), "no list of shards"),
        (INDEX, lambda index: index["records"][0].update(nbytes=5), "truncated or damaged"),
        (INDEX, lambda index: index["records"][0].update(dataPath="../x.bin"), "leads outside"),
        (INDEX, lambda index: index["records"].append(index["records"][0]), "twice"),
        (INDEX, lambda index: index["records"][0]["records"].pop(0), "lacks"),
        (INDEX, _first(byteOffset=4), "overlap"),
        (INDEX, _first(byteOffset=-4), "truncated or damaged"),
        (INDEX, _first(shape=[2**40, 2**40]), "shape is damaged"),
        (INDEX, _first(shape=[200, 13]), "do not fit"),
        (INDEX, _first(dtype="int4"), "cannot read"),
        (INDEX, _first(name=None), "lacks its name"),
        (CHAT, lambda chat: chat.update(quantization="q4f16_0"), "q4f16_0 and the config imply"),
        (CHAT, lambda chat: chat.update(quantization="q4f16_ft"), "does not know MLC's"),
        (CHAT, lambda chat: chat.update(model_type="gpt2"), "does not know the architecture"),
        (CHAT, lambda chat: chat.update(model_config=[]), "has no model_config"),
        (CHAT, lambda chat: chat["model_config"].pop("hidden_size"), "lacks hidden_size"),
    ],
)
def test_a_damaged_folder_is_refused(tiny, tmp_path, file, change, cause):
    change_json(written(tiny("llama"), tmp_path / "out", quant="q4f16_1") / file, change)
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(tmp_path / "out", tmp_path / "back")
