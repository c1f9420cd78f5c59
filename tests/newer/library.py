"""The newer llama.cpp that scripts/setup-newer builds: its library and its converter."""

import subprocess
import sys

import numpy as np

from tests.support import oracles

NEWER = oracles.ROOT / ".oracles" / "llama.cpp-newer"
JUDGE = NEWER / "build" / "bin" / "judge"
# The converter knows a tokenizer by a hash, and has its own gguf-py, so it gets its own process.
_CONVERT = """
import runpy, sys
root = sys.argv.pop(1)
sys.path[:0] = [root, root + "/gguf-py"]
import conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "llama-bpe"
runpy.run_path(root + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def _run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]


def logits(path, ids):
    results = path.with_suffix(".logits")
    _run(JUDGE, "logits", path, results, *ids)
    return np.fromfile(results, np.float32).reshape(len(ids), -1)


def quantize(source, path):
    _run(JUDGE, "quantize", source, path)
    return path


def convert(folder, path, *arguments):
    options = ("--outfile", path, "--outtype", "bf16", *arguments)
    _run(sys.executable, "-c", _CONVERT, NEWER, folder, *options)
    return path
