"""refold under the Pythons of scripts/setup-machines: Windows, ARM, the oldest and the newest."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from itertools import chain

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.release import digests
from tests.release.inputs import INPUTS
from tests.release.jobs import JOBS, Outputs
from tests.support import oracles

PROJECT = tomllib.loads((oracles.ROOT / "pyproject.toml").read_text())["project"]
PROMISES = "tests/machines/test_promises.py"
WITHOUT_ORACLES = (PROMISES, "tests/cli", "tests/release/test_interface.py")
WITHOUT_ORACLES += (
    "tests/storage/test_hub.py",
    "tests/write/test_differences.py",
    "tests/write/bucket",
)
# qemu is some twenty times slower, so it takes the jobs that work out values, and few that move.
COMPUTING = re.compile(r"quant=|dtype=|lora=|precision=|fit=|imatrix=|^llama > ")


def run(machine, *arguments):
    python = oracles.file(oracles.ROOT / ".oracles" / machine / "python")
    path = ("Z:{0}/src;Z:{0}" if machine == "windows" else "{0}/src:{0}").format(oracles.ROOT)
    done = subprocess.run(
        [python, *arguments],
        cwd=oracles.ROOT,
        env=os.environ | {"PYTHONPATH": path},
        input="",  # Python under Wine starts only if all three streams are pipes
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    return Outputs(tmp_path_factory.mktemp("here"))


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["windows", "aarch64", "oldest", "newest"])
def test_the_releases_jobs_give_the_same_bytes(machine, here, tmp_path):
    jobs = [job for job in JOBS if machine != "aarch64" or COMPUTING.search(job)]
    for name in INPUTS:  # made here, since the text in them would end its lines as Windows does
        copy = shutil.copytree if here.path(name).is_dir() else shutil.copy
        copy(here.path(name), tmp_path / name)
    (tmp_path / "jobs").write_text("\n".join(jobs))
    run(machine, "tests/machines/run_jobs.py", tmp_path / "jobs")
    differences = {}
    for job in jobs:
        folder = here.path(job).parent
        ours, theirs = digests.digests(folder), digests.digests(tmp_path / folder.name)
        if ours != theirs:
            differences[job] = digests.in_words(ours, theirs)
    assert not differences
    shutil.rmtree(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["windows", "oldest", "newest"])
def test_the_promises_hold(machine, tmp_path):
    tests = [PROMISES] if machine == "windows" else WITHOUT_ORACLES
    run(machine, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/t", *tests)


@pytest.mark.slow
def test_the_types_hold_for_windows(tmp_path):
    command = [sys.executable, "-m", "mypy", "--platform=win32", f"--cache-dir={tmp_path}"]
    done = subprocess.run(command, cwd=oracles.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def lower_bounds(*extras):
    declared = chain(PROJECT["dependencies"], *map(PROJECT["optional-dependencies"].get, extras))
    return {
        each.name.lower().replace("_", "-"): next(
            (Version(part.version) for part in each.specifier if part.operator == ">="), None
        )
        for each in map(Requirement, declared)
        if not each.marker
    }


def test_every_dependency_has_a_lower_bound():
    bounds = lower_bounds(*PROJECT["optional-dependencies"])
    assert [name for name, bound in bounds.items() if bound is None] == []


@pytest.mark.slow
def test_the_oldest_versions_are_the_lower_bounds():
    """A bound that another dependency overrules is one that nothing has tested."""
    pins = oracles.file(oracles.ROOT / ".oracles/oldest/versions.txt").read_text()
    installed = {name: Version(number) for name, number in re.findall(r"(?m)^(\S+)==(\S+)", pins)}
    assert {name: installed.get(name) for name in lower_bounds("s3")} == lower_bounds("s3")
