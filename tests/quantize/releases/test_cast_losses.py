"""What a cast or a decoding says about the ends of a type's range."""

import pytest

import refold
from tests.quantize.releases import quantizers as made
from tests.quantize.releases.quantizers import random, save_module, torch, words
from tests.support import models


@pytest.mark.parametrize("rows", [7, 700])  # NumPy counts the first, and a kernel the second
@pytest.mark.parametrize(
    ("source", "target"),
    [("float32", "float16"), ("float32", "bfloat16"), ("bfloat16", "float16")],
)
def test_counts_are_those_of_torch(tmp_path, source, target, rows):
    before = words(rows, 300).view(torch.float32).to(getattr(torch, source))
    before[0, :5] = torch.tensor([0.0, -0.0, 1e-43, torch.inf, torch.nan])
    after = before.to(getattr(torch, target))
    folder = models.save(tmp_path / "in", {"w": before})
    report = refold.convert(folder, tmp_path / "out", dtype=target, accept="overflow")
    assert report.overflows == (after.isinf() & before.isfinite()).sum()
    assert report.underflows == ((after == 0) & (before != 0)).sum() > 0
    assert f"{report.underflows:,} values underflowed to zero: w" in report.lossy
    count = int((~before.isfinite()).sum())
    assert report.warnings[-1] == f"The source holds {count:,} NaN or infinite values: w"


def test_zeros_are_no_underflow(tmp_path):
    folder = models.save(tmp_path / "in", {"w": random(300, 300).round().bfloat16()})
    report = refold.convert(folder, tmp_path / "out", dtype="f16")
    assert (report.underflows, report.warnings) == (0, [])


def test_a_code_that_means_nan_is_no_overflow(tmp_path):
    codes = torch.tensor([[448.0, torch.nan, 1.0, 2.0]] * 2).to(torch.float8_e4m3fn)
    parts = {"weight": codes, "weight_scale": torch.tensor([1.0, 1000.0])}
    folder = save_module(tmp_path / "in", parts, made.fp8_scheme())
    report = refold.convert(folder, tmp_path / "out", dtype="f16", accept="overflow")
    assert report.overflows == 1
    assert any("holds 2 NaN" in warning for warning in report.warnings)
