"""Rounding with feedback, judged by gguf-py's decoders and by GPTQ as its paper states it."""

import numpy as np
import pytest

from refold.tensors.codec import F32
from refold.tensors.codecs import ggml
from refold.tensors.codecs.feedback.grids import grid_of
from refold.tensors.codecs.feedback.kernel import search_group
from refold.tensors.codecs.feedback.rounding import Rounder, column_order
from refold.tensors.codecs.ggml.encoders import ENCODABLE
from refold.tensors.codecs.ggml.mxfp4 import GGML_MXFP4
from refold.tensors.leaves import InMemory
from refold.tensors.packed import encode
from tests.support import oracles

gguf = oracles.module("gguf")
COLS, random = 768, np.random.default_rng(0)
WEIGHTS = (random.standard_t(6, (21, COLS)) * 0.02).astype(np.float32)
_MIXING = random.normal(size=(96, COLS)) * random.lognormal(0, 0.4, COLS)
COVARIANCE = _MIXING.T @ _MIXING / 96 + 0.1 * np.eye(COLS)


def codec_of(name):
    return GGML_MXFP4 if name == "MXFP4" else ggml.codec_named(name)


def rounder_of(name):
    grid = grid_of(codec_of(name), COLS)
    order = column_order(grid, COVARIANCE.diagonal())
    return Rounder(grid, order, np.linalg.cholesky(COVARIANCE[order][:, order]).astype("f4"))


def cost(values):
    return ((values - WEIGHTS) @ COVARIANCE * (values - WEIGHTS)).sum()


@pytest.mark.parametrize("name", ENCODABLE)
def test_every_type_loses_far_less_than_with_the_diagonal(name):
    rounder = rounder_of(name)
    planes = rounder.round(np.vstack([WEIGHTS, np.zeros((1, COLS), np.float32)]))
    values = rounder.grid.decode(planes)
    if name not in ("Q1_0", "Q2_0"):  # gguf-py lacks them
        theirs = gguf.dequantize(planes["blocks"], gguf.GGMLQuantizationType[name])
        np.testing.assert_allclose(values, theirs, rtol=1e-6, atol=1e-9)
    importance = COVARIANCE.diagonal()[None]
    plain = encode(InMemory(WEIGHTS), codec_of(name), "", importance).array(F32.dtype)
    assert cost(values[:-1]) < 0.6 * cost(plain) and not values[-1].any()


@pytest.mark.parametrize(("name", "low", "high"), [("TQ2_0", -1, 1), ("Q4_0", -8, 7)])
def test_weights_that_lie_on_the_grid_stay_there(name, low, high):
    levels = np.random.default_rng(1).integers(low, high + 1, (5, COLS))
    levels[:, ::32] = low
    rounder, values = rounder_of(name), (levels / 64).astype(np.float32)
    assert (rounder.grid.decode(rounder.round(values)) == values).all()


def test_with_one_scale_the_kernel_is_gptq():
    covariance, weights = COVARIANCE[:32, :32], WEIGHTS[:, :32].astype(float)
    upper, expected = np.linalg.cholesky(np.linalg.inv(covariance)).T, np.empty_like(weights)
    for j in range(32):
        expected[:, j] = np.rint(weights[:, j] / 0.01).clip(-8, 7)
        error = (weights[:, j] - 0.01 * expected[:, j]) / upper[j, j]
        weights[:, j:] -= np.outer(error, upper[j, j:])
    factor, scales = np.linalg.cholesky(covariance[::-1, ::-1]), np.full((1, len(weights)), 0.01)
    levels = tuple(map(float, range(-8, 8)))
    found, _ = search_group(WEIGHTS[:, 31::-1].T, factor, scales, 0 * scales, levels)
    assert (expected == found[::-1].T).all()
