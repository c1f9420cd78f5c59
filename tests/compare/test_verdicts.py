"""identical, close or different: by values, by facts, and at the edges."""

import shutil

import numpy as np
import pytest

import refold
from tests.compare.faults import BF16, EMBED, HEAD, kinds, name, random_llama, save
from tests.support import cli


@pytest.fixture
def pair(tmp_path):
    """`pair(a, b)` compares two dicts of arrays, or two (tensors, config)."""

    def compare(a, b, **options):
        sides = [side if isinstance(side, tuple) else (side,) for side in (a, b)]
        a, b = (save(tmp_path / label, *side) for label, side in zip("ab", sides, strict=True))
        return refold.diff(a, b, **options)

    return compare


def normal(*shape, size=0.02):
    return (np.random.default_rng(0).normal(size=shape) * size).astype(np.float32)


def small_llama(**changes):
    return random_llama(num_hidden_layers=2, **changes)


def test_equal_values_are_identical_in_any_type(pair):
    values = normal(40, 24).astype(BF16)
    values[0, :4] = np.nan, np.inf, -np.inf, 0.0
    wide = values.astype(np.float32)
    wide[0, 3] = -0.0
    others = {"steps": np.array(7), "empty": np.zeros((0, 3), np.float32)}
    report = pair({"w": values, **others}, {"w": wide, **others})
    assert (report.verdict, report.tensors, report.mismatches) == ("identical", 3, [])


@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize("size", [1e-7, 0.02, 300.0])
def test_rounding_is_close_and_fails_exact(pair, dtype, size):
    values = normal(40, 24, size=size)
    a, b = {"w": values, "same": values}, {"w": values.astype(dtype), "same": values}
    report = pair(a, b)
    assert (report.verdict, report.passed, report.mismatches) == ("close", True, [])
    exact = pair(a, b, exact=True)
    assert (exact.verdict, exact.passed, kinds(exact)) == ("close", False, {"w": "dtype"})


@pytest.mark.parametrize("size", [1e-30, 1e-6, 1e25])
def test_the_bound_is_relative(pair, size):
    values = normal(48, 48, size=size).astype(BF16)
    assert kinds(pair({"w": values}, {"w": values.T})) == {"w": "transposed"}


def test_one_value_cannot_hide_in_a_large_tensor(pair):
    values = normal(1500, 1024)
    changed = values.astype(BF16)
    changed[1400, 1000] += 0.002
    [mismatch] = pair({"w": values}, {"w": changed}).mismatches
    assert mismatch["rel_rms"] < 2**-8  # within what BF16 explains of the whole
    assert mismatch["detail"] == "1 of 1,536,000 differ, first at row 1400, column 1000"


def test_errors_count_the_tiles_that_are_equal_too(pair):
    values = normal(1500, 1024)
    changed = values.copy()
    changed[-1] *= 3
    [mismatch] = pair({"w": values}, {"w": changed}).mismatches
    error = (changed - values).astype(np.float64)
    assert mismatch["max_abs"] == np.abs(error).max()
    assert mismatch["rel_rms"] == pytest.approx(
        np.linalg.norm(error) / np.linalg.norm(values), 1e-3
    )


@pytest.mark.parametrize(
    ("a", "b", "kind"),
    [
        (np.array([2**60, 5]), np.array([2**60 + 1, 5]), "values"),
        (np.array([True, False, True]), np.array([True, False, False]), "values"),
        (np.array([1 + 2j, 4], np.complex64), np.array([2 + 1j, 4], np.complex64), "values"),
        (np.array(1e300), np.array(-1e300), "values"),
        (np.array([1e5, 1], np.float32), np.array([np.inf, 1], np.float16), "non-finite"),
        (np.array([np.inf, 1]), np.array([-np.inf, 1]), "non-finite"),
        (normal(64), normal(64) * np.float32(1.0001), "scaled"),
        (np.ones(64, np.float32), np.full(64, 2, np.float32), "offset"),
        (np.ones(6), np.ones((1, 6)), "shape"),
    ],
)
def test_odd_tensors(tmp_path, a, b, kind):
    result = cli.run(
        "diff", save(tmp_path / "a", {"x": a}), save(tmp_path / "b", {"x": b}), "--json"
    )
    assert [mismatch["kind"] for mismatch in result.json["mismatches"]] == [kind]
    assert result.status == 1 and "NaN," not in result.stdout and "Infinity" not in result.stdout


