"""Helpers that reach megatron-core without importing it here."""

import argparse
import enum
import os
import subprocess
import sys
import warnings

from tests.support import oracles
from tests.support.models import torch

MEGATRON_CORE = oracles.ROOT / ".oracles" / "megatron-core"
BRIDGE = oracles.ROOT / ".oracles" / "bridge"


def on_cluster(ranks, jobs, folder):
    """Runs (function of cluster.py, keywords) jobs on this many real processes."""
    paths = [oracles.file(MEGATRON_CORE), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    torch.save(jobs, folder / "jobs.pt")
    command = [
        sys.executable,
        "-m",
        "tests.layouts.megatron.cluster",
        str(ranks),
        folder / "jobs.pt",
    ]
    done = subprocess.run(
        command, cwd=oracles.ROOT, env=environment, capture_output=True, text=True, timeout=900
    )
    error = folder / "jobs.pt.error"
    assert done.returncode == 0, error.read_text() if error.exists() else done.stderr[-6000:]


def load_rank(file):
    backend = (enum.Enum("AttnBackend", {"auto": 5}), "megatron.core.transformer.enums.AttnBackend")
    with torch.serialization.safe_globals([argparse.Namespace, backend]):
        return torch.load(file, weights_only=True)


def save_distributed(folder, state, args=None):
    """By torch's saver, in this process."""
    with warnings.catch_warnings(action="ignore"):
        dcp = oracles.module("torch.distributed.checkpoint")
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False)  # as Megatron has it
        dcp.save(state, checkpoint_id=folder, planner=planner, no_dist=True)
    if args is not None:
        torch.save({"args": argparse.Namespace(**args)}, folder / "common.pt")
    return folder
