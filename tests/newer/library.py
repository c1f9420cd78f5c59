"""The newer llama.cpp that scripts/setup-newer builds: its library and its converter."""

import importlib
import multiprocessing
import runpy
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from tests.support import oracles

NEWER = oracles.ROOT / ".oracles" / "llama.cpp-newer"
JUDGE = NEWER / "build" / "bin" / "judge"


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
    """The converter has a gguf-py of its own, so it runs in a fork, which has torch already."""
    words = [folder, "--outfile", path, "--outtype", "bf16", *arguments]
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(_convert_here, list(map(str, words))).result()
    return path


def _convert_here(words):
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    sys.path[:0] = [str(NEWER), str(NEWER / "gguf-py")]
    sys.argv[1:] = words
    text_model = importlib.import_module("conversion.base").TextModel
    prepare = text_model.prepare_metadata

    def without_tokenizer(model, vocab_only):  # each class expects that of its release
        model.set_vocab = lambda: None
        prepare(model, vocab_only)

    text_model.prepare_metadata = without_tokenizer
    runpy.run_path(str(NEWER / "convert_hf_to_gguf.py"), run_name="__main__")
