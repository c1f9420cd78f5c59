"""Against the logits that MLC's model code gave for refold's files, on TVM.

MLC is not run here. Each file is decoded and run in transformers, within its stated context.
"""

import json

import numpy as np
import pytest

import refold
from tests.families import tiny
from tests.support import models, oracles

RECORDED = oracles.REAL.parent / "recorded" / "mlc"
RUNS = {
    "gemma": ("q0f32",),
    "llama3": ("q0f16", "q4f16_1"),
    "mistral": ("q0f32",),
    "phi": ("q0f32", "q4f16_1"),
    "phi-25": ("q0f32",),
}


@pytest.mark.parametrize(("name", "scheme"), [(n, s) for n in RUNS for s in RUNS[n]])
def test_the_file_holds_the_model_that_mlc_ran(tmp_path, name, scheme):
    source = oracles.file(RECORDED / name)
    prompt = json.loads((RECORDED / "prompt.json").read_text())
    refold.convert(source, tmp_path / "mlc", to="mlc", quant=scheme)
    refold.convert(tmp_path / "mlc", tmp_path / "back", dtype="f32")
    context = models.config_of(tmp_path / "mlc", "mlc-chat-config.json")["context_window_size"]
    tokens = prompt["tokens"][:context]
    ours = models.logits(tmp_path / "back", [tokens])[0, prompt["first_row_is_after_token"] - 1 :]
    theirs = np.load(source / f"logits-{scheme}.npy")[: len(ours)].astype(np.float32)
    assert len(ours) >= 9
    assert tiny.error(theirs, ours) < (1e-4 if "f32" in scheme else 0.02)
