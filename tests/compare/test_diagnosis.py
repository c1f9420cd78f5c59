"""Each mistake is found and named, and nothing else is accused."""

import numpy as np
import pytest

import refold
from tests.compare import faults
from tests.compare.faults import kinds, name, random_llama, save
from tests.support import cli, oracles


def assert_named(report, expected):
    assert report.verdict == "different"
    assert kinds(report) == {key: kind for key, (kind, _) in expected.items()}
    for mismatch in report.mismatches:
        assert expected[mismatch["name"]][1] in mismatch["detail"], mismatch
    assert (report.only_in_a, report.only_in_b, report.config) == ([], [], [])


@pytest.fixture(scope="module")
def broken_smollm(smollm, tmp_path_factory):
    good, config = faults.load(smollm)
    tensors, expected = faults.with_every_fault(good, config)
    return save(tmp_path_factory.mktemp("broken"), tensors, config), expected


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    good, config = random_llama()
    tensors, expected = faults.with_every_fault(good, config)
    return save(folder / "good", good, config), save(folder / "bad", tensors, config), expected


def test_faults_planted_in_smollm(smollm, broken_smollm):
    assert_named(refold.diff(smollm, broken_smollm[0]), broken_smollm[1])


def test_faults_in_smollm_through_quantization_noise(smollm, broken_smollm, tmp_path):
    quantized = tmp_path / "smollm.gguf"
    assert refold.convert(smollm, quantized, quant="q4_k_m", verify=True).verified == "close"
    assert_named(refold.diff(quantized, broken_smollm[0]), broken_smollm[1])


@pytest.mark.parametrize(
    "options", [{"to": "meta", "tp": 2}, {"to": "gguf", "quant": "q4_k_s"}, {"dtype": "f16"}]
)
def test_faults_against_another_layout(llama, options, tmp_path):
    good, bad, expected = llama
    refold.convert(good, tmp_path / "out", **options)
    assert_named(refold.diff(tmp_path / "out", bad), expected)


def test_kinds_do_not_depend_on_which_side_is_wrong(llama):
    good, bad, expected = llama
    assert kinds(refold.diff(bad, good)) == {key: kind for key, (kind, _) in expected.items()}


def test_faults_that_were_quantized_afterwards(llama, tmp_path):
    good, bad, expected = llama
    tensors, config = faults.load(bad)
    unwritable = [name(12, "up"), name(13, "down"), name(15, "v")]
    tensors |= {key: value for key, value in faults.load(good)[0].items() if key in unwritable}
    refold.convert(save(tmp_path / "bad", tensors, config), tmp_path / "b.gguf", quant="q4_k_s")
    remaining = {key: value for key, value in expected.items() if key not in unwritable}
    assert_named(refold.diff(good, tmp_path / "b.gguf"), remaining)


def test_faults_in_biases(tmp_path):
    good, config = random_llama(num_hidden_layers=3, attention_bias=True)
    fused = [name(1, role, "bias") for role in "qkv"]
    bad = good | dict(zip(fused, faults.missplit([good[key] for key in fused], 2), strict=True))
    bad[name(0, "k", "bias")] = faults.interleaved(good[name(0, "k", "bias")], 2)
    bad[name(2, "o", "bias")] = good[name(2, "o", "bias")][::-1]
    bad[name(2, "norm")] = random_llama(seed=1, num_hidden_layers=3)[0][name(2, "norm")]
    expected = dict.fromkeys(fused, ("row-order", "2 groups"))
    expected[name(0, "k", "bias")] = ("rotary-order", "")
    expected[name(2, "o", "bias")] = ("row-order", "")
    expected[name(2, "norm")] = ("values", "")
    report = refold.diff(save(tmp_path / "a", good, config), save(tmp_path / "b", bad, config))
    assert_named(report, expected)


def test_an_unknown_architecture_is_diagnosed_by_name(tmp_path):
    random = np.random.default_rng(0)
    good = {key: random.normal(size=(96, 40)).astype(np.float32) for key in "qtfxyg"}
    bad = good | {"q": faults.interleaved(good["q"], 6), "t": good["t"].T, "g": good["g"][:9]}
    bad |= {"x": good["y"], "y": good["x"]}
    bad["f"] = np.concatenate(faults.missplit(np.split(good["f"], 2), 4))
    assert kinds(refold.diff(save(tmp_path / "a", good), save(tmp_path / "b", bad))) == {
        "q": "rotary-order",
        "t": "transposed",
        "g": "shape",
        "x": "swapped",
        "y": "swapped",
        "f": "row-order",
    }


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_swapped_experts_are_named_inside_a_fused_tensor(tiny, family, tmp_path):
    refold.convert(tiny(family), tmp_path / "fused", experts="fused")
    tensors, config = faults.load(tmp_path / "fused")
    down = tensors["model.layers.1.mlp.experts.down_proj"]
    down[[2, 11]] = down[[11, 2]]
    report = refold.diff(tiny(family), save(tmp_path / "bad", tensors, config))
    first, second = report.mismatches
    assert "layers.1." in first["name"] and "experts.2." in first["name"]
    assert (first["kind"], first["group"], first["other"]) == ("swapped", "experts", second["name"])
    assert "experts.11." in second["name"] and second["other"] == first["name"]


