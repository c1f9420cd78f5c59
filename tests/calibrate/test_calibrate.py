"""`--calibrate`: what it gains, what it shares, and how it carries on."""

import itertools
import json
import shutil

import numpy as np
import pytest

import refold
from refold.calibrate import calibration, session
from tests.calibrate import judging
from tests.families import tiny
from tests.support import cli, llama_cpp, models, oracles, worker

FEW = {"tokens": 256, "threads": 1}
SMALL = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 16}
UNSEEN = worker.prose(22_000)[20_000:]


def in_llama_cpp(path):
    prompt = UNSEEN[:240]
    return models.torch.tensor(np.array(llama_cpp.logits(path, prompt)[1])).log_softmax(-1)


def in_mlx_lm(folder, ids):
    core, utils = oracles.module("mlx.core"), oracles.module("mlx_lm.utils")
    loaded = utils.load_model(folder)[0]
    loaded.set_dtype(core.float32)
    return models.torch.tensor(np.array(loaded(core.array(ids.numpy()))))


def in_transformers(folder, ids):
    oracles.module("compressed_tensors")
    loaded = models.transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    return judging.logits_of(loaded, ids)


def mean_divergence(p, q):
    p, q = p.log_softmax(-1), q.log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.fixture(scope="module")
def matrix(model, text, tmp_path_factory):
    path = tmp_path_factory.mktemp("matrix") / "imatrix.gguf"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("refold.engines.worker_process._starting", worker.in_a_thread)
        refold.imatrix(model("llama", **SMALL), path, text=text, tokens=2048)
    return path


def test_llama_cpp_finds_it_closer_than_with_a_matrix_in_the_same_types(
    model, text, matrix, tmp_path
):
    source = model("llama", **SMALL)
    refold.convert(source, tmp_path / "f32.gguf", dtype="f32")
    plain = refold.convert(source, tmp_path / "plain.gguf", quant="iq4_nl", imatrix=matrix)
    ours = refold.convert(
        source, tmp_path / "ours.gguf", quant="iq4_nl", calibrate=text, tokens=2048
    )
    assert ours.tensors == plain.tensors and plain.kl is None
    exact, *others = (in_llama_cpp(tmp_path / f"{n}.gguf") for n in ("f32", "plain", "ours"))
    assert mean_divergence(exact, others[1]) < 0.8 * mean_divergence(exact, others[0])


@pytest.mark.parametrize(
    ("options", "engine"),
    [
        ({"to": "mlx", "quant": "q3"}, in_mlx_lm),
        ({"quant": "int4", "set": {"group_size": 64}}, in_transformers),
        pytest.param(
            {"quant": "int8", "set": {"group_size": -1}}, in_transformers, marks=pytest.mark.slow
        ),
    ],
)
def test_other_engines_find_it_closer_too(options, engine, model, text, matrix, tmp_path):
    source = model("llama", **SMALL)
    refold.convert(source, tmp_path / "plain", **options, imatrix=matrix)
    refold.convert(source, tmp_path / "ours", **options, calibrate=text, tokens=2048, verify=True)
    ids = judging.ids_of(source, UNSEEN, 128)[:2]
    exact = judging.logits_of(tiny.load("llama", source), ids)
    plain, ours = (mean_divergence(exact, engine(tmp_path / n, ids)) for n in ("plain", "ours"))
    assert ours < 0.85 * plain
    assert refold.diff(source, tmp_path / "ours").verdict == "close"


def test_the_correction_gains_beyond_feedback(model, text, tmp_path, monkeypatch):
    from refold.engines.worker.correction import Statistics

    def divergence(name):
        options = {"quant": "q4_0", "calibrate": text, "tokens": 2048}
        return refold.convert(model("llama", **SMALL), tmp_path / name, **options).kl

    corrected = divergence("corrected.gguf")
    monkeypatch.setattr(Statistics, "share", lambda *_: 0.0)
    assert corrected < 0.9 * divergence("uncorrected.gguf")


