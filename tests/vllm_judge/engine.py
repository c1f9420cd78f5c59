"""vLLM as a judge. scripts/setup-all installs it in its own environment."""

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.support import models, oracles
from tests.support.models import torch

PYTHON = oracles.ROOT / ".oracles" / "vllm" / "bin" / "python"
[TOKENS] = models.TOKENS


class VllmError(Exception):
    """vLLM stopped. The message is the end of its log."""


class Vllm:
    def __init__(self, worker, folder):
        self.worker, self.stem = worker, folder / "answer"

    def run(self, model, only_loads=False, **options):
        """Centred logits for each token but the last, or an encoder's vectors for each token."""
        request = {"folder": str(model), "stem": str(self.stem), "tokens": TOKENS}
        request |= {"only_loads": only_loads, "options": options}
        result = self.stem.with_suffix(".npy")
        result.unlink(missing_ok=True)
        print(json.dumps(request), file=self.worker.stdin, flush=True)
        if not self.worker.stdout.readline():
            raise VllmError("The worker did not start.")
        if not result.exists():
            raise VllmError(self.stem.with_suffix(".log").read_text()[-3000:])
        values = torch.from_numpy(np.load(result)).float()
        return values if only_loads or "runner" in options else centred(values)


def centred(logits):
    """Log-probabilities and logits differ by a constant for each token."""
    return logits - logits.mean(-1, keepdim=True)


@contextlib.contextmanager
def started():
    command = [oracles.file(PYTHON), Path(__file__).with_name("worker.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as name:
        environment = os.environ | {"PYTHONPATH": "", "VLLM_CACHE_ROOT": name, "TMPDIR": name}
        with subprocess.Popen(command, env=environment, **pipes) as worker:
            yield Vllm(worker, Path(name))