def test_a_role_that_transformers_fuses_is_named(tiny, tmp_path):
    tensors, config = faults.load(tiny("phi3"))
    key = "model.layers.1.self_attn.qkv_proj.weight"
    tensors[key][96:128] = faults.interleaved(tensors[key][96:128], 2)
    bad = save(tmp_path, tensors, config)
    assert kinds(refold.diff(tiny("phi3"), bad)) == {f"{key} (k)": "rotary-order"}
    assert refold.diff(tiny("phi3"), bad, only=key).tensors == 3


def test_the_terminal_report_folds_layers(llama, tmp_path):
    tensors, config = faults.load(llama[0])
    for layer in range(30):
        tensors[name(layer, "k")] = faults.interleaved(tensors[name(layer, "k")], 2)
    for layer in (3, 4, 9):
        gate, up = name(layer, "gate"), name(layer, "up")
        tensors[gate], tensors[up] = tensors[up], tensors[gate]
    result = cli.run("diff", llama[0], save(tmp_path, tensors, config))
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.status == 1 and len(lines) <= 20
    assert lines[0].startswith("different: 36 of 273 tensors")
    assert lines[1].startswith("layers 0-29, k_proj: rotary order")
    assert "layers 3-4, 9, gate_proj: swapped with up_proj" in lines
    assert f"k_proj {'X' * 30}" in lines and f"up_proj ...XX....X{'.' * 20}" in lines


def test_a_gguf_that_lacks_a_tensor_and_was_not_permuted(tmp_path):
    """What a hand-written converter makes, here with gguf-py's writer."""
    gguf = oracles.module("gguf")
    tensors, config = random_llama(np.float32, num_hidden_layers=1)
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_block_count(1)
    writer.add_context_length(512)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(512)
    writer.add_head_count(8)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(10000.0)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for key in tensors.keys() - {name(0, "up")}:
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), tensors[key])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    report = refold.diff(save(tmp_path / "hf", tensors, config), tmp_path / "model.gguf")
    assert kinds(report) == dict.fromkeys([name(0, "q"), name(0, "k")], "rotary-order")
    assert report.only_in_a == [name(0, "up")]
    assert report.config == [{"key": "rope_theta", "a": 50000.0, "b": 10000.0}]


def trained(tensors, share):
    """Move each matrix by this share of its size, and some rows far more than others."""
    random = np.random.default_rng(1)

    def move(values):
        noise = random.normal(size=values.shape) * random.lognormal(0, 0.4, (len(values), 1))
        return (values + noise * (share * values.astype("f4").std() / noise.std())).astype(
            values.dtype
        )

    return {key: move(values) if values.ndim == 2 else values for key, values in tensors.items()}


@pytest.mark.parametrize("real_weights", [False, True])
def test_an_exporters_mistakes_show_in_a_fine_tune(real_weights, request, llama, tmp_path):
    good, config = faults.load(request.getfixturevalue("smollm") if real_weights else llama[0])
    later = tuple(f"model.layers.{layer}." for layer in range(7, config["num_hidden_layers"]))
    good = {key: values for key, values in good.items() if not key.startswith(later)}
    config |= {"num_hidden_layers": 7}
    base, tuned = save(tmp_path / "base", good, config), trained(good, 0.1)
    groups, broken, expected = config["num_key_value_heads"], dict(tuned), {}

    def plant(layer, roles, change, kind):
        names = [name(layer, role) for role in roles.split()]
        broken.update(zip(names, change(*(tuned[each] for each in names)), strict=True))
        expected.update(dict.fromkeys(names, kind))

    plant(0, "gate up", lambda gate, up: (up, gate), "swapped")
    plant(1, "k", lambda k: [faults.interleaved(k, groups)], "rotary-order")
    plant(2, "q k v", lambda *w: faults.missplit(w, groups), "row-order")
    plant(3, "gate up", lambda *w: faults.missplit(w, len(w[0])), "row-order")
    plant(4, "down", lambda w: [np.roll(w, w.shape[1] // 2, axis=1)], "row-order")
    plant(5, "up", lambda w: [w.T.reshape(w.shape)], "transposed")
    plant(6, "down", lambda w: [tuned[name(5, "down")]], "swapped")
    found = kinds(refold.diff(base, save(tmp_path / "broken", broken, config)))
    assert {key: kind for key, kind in found.items() if kind != "values"} == expected


@pytest.mark.parametrize("share", [0, 0.1])
def test_a_ranks_share_that_was_stored_twice(tmp_path, share):
    good, config = random_llama(num_hidden_layers=1)
    broken = trained(good, share)
    o, up = (broken[name(0, role)] for role in ("o", "up"))
    o[:, o.shape[1] // 2 :] = o[:, : o.shape[1] // 2]
    up[-len(up) // 4 :] = up[len(up) // 4 : len(up) // 2]
    sides = save(tmp_path / "good", good, config), save(tmp_path / "broken", broken, config)
    for side, order in (("B", sides), ("A", sides[::-1])):
        details = {each["name"]: each["detail"] for each in refold.diff(*order).mismatches}
        assert f"in {side}, the columns of rank 1 of 2 repeat rank 0's" in details[name(0, "o")]
        assert f"in {side}, the rows of rank 3 of 4 repeat rank 1's" in details[name(0, "up")]
