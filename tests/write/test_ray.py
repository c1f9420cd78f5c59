"""`--ray`, on loopback, with usage statistics, the dashboard and cloud detection off."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import refold
from tests.support import oracles
from tests.support.files import contents

LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this makes any Ray use 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_initial_delay_ms": "0",
}


@pytest.fixture
def source(tiny):
    if not importlib.util.find_spec("ray"):
        oracles.unavailable("ray")
    return tiny("llama", vocab_size=40000)


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_nodes_give_the_local_bytes_although_one_dies(source, tmp_path):
    refold.convert(source, tmp_path / "local", to="meta", tp=2, dtype="f32")
    program = Path(__file__).with_name("ray_cluster.py")
    assert "killed midway" in python(program, source, tmp_path / "ray", **LOOPBACK)
    assert contents(tmp_path / "ray") == contents(tmp_path / "local")


def test_local_starts_a_cluster(source, tmp_path):
    flags = ("--to", "mlc", "--quant", "q4f16_1")
    refold.convert(source, tmp_path / "local", to="mlc", quant="q4f16_1")
    python("-m", "refold", "convert", source, tmp_path / "ray", *flags, "--ray", "local")
    assert contents(tmp_path / "ray") == contents(tmp_path / "local")
