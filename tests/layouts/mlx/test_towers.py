"""Each multimodal model in mlx-vlm against transformers, and against mlx-vlm's own conversion."""

import pytest

import refold
from refold.catalog import all_wrappers
from tests.families import tiny, wrapped
from tests.layouts.mlx import engine, vlm
from tests.support.models import torch, transformers

CASES = tiny.listed("MLX_VLM")


def prepare_inputs(case, folder, config):
    """A text around the sample, and the sample as transformers takes it."""
    setup = case.setup
    processor = getattr(transformers, setup.processor[0]).from_pretrained(folder)
    more = {"sampling_rate": 16000} if setup.hears else setup.options
    inputs = case.inputs(processor([setup.sample()], return_tensors="pt", **more))
    inputs.pop("num_soft_tokens_per_image", None)
    token = config.audio_token_id if setup.hears else config.image_token_id
    start = getattr(config, "vision_start_token_id", 7)
    ids = [3, 26, start, *[token] * case.tokens, 49, 72, 95]
    if case.marks:
        inputs[case.marks] = (torch.tensor([ids]) == token) * (3 if setup.hears else 1)
    return ids, inputs


@pytest.mark.parametrize("name", CASES)
def test_a_multimodal_model_both_ways(name, tmp_path):
    case = CASES[name]
    original = case.setup.save(tmp_path / "hf")
    model = wrapped.load(original)
    ids, inputs = prepare_inputs(case, original, model.config)

    def run(model):
        if case.as_run:
            case.as_run(model)
        with torch.no_grad():
            return model(input_ids=torch.tensor([ids]), **inputs).logits[0]

    expected, options = run(model), {"to": "mlx", "accept": case.accept}
    report = refold.convert(original, tmp_path / "f32", dtype="f32", verify=True, **options)
    assert (report.mended, list(report.accepted)) == ([], list(case.accept))
    error = tiny.error(vlm.logits(tmp_path / "f32", ids, case.for_mlx(inputs)), expected)
    print("ERROR", name, error)
    assert error < 1e-3

    refold.convert(original, tmp_path / "q4", quant="q4", set={"group_size": 32}, **options)
    vlm.utils.load_model(tmp_path / "q4", lazy=True)

    refold.convert(original, tmp_path / "bf16", **options)
    source = vlm.with_config(original, tmp_path / "bf16", tmp_path / "released", case.as_released)
    theirs = vlm.convert(source, tmp_path / "theirs")
    engine.assert_same_tensors(tmp_path / "bf16", theirs)
    refold.convert(theirs, tmp_path / "back")
    back = run(wrapped.load(tmp_path / "back"))  # 1 + w has lost bits in BF16
    assert tiny.error(vlm.logits(theirs, ids, case.for_mlx(inputs)), back) < 1e-3
    assert refold.diff(original, theirs).passed


def test_every_wrapper_with_a_spelling_is_judged():
    judged = {(case.setup.kind, case.setup.text) for case in CASES.values()}
    assert {(kind.name, text) for kind in all_wrappers() for text in kind.mlx} == judged
