import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support import oracles


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder that `savers` wrote, once for all workers. REFOLD_SAVED names an earlier one."""
    if earlier := os.environ.get("REFOLD_SAVED"):
        return Path(earlier)
    for trainer in ("deepspeed", "verl", "lightning", "torchtitan"):
        oracles.file(oracles.TRAINERS / trainer)
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "saved"
    with FileLock(f"{folder}.lock"):
        if not (folder / "done").exists():
            folder.mkdir()
            command = [sys.executable, "-m", "tests.layouts.trainers.savers", folder]
            done = subprocess.run(command, cwd=oracles.ROOT, capture_output=True, timeout=900)
            assert done.returncode == 0, done.stderr[-4000:].decode()
            (folder / "done").touch()
    return folder


@pytest.fixture(scope="session")
def expected(saved):
    """`expected("zero3")`: the weights as the library that saved them consolidates them."""
    torch = oracles.module("torch")

    def load(job, tied=False):
        state = torch.load(saved / f"{job}.pt")
        if tied:
            assert torch.equal(state.pop("lm_head.weight"), state["model.embed_tokens.weight"])
        return state

    return load