def test_missing_and_extra_tensors_are_listed(pair):
    tensors, config = small_llama()
    changed = {key: value for key, value in tensors.items() if key != name(1, "up")}
    report = pair((tensors, config), (changed | {"score.weight": normal(2, 256)}, config))
    assert (report.only_in_a, report.only_in_b) == ([name(1, "up")], ["score.weight"])
    assert (report.verdict, report.mismatches) == ("different", [])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"rope_theta": 10000}, [("rope_theta", 50000.0, 10000)]),
        ({"rms_norm_eps": 1e-6}, [("rms_norm_eps", 1e-5, 1e-6)]),
        ({"eos_token_id": 7}, [("eos_token_id", 2, 7)]),
        ({"num_key_value_heads": 4}, [("num_key_value_heads", 2, 4)]),
        (
            {"model_type": "gemma", "head_dim": 32, "hidden_act": "silu"},
            [
                ("model_type", "llama", "gemma"),
                ("embedding_scale", None, "sqrt(hidden_size)"),
                ("norm_offset", None, 1.0),
            ],
        ),
        ({"model_type": "mistral", "sliding_window": 64}, [("sliding_window", None, 64)]),
        ({"model_type": "mistral", "sliding_window": None}, []),
        ({"eos_token_id": [2, 7], "bos_token_id": None, "max_position_embeddings": 99}, []),
    ],
)
def test_facts_that_change_the_maths(pair, change, expected):
    tensors, config = small_llama()
    report = pair((tensors, config), (tensors, config | change))
    assert [tuple(row.values()) for row in report.config] == expected
    assert (report.verdict, report.mismatches) == ("different" if expected else "identical", [])


def test_a_fact_that_one_side_only_guesses_is_not_compared(tmp_path):
    rope = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 8192, "factor": 16.0}
    source = save(tmp_path / "hf", *small_llama(rope_scaling=rope))
    with pytest.raises(refold.RefoldError, match=r"factor is 16\.0 and would be 8\.0"):
        refold.convert(source, tmp_path / "meta", to="meta")
    written = refold.convert(
        source, tmp_path / "meta", to="meta", verify=True, accept="rope_scaling"
    )
    assert written.verified == "close"
    report = refold.diff(source, tmp_path / "meta")
    assert report.verdict == "identical" and "rope_scaling.factor=8" in report.warnings[0]


@pytest.mark.parametrize(
    ("dtype", "verdict"), [(BF16, "identical"), (np.float32, "identical"), (np.float16, "close")]
)
def test_a_tied_head_equals_a_stored_copy(pair, dtype, verdict):
    tied = tensors, config = small_llama(tie_word_embeddings=True)
    untied = tensors | {HEAD: tensors[EMBED].astype(dtype)}, config | {"tie_word_embeddings": False}
    assert pair(tied, untied).verdict == pair(untied, tied).verdict == verdict


def test_a_head_that_was_lost_to_tying(pair):
    tensors, config = small_llama()
    headless = {key: value for key, value in tensors.items() if key != HEAD}
    report = pair((tensors, config), (headless, config | {"tie_word_embeddings": True}))
    assert list(kinds(report)) == [HEAD]
    assert report.config == [{"key": "tie_word_embeddings", "a": False, "b": True}]


def test_a_raw_baichuan_head_equals_a_normalised_one(tmp_path):
    source = save(tmp_path / "llama", *small_llama(num_key_value_heads=8, rope_theta=1e4))
    raw, baked = tmp_path / "raw", tmp_path / "baked"
    refold.convert(source, raw, to="baichuan", set={"normalize_head": True}, verify=True)
    refold.convert(raw, baked, dtype="f16", verify=True)
    assert refold.diff(raw, baked).verdict == "close"
    assert list(kinds(refold.diff(raw, source))) == [HEAD]


def test_the_end_of_text_id_of_a_gguf(smollm, tmp_path):
    source = save(
        tmp_path / "hf", *random_llama(num_hidden_layers=1, vocab_size=49152, eos_token_id=7)
    )
    for file in ("tokenizer.json", "tokenizer_config.json"):  # which say that it is 2
        shutil.copy(smollm / file, source)
    right, wrong = tmp_path / "right.gguf", tmp_path / "wrong.gguf"
    refold.convert(source, right)
    refold.convert(right, wrong, set={"tokenizer.ggml.eos_token_id": 5})
    assert refold.diff(source, right).verdict == "identical"
    assert refold.diff(source, wrong).config[0] == {"key": "eos_token_id", "a": 7, "b": 5}
    assert refold.diff(right, wrong).config[0] == {"key": "eos_token_id", "a": 2, "b": 5}


def test_smoothquant_is_explained(tiny, tmp_path):
    from tests.support import dialects

    report = refold.diff(tiny("llama"), dialects.smoothquant(tiny("llama"), tmp_path / "export"))
    assert (report.verdict, len(report.mismatches)) == ("different", 14)
    assert all("SmoothQuant" in mismatch["detail"] for mismatch in report.mismatches)


def test_a_state_dict_without_a_config_meets_a_known_model(pair):
    tensors, config = small_llama(tie_word_embeddings=True)
    bare = tensors | {HEAD: tensors[EMBED], name(0, "o"): tensors[name(0, "o")].T}
    report = pair((tensors, config), bare)
    assert kinds(report) == {name(0, "o"): "transposed"}
    assert report.only_in_a == report.only_in_b == []


def test_exit_status_and_json(tmp_path):
    values = normal(40, 24)
    a, b = save(tmp_path / "a", {"w": values}), save(tmp_path / "b", {"w": values.astype(BF16)})
    assert cli.run("diff", a, b).status == 0
    assert cli.run("diff", a, tmp_path / "absent").status == 2
    result = cli.run("diff", a, b, "--exact", "--json")
    assert (result.status, result.json) == (1, vars(refold.diff(a, b, exact=True)))
    assert {"name", "group", "kind", "max_abs", "rel_rms"} <= result.json["mismatches"][0].keys()
