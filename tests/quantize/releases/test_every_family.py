"""transformers loads each family in each quantized type, unless the job said that it does not."""

import pytest

import refold
from tests.families import tiny
from tests.quantize.releases.whole_blocks import loading_report, save_in_whole_blocks

USUAL = ("hrm_text", "jina_embeddings_v3", "phimoe", "falcon")  # these once failed without a word
FAMILIES = [
    pytest.param(name, marks=[pytest.mark.slow] * (name not in USUAL))
    for name in sorted({*tiny.FAMILIES, *tiny.ENCODERS} - {"gpt2", "gpt_oss"})
]
TYPES = {"fp8": {}, "fp8-channel": {}, "nvfp4": {}} | {
    name: {"group_size": 32} for name in ("int4", "int8")
}


@pytest.mark.parametrize("name", FAMILIES)
def test_transformers_uses_every_tensor_or_the_job_said_otherwise(tmp_path, name):
    source = save_in_whole_blocks(name, tmp_path)
    expected = loading_report(source)
    for quant, settings in TYPES.items():
        try:
            report = refold.convert(source, tmp_path / quant, quant=quant, set=settings)
        except refold.RefoldError as error:
            assert error.accept, quant
            continue
        if any(text.startswith("transformers cannot load") for text in report.warnings):
            with pytest.raises((AttributeError, RuntimeError, ValueError)):
                loading_report(tmp_path / quant)
        elif "short_blocks" not in report.caveats:
            assert loading_report(tmp_path / quant) == expected, quant


def test_the_scales_that_transformers_loses_are_refused(tmp_path):
    source = save_in_whole_blocks("hrm_text", tmp_path)
    with pytest.raises(refold.RefoldError, match="--accept scales"):
        refold.convert(source, tmp_path / "out", quant="nvfp4")
    refold.convert(source, tmp_path / "out", quant="nvfp4", accept="scales")
    assert loading_report(tmp_path / "out")["missing_keys"]