def test_each_output_of_a_set_is_that_of_a_run_of_its_own(model, text, tmp_path):
    source = model("llama", **SMALL, tie_word_embeddings=True)
    both = refold.convert(
        source, tmp_path / "{quant}.gguf", quant="q4_0,q5_1,bf16", calibrate=text, **FEW
    )
    assert both.kl is None and both.outputs[0].kl > both.outputs[1].kl
    refold.convert(source, tmp_path / "plain.gguf", quant="bf16")
    assert (tmp_path / "plain.gguf").read_bytes() == (tmp_path / "BF16.gguf").read_bytes()
    refold.convert(source, tmp_path / "alone.gguf", quant="q5_1", calibrate=text, **FEW)
    assert (tmp_path / "alone.gguf").read_bytes() == (tmp_path / "Q5_1.gguf").read_bytes()


@pytest.mark.parametrize(
    "name",
    ["llama", *(pytest.param(n, marks=pytest.mark.slow) for n in ("gemma4_text", "mixtral"))],
)
def test_an_interrupted_job_carries_on_at_a_layer(name, model, text, tmp_path, monkeypatch):
    """Gemma 4's layers share keys and values, so it runs the finished ones again."""
    source = model(name, **(SMALL if name == "llama" else {}))
    monkeypatch.setattr(calibration, "SECONDS_BETWEEN_SNAPSHOTS", 0)
    round_part, calls = session.Session._round, []

    def convert(path, most=None):
        def counted(*arguments, **details):
            if len(calls) == most:
                raise KeyboardInterrupt
            calls.append(round_part(*arguments, **details))

        calls.clear()
        monkeypatch.setattr(session.Session, "_round", counted)
        return refold.convert(source, tmp_path / path, quant="q4_0", calibrate=text, **FEW)

    whole, needed = convert("whole.gguf"), len(calls)
    with pytest.raises(KeyboardInterrupt):
        convert("model.gguf", most=needed * 3 // 4)
    report = convert("model.gguf")
    assert len(calls) < 0.65 * needed and "Carried on" in " ".join(report.notes)
    assert report.kl == whole.kl
    assert (tmp_path / "model.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.gguf", "whole.gguf"]


def test_work_on_another_text_is_not_carried_on(model, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "SECONDS_BETWEEN_SNAPSHOTS", 0)
    round_part, count = session.Session._round, itertools.count()

    def interrupted_once(*arguments, **details):
        if next(count) == 10:
            raise KeyboardInterrupt
        round_part(*arguments, **details)

    monkeypatch.setattr(session.Session, "_round", interrupted_once)
    options = {"quant": "q4_0", "calibrate": tmp_path / "text", **FEW}
    (tmp_path / "text").write_text(worker.prose(2000), "utf-8")
    with pytest.raises(KeyboardInterrupt):
        refold.convert(model("llama", **SMALL), tmp_path / "model.gguf", **options)
    (tmp_path / "text").write_text(UNSEEN, "utf-8")
    report = refold.convert(model("llama", **SMALL), tmp_path / "model.gguf", **options)
    assert "Carried on" not in " ".join(report.notes)


def test_fit_measures_the_divergence_that_noise_causes(model, text, tmp_path, monkeypatch):
    source, measured, measure = model("llama", **SMALL), {}, calibration.measure_sensitivity
    monkeypatch.setattr(
        calibration, "measure_sensitivity", lambda *a: measured.update(measure(*a)) or measured
    )
    monkeypatch.setattr("refold.quantize.presets.FIT_TYPES", ("q4_0", "q5_0", "q8_0"))
    options = {"calibrate": text, "tokens": 1536}
    report = refold.convert(source, tmp_path / "model.gguf", fit="6.5bpw", **options)
    assert report.bytes <= 6.5 / 8 * report.parameters and report.kl > 0
    ids, exact = judging.ids_of(source, worker.prose(3000), 384), tiny.load("llama", source)
    for name, module in (
        ("token_embd", "model.embed_tokens"),
        ("blk.1.ffn_gate", "model.layers.1.mlp.gate_proj"),
        ("blk.1.ffn_down", "model.layers.1.mlp.down_proj"),
        ("output", "lm_head"),
    ):
        noisy = tiny.load("llama", source)
        weight = noisy.get_submodule(module).weight.data
        weight += 0.005 * models.torch.randn(weight.shape, generator=models.torch.manual_seed(5))
        expected = 0.005**2 * len(weight) * measured[f"{name}.weight"].array().sum()
        assert 0.5 < judging.divergence(exact, noisy, ids) / expected < 2, name


def test_the_command_runs_a_worker_of_its_own(own_process, model, text, tmp_path):
    flags = ("--quant", "q4_0", "--calibrate", text, "--tokens", 256, "--device", "cpu", "--json")
    result = cli.run("convert", model("llama", **SMALL), tmp_path / "model.gguf", *flags)
    assert result.status == 0 and 0 < result.json["kl"] < 0.1
    assert "held back, the KL divergence from the source is" in json.dumps(result.json["notes"])


@pytest.mark.slow
def test_a_real_model_gains_a_third_on_other_text(smollm, tmp_path):
    (text := tmp_path / "text").write_text(worker.prose(40_000), "utf-8")
    refold.imatrix(smollm, tmp_path / "imatrix.gguf", text=text, tokens=4096)
    options = {"quant": "iq4_nl", "verify": True}
    refold.convert(smollm, tmp_path / "plain.gguf", **options, imatrix=tmp_path / "imatrix.gguf")
    refold.convert(smollm, tmp_path / "ours.gguf", **options, calibrate=text, tokens=4096)
    unseen = (oracles.file(oracles.LLAMA_CPP_SCRIPTS) / "SECURITY.md").read_text("utf-8")
    ids, exact = judging.ids_of(smollm, unseen, 256)[:4], judging.load_whole(smollm)
    plain, ours = (
        judging.divergence(exact, judging.load_whole(tmp_path / f"{name}.gguf"), ids)
        for name in ("plain", "ours")
    )
    assert ours < 0.75 * plain and refold.diff(smollm, tmp_path / "ours.gguf").passed


def test_feedback_fades_as_an_expert_sees_fewer_tokens():
    from refold.engines.worker.covariance import Covariance

    torch, strengths = models.torch, []
    inputs = torch.randn(4096, 8, generator=torch.manual_seed(0)) @ torch.randn(8, 300)
    for tokens in (0, 2, 16, 128, 4096):
        covariance = Covariance(300, "cpu")
        covariance.add(inputs[:tokens])
        covariance.damp()
        factor = covariance.factor(torch.arange(300))
        strengths.append(float((factor.tril(-1) / factor.diagonal()).norm()))
    assert strengths == sorted(strengths) and strengths[0] == 0 and strengths[1] < strengths[-1] / 5


def test_a_multimodal_models_language_model_is_calibrated_as_it_is_alone(model, text, tmp_path):
    alone = model("llama", **SMALL)
    tensors = {f"language_model.{name}": t for name, t in models.tensors(alone).items()}
    tensors["vision_tower.layers.0.fc1.weight"] = models.torch.ones(64, 128)
    config = {"model_type": "llava", "text_config": models.config_of(alone)}
    models.save(shutil.copytree(alone, tmp_path / "llava"), tensors, config)
    options = {"quant": "int4", "set": {"group_size": 64}, "calibrate": text, **FEW}
    refold.convert(alone, tmp_path / "alone", **options)
    refold.convert(tmp_path / "llava", tmp_path / "whole", **options)
    whole = models.tensors(tmp_path / "whole")
    assert whole.pop("vision_tower.layers.0.fc1.weight").eq(1).all()
    inner = {name.removeprefix("language_model."): tensor for name, tensor in whole.items()}
    models.assert_same_bits(inner, models.tensors(tmp_path / "alone"))
