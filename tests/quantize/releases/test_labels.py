"""Settings that the stored tensors contradict."""

import pytest

import refold
from tests.quantize.releases import quantizers as made
from tests.quantize.releases.quantizers import random, save_module, torch


@pytest.mark.parametrize(
    ("bits", "word", "label", "other"),
    [
        (4, 0x77777777, "gptq", None),
        (4, 0x77777777, "gptq_v2", "gptq"),
        (4, 0x88888888 - 2**32, "gptq_v2", None),
        (8, 0x80808080 - 2**32, "gptq", "gptq_v2"),
        (8, 0x7F7F7F7F, "gptq", None),
    ],
)
def test_symmetric_zero_points_show_the_format_of_gptq(tmp_path, bits, word, label, other):
    parts, _ = made.gptq(random(96, 160), bits)
    parts["qzeros"] = torch.full_like(parts["qzeros"], word)
    source = save_module(tmp_path / "in", parts, made.gptq_scheme(bits, checkpoint_format=label))
    accept = ["checkpoint_format"] * bool(other)
    warnings = refold.convert(source, tmp_path / "out", dtype="f32", accept=accept).warnings
    assert len(warnings) == bool(other)
    if other:
        with pytest.raises(refold.RefoldError, match="off by one step"):
            refold.convert(source, tmp_path / "refused", dtype="f32")
        advice = warnings[0].rpartition("--set ")[2].removesuffix(".")
        assert advice.endswith(f"={other}")
        assert not refold.convert(source, tmp_path / "advised", dtype="f32", set=advice).warnings


def test_a_scheme_over_plain_weights(tmp_path):
    source = save_module(tmp_path / "in", {"weight": random(8, 8)}, made.gptq_scheme())
    [warning] = refold.convert(source, tmp_path / "out").warnings
    assert "names gptq, but no weight is quantized" in warning
