"""The program among other programs: exit status, pipes, Ctrl-C, odd paths and a terminal."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

from refold.basics import threads
from refold.storage import system
from tests.release import inputs
from tests.support import cli

REFOLD = (sys.executable, "-m", "refold")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program") / "model"
    inputs.model(folder, "llama", hidden_size=96, intermediate_size=64)
    return folder


def test_a_closed_pipe_changes_no_exit_status(model, tmp_path):
    inputs.model(tmp_path / "other", "qwen2", hidden_size=96, intermediate_size=64)
    reader, closed = os.pipe()
    os.close(reader)
    for status, *arguments in (
        (0, "convert", model, tmp_path / "out"),
        (1, "diff", model, tmp_path / "other"),
        (2, "inspect", tmp_path / "absent", "--json"),
        (0, "--help"),
    ):
        done = subprocess.run([*REFOLD, *arguments], stdout=closed, stderr=closed)
        assert done.returncode == status, arguments
    os.close(closed)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_result_that_cannot_be_printed_is_a_failure(model):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*REFOLD, "inspect", model], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, b"No space left" in done.stderr) == (2, True)


def test_a_name_that_stdout_cannot_encode_is_escaped(model, tmp_path):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    command = [*REFOLD, "convert", model, tmp_path / "模型"]
    assert rb"\u6a21\u578b" in subprocess.check_output(command, env=environment)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["convert", "a"], "DST"),
        (["convert", "a", "b", "--tp", "two"], "--tp"),
        (["diff", "a", "b", "--exakt"], "--exakt"),
        (["compare", "a", "b"], "compare"),
    ],
)
def test_a_usage_error_under_json(arguments, cause):
    result = cli.run(*arguments, "--json")
    assert (result.status, cause in result.json["error"], cause in result.stderr) == (2, True, True)


@pytest.mark.parametrize(
    "name", ["é" * 125 + ".gguf", "x" * 255, "-a b\n*?", "caf\udce9", "c:d.gguf"]
)
def test_a_long_or_odd_name_is_written_and_replaced(model, tmp_path, name):
    for _ in range(2):
        result = cli.run("convert", model, tmp_path / name, "--verify", "--force")
        assert result.status == 0, result.stderr
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("new/" + "x" * 256, "at most 255 bytes"),
        ("file/out", "is not a folder"),
        ("loop/out", "cannot be written"),
        ("/".join(["x" * 200] * 25), "too long"),
    ],
    ids=["long name", "under a file", "link loop", "long path"],
)
def test_an_impossible_path_is_refused(model, tmp_path, name, cause):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    result = cli.run("convert", model, tmp_path / name)
    assert (result.status, cause in result.stderr) == (2, True), result.stderr


PRESS_CTRL_C = """
import signal, sys
from refold.cli.app import main

def press():
    signal.raise_signal(signal.SIGINT)

def press_in_a_library():
    try:
        press()
    except KeyboardInterrupt:
        raise ImportError("initialization failed") from None

def press_in_a_finalizer():
    type("Doomed", (), {"__del__": lambda self: press()})()

def press_once(name, details):
    if name == event and part in str(details) and waiting:
        waiting.pop()()

how, event, part = (sys.argv.pop(1) for _ in range(3))
waiting = [globals()[how]]
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(press_once)
main()
"""


@pytest.mark.parametrize(
    ("how", "event", "part", "status"),
    [
        ("press", "import", "numpy", 130),
        ("press_in_a_library", "import", "ml_dtypes", 130),
        ("press_in_a_finalizer", "import", "typer", -2),
        ("press", "os.utime", "refold-partial", 130),
    ],
)
def test_ctrl_c_is_quiet_at_any_moment(model, tmp_path, how, event, part, status):
    command = [sys.executable, "-c", PRESS_CTRL_C, how, event, part, "convert", model]
    done = subprocess.run([*command, tmp_path / "out"], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    assert ("work so far is kept" in done.stderr) == bool(os.listdir(tmp_path))


def in_a_terminal(*arguments, columns):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    environment, text = os.environ | {"TERM": "xterm"}, b""
    with subprocess.Popen([*REFOLD, *arguments], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        with suppress(OSError):
            while piece := os.read(ours, 2**16):
                text += piece
    os.close(ours)
    return re.sub(r"\x1b\[[\d;?]*\w", "", text.decode()).replace("\r\n", "\n")


def test_what_a_terminal_shows(model, tmp_path):
    flags = ("--quant", "q8_0", "--verify")
    text = in_a_terminal("convert", model, tmp_path / "m.gguf", *flags, columns=60)
    order = ["warning: The GGUF has no", "converting", "verifying", "Wrote", "Verified"]
    assert sorted(order, key=text.index) == order
    assert text.count("warning: The GGUF has no") == 1
    first, second = text[text.index("warning: The GGUF has no") :].splitlines()[:2]
    assert len(first) <= 60
    assert f"{first} {second.strip()}" in cli.run("convert", model, tmp_path / "n.gguf").stderr
    assert re.search(r"Q8_0 +16 +[\d.]+ \w+ +BF16, lossy\n +F32 +5 +[\d.]+ \w+ +BF16, exact", text)
    assert "Quantized BF16" not in text


@pytest.mark.parametrize(
    ("membership", "files", "count"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
        (
            "3:cpu,cpuacct:/docker/1f",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_default_threads_keep_to_a_cpu_quota(tmp_path, monkeypatch, membership, files, count):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(threads, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(threads, "_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert threads.default_threads() == count


def test_a_sync_flushes_the_drive_where_that_is_a_call_of_its_own(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: commands.append(command))
    system.sync(tmp_path)
    assert commands == [51]
