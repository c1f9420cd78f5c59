"""Quantized values are judged by their own block, which tells a right file from a near one."""

import numpy as np
import pytest

import refold
from tests.compare.faults import BF16, kinds, name, random_llama, save
from tests.support import cli, libggml, oracles

gguf = oracles.module("gguf")
ROUNDING = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
ROUNDING += ["IQ4_NL", "IQ4_XS", "MXFP4"]
WEIGHTS = (np.random.default_rng(0).standard_t(5, (192, 768)) * 0.02).astype(BF16)


def tuned(values, by=0.004):
    wide = values.astype(np.float32)
    return (wide + np.random.default_rng(1).normal(0, by * wide.std(), wide.shape)).astype(BF16)


def by_ggml(path, kind, sources, importance=None):
    writer = gguf.GGUFWriter(path, "unknown")
    for key, values in sources.items():
        blocks = values if values.dtype == np.uint8 else libggml.quantize(kind, values, importance)
        writer.add_tensor(key, blocks, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("kind", ROUNDING)
@pytest.mark.parametrize("spread", [None, 0.0, 1.5], ids=["plain", "flat", "uneven"])
def test_ggmls_own_output_passes_and_a_short_fine_tune_fails(tmp_path, kind, spread):
    importance = None if spread is None else np.random.default_rng(2).lognormal(0, spread, 768)
    quantized = by_ggml(tmp_path / "q.gguf", kind, {"w": WEIGHTS}, importance)
    report = refold.diff(save(tmp_path / "base", {"w": WEIGHTS}), quantized)
    assert (report.evidence, report.quantized_side) == ({"quantized": 1}, "B")
    report = refold.diff(
        quantized,
        save(tmp_path / "tuned", {"w": tuned(WEIGHTS, 0.004 if kind == "Q8_0" else 0.012)}),
    )
    assert f"not the {kind} of B, though within its error" in report.mismatches[0]["detail"]


def test_the_errors_are_those_of_ggufs_own_decoder(tmp_path):
    source = save(tmp_path / "a", {"w": WEIGHTS})
    wide = WEIGHTS.astype(np.float64)
    for kind in ROUNDING:
        report = refold.diff(source, by_ggml(tmp_path / "q.gguf", kind, {"w": WEIGHTS}), exact=True)
        error = (
            gguf.dequantize(libggml.quantize(kind, wide), gguf.GGMLQuantizationType[kind]) - wide
        )
        [mismatch] = report.mismatches
        assert mismatch["max_abs"] == pytest.approx(np.abs(error).max(), 1e-6)
        assert mismatch["rel_rms"] == pytest.approx(
            np.linalg.norm(error) / np.linalg.norm(wide), 1e-4
        )


def scale_largest(values, factor):
    values.flat[np.abs(values).argmax()] *= factor


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "Q4_K", "IQ4_NL"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda w: scale_largest(w, -1),
        lambda w: scale_largest(w, 0.5),
        lambda w: w[50, 64:96].fill(0),
        lambda w: w[9].__imul__(1.15),
    ],
    ids=["flipped outlier", "halved outlier", "lost block", "scaled row"],
)
def test_small_damage_before_quantizing(tmp_path, kind, damage):
    damage(damaged := WEIGHTS.astype(np.float32))
    quantized = by_ggml(tmp_path / "q.gguf", kind, {"w": damaged})
    assert kinds(refold.diff(save(tmp_path / "a", {"w": WEIGHTS}), quantized)) == {"w": "values"}


def test_one_changed_code_is_found_where_it_is(tmp_path):
    blocks = libggml.quantize("Q4_K", WEIGHTS)
    blocks[100, 144 + 16 + 5] ^= 2
    quantized = by_ggml(tmp_path / "q.gguf", "Q4_K", {"w": blocks})
    [mismatch] = refold.diff(save(tmp_path / "a", {"w": WEIGHTS}), quantized).mismatches
    assert "1 of 147,456" in mismatch["detail"] and "row 100, column 261" in mismatch["detail"]


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K", "Q6_K"])
def test_the_usual_detours_raise_no_alarm(tmp_path, kind):
    exact = np.random.default_rng(3).normal(0, 0.02, WEIGHTS.shape).astype(np.float32)
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    given = {"bf16": exact.astype(BF16), "f16": exact.astype(np.float16), "unrounded": exact}
    given["q8_0"] = gguf.dequantize(gguf.quantize(exact, q8_0), q8_0)
    sources = dict.fromkeys(given, exact) | {"unrounded": exact.astype(BF16)}
    report = refold.diff(save(tmp_path / "a", sources), by_ggml(tmp_path / "q.gguf", kind, given))
    assert report.evidence == {"quantized": 4}


