"""What judges the output of each layout that holds only a few families."""

from collections.abc import Callable
from typing import NamedTuple

from refold.pipeline.registry import all_layouts
from tests.families import tiny
from tests.layouts.dialects import meta_code
from tests.layouts.mlc import mlc_reference
from tests.layouts.rtp_llm import rtp_engine
from tests.support import models, oracles
from tests.support.models import torch

OWN_CODE, STAND_IN, WAY_BACK = "●", "◐", "○"


class Judge(NamedTuple):
    mark: str
    check: Callable  # of the layout's folder, the source's folder, and transformers' logits


def _in_metas_code(folder, source, expected):
    torch.testing.assert_close(meta_code.logits(folder), expected, atol=1e-3, rtol=1e-4)


def _in_a_numpy_engine(folder, source, expected):
    rtp_engine.assert_logits(rtp_engine.Engine(folder), expected)


def _by_tvms_reader(folder, source, expected):
    tvm, tvmjs = oracles.module("tvm"), oracles.module("tvm.contrib.tvmjs")
    chat = models.config_of(folder, "mlc-chat-config.json")
    loaded, _ = tvmjs.load_tensor_cache(str(folder), tvm.cpu())
    mlc_reference.assert_same_arrays(
        {name: tensor.numpy() for name, tensor in loaded.items()},
        mlc_reference.parameters(source, chat["model_type"], chat["quantization"]),
    )


JUDGES = {
    "meta": Judge(OWN_CODE, _in_metas_code),
    "mlc": Judge(STAND_IN, _by_tvms_reader),
    "rtp-llm": Judge(STAND_IN, _in_a_numpy_engine),
}
_WITH_OWN_TESTS = ("hf", "gguf", "codebook", "megatron", "mlx", "torchtitan")
WRITTEN = [layout for layout in all_layouts() if layout.kind == "model" and layout.writable]
PAIRS = [
    (name, layout.name)
    for name, family in tiny.FAMILIES.items()
    for layout in WRITTEN
    if layout.name not in _WITH_OWN_TESTS and layout.holds(family)
]
