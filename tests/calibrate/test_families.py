"""The worker names no family, so each is run by parts and compared with a whole load."""

import pytest

import refold
from refold.calibrate.subject import Request, Subject
from refold.model.job import Job
from refold.storage.locate import locate
from tests.calibrate import judging
from tests.families import consumers, only_wrapped, tiny
from tests.support import worker
from tests.support.models import torch, transformers

# Conv1D, split and fused experts, latent attention, and two kinds of recurrent layer.
USUAL = ("gpt2", "mixtral", "gpt_oss", "llama4_text", "deepseek_v3", "mamba2", "qwen3_5_text")


def cases(names, usual):
    return [name if name in usual else pytest.param(name, marks=pytest.mark.slow) for name in names]


def by_parts(folder, tmp_path, monkeypatch):
    """The ids and the logits of two batches that take turns, with all their tensors put out."""
    from refold.engines.worker import runs, swap, tasks

    def forward(network):
        batches = [runs.Run(network, ids) for ids in network.sequences(least=2).split(1)]
        with runs.running(network, batches, "") as steps:
            for waiting in steps:
                runs.resume_all(waiting)
        logits = torch.cat([network.swap.load(run.result.logits) for run in batches])
        ids = torch.cat([run.ids for run in batches])
        return {"ids": ids.cpu().numpy(), "logits": logits.cpu().numpy()}

    monkeypatch.setitem(tasks._TASKS, "forward", forward)
    monkeypatch.setattr(swap, "_SMALLEST", 2**13)
    subject = Subject(locate(folder), Job(), Request("test", worker.prose(400), 48, None, ""))
    result = subject.run("forward", tmp_path / "worker", lambda label: None, {}, swap_budget=0)
    return torch.from_numpy(result["ids"]), result["logits"]


@pytest.mark.parametrize("name", cases(tiny.FAMILIES, USUAL))
def test_a_run_by_parts_gives_the_logits_of_a_whole_load(name, model, tmp_path, monkeypatch):
    ids, logits = by_parts(model(name), tmp_path, monkeypatch)
    assert tiny.error(logits, judging.logits_of(tiny.load(name, model(name)), ids)) < 1e-4


@pytest.mark.parametrize("name", cases(only_wrapped.PINNED | only_wrapped.NEWER, ["chameleon"]))
def test_a_language_model_that_exists_only_beside_other_towers(name, tmp_path, monkeypatch):
    (only_wrapped.PINNED | only_wrapped.NEWER)[name](folder := tmp_path / "model")
    ids, logits = by_parts(folder, tmp_path, monkeypatch)
    whole = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expected = judging.logits_of(whole, ids)
    assert tiny.error(torch.tensor(logits).clamp(-1e3), expected.clamp(-1e3)) < 1e-4


IN_GGUF = [
    n
    for n, f in tiny.FAMILIES.items()
    if any(layout.name == "gguf" and layout.holds(f) for layout in consumers.WRITTEN)
]
DECODERS = [name for name in IN_GGUF if name not in tiny.ENCODERS]


@pytest.mark.parametrize("name", cases(DECODERS, ["gpt2", "deepseek_v3", "gemma2"]))
def test_the_reported_divergence_is_that_of_the_written_file(name, model, text, judged, tmp_path):
    source, path = model(name), tmp_path / "model.gguf"
    accept = refusals_of(source, path)
    options = {"quant": "q4_0", "calibrate": text, "tokens": 256, "accept": accept}
    report = refold.convert(source, path, **options, verify=True, threads=1)
    expected = judging.divergence(tiny.load(name, source), judging.load_whole(path), judged[0])
    assert report.kl == pytest.approx(expected, rel=0.03) and 0 <= report.same_top <= 1


def refusals_of(source, path):
    try:
        refold.convert(source, path, dry_run=True)
    except refold.RefoldError as error:
        return error.accept
    return []


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_GGUF)
def test_fit_measures_every_family(name, model, text, tmp_path):
    from refold.calibrate import calibration

    source, path, measured = model(name), tmp_path / "model.gguf", {}
    measure = calibration.measure_sensitivity
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            calibration, "measure_sensitivity", lambda *a: measured.update(measure(*a)) or {}
        )
        patch.setattr("refold.quantize.presets.FIT_TYPES", ("q4_0", "q8_0"))
        options = {"calibrate": text, "tokens": 256, "accept": refusals_of(source, path)}
        report = refold.convert(source, path, fit="20bpw", dry_run=True, **options)
    quantized = {row["name"] for row in report.tensors if row["dtype"] in ("Q4_0", "Q8_0", "BF16")}
    if name == "qwen4_exp_text":  # a layer of it does not run twice alike
        assert not measured and "chose by fixed factors" in " ".join(report.notes)
    else:
        assert len(quantized & measured.keys()) > 0.7 * len(quantized)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt2", {"attn.c_proj": 1, "mlp.c_proj": 1}),
        ("granite", {"self_attn.o_proj": 0.25, "mlp.down_proj": 0.25}),
        ("phi", {"mlp.fc2": 1}),  # attention and the MLP are added at once
        ("gemma2", {}),  # a norm lies between
    ],
)
def test_the_weights_that_write_the_residual_stream_are_found(
    name, expected, model, tmp_path, monkeypatch
):
    from refold.engines.worker import sequential, tasks

    def scout(network):
        found = sequential._look_ahead(network, network.sequences())
        return {"factors": {network.names[key[0]]: factor for key, factor in found.items()}}

    monkeypatch.setitem(tasks._TASKS, "scout", scout)
    folder = model(name, **({"residual_multiplier": 0.25} if name == "granite" else {}))
    subject = Subject(locate(folder), Job(), Request("test", worker.prose(400), 48, None, ""))
    result = subject.run("scout", tmp_path / "worker", lambda label: None, {}, tied=False)
    factors = result["factors"]
    in_last_layer = {key.partition(".1.")[2]: factors[key] for key in factors if ".1." in key}
    assert in_last_layer == {f"{module}.weight": factor for module, factor in expected.items()}