def test_two_quantized_files(tmp_path):
    scale_largest(flipped := WEIGHTS.copy(), -1)
    fine, good, bad, weighted = (
        by_ggml(tmp_path / f"{number}.gguf", kind, {"w": values}, *importance)
        for number, (kind, values, *importance) in enumerate(
            [
                ("Q8_0", WEIGHTS),
                ("Q4_0", WEIGHTS),
                ("Q4_0", flipped),
                ("Q4_0", WEIGHTS, np.ones(768)),
            ]
        )
    )
    assert "close: only within the type's error" in cli.run("diff", fine, good).stdout
    assert kinds(refold.diff(fine, bad)) == kinds(refold.diff(good, bad)) == {"w": "values"}
    assert refold.diff(good, weighted).evidence == {"same_type": 1}


def test_one_type_on_both_sides_explains_nothing(tmp_path):
    changed = WEIGHTS.copy()
    changed.view(np.uint16)[3, :7] ^= 1
    sides = ({"w": values, "same": WEIGHTS} for values in (WEIGHTS, changed))
    result = cli.run("diff", *map(save, (tmp_path / "a", tmp_path / "b"), sides))
    assert "close: 7 of 294,912 values differ in the same type" in result.stdout


@pytest.mark.parametrize(
    "options",
    [
        {"to": "gguf", "quant": "q4_k_m"},
        {"to": "codebook", "quant": "q5_0"},
        {"to": "mlc", "quant": "q4f16_1"},
        {"to": "mlc", "quant": "q3f16_1"},
        {"to": "hf", "quant": "fp8"},
    ],
    ids=lambda options: options["quant"],
)
def test_a_fine_tune_is_told_from_its_base_in_each_layout(tmp_path, options):
    tensors, config = random_llama(num_hidden_layers=1)
    base, quantized = save(tmp_path / "base", tensors, config), tmp_path / "quantized"
    refold.convert(base, quantized, verify=True, **options)
    assert "close: B is the quantization of A" in cli.run("diff", base, quantized).stdout
    moved = {key: tuned(tensors[key], 0.01) for key in (name(0, "q"), name(0, "down"))}
    report = refold.diff(save(tmp_path / "tuned", tensors | moved, config), quantized)
    assert kinds(report) == dict.fromkeys(moved, "values")


def int8_release(folder, values, noise):
    """As compressed-tensors stores it. GPTQ adds about a quarter of a step to what it rounds."""
    tensors, config = random_llama(num_hidden_layers=1)
    wide = values.astype(np.float32)
    scales = np.abs(wide).max(axis=1, keepdims=True) / 127
    steps = wide / scales + np.random.default_rng(4).normal(0, noise, wide.shape)
    tensors[name(0, "up")] = steps.round().clip(-127, 127).astype(np.int8)
    tensors[name(0, "up", "weight_scale")] = scales
    weights = {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": True}
    scheme = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    scheme["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return save(folder, tensors, config | {"quantization_config": scheme})


def test_a_quantizer_that_compensates_errors_keeps_the_looser_test(tmp_path):
    tensors, config = random_llama(num_hidden_layers=1)
    source, up = save(tmp_path / "source", tensors, config), tensors[name(0, "up")]
    assert refold.diff(source, int8_release(tmp_path / "rtn", up, 0)).evidence["quantized"] == 1
    report = refold.diff(source, int8_release(tmp_path / "gptq", up, 0.4))
    assert report.passed and report.evidence["within_error"] == 1
    up[7, 7] += 0.002
    assert not refold.diff(source, int8_release(tmp_path / "damaged", up, 0)).passed
