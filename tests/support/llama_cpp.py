"""llama.cpp's programs and scripts, and gguf-py's view of a file."""

import ast
import functools
import importlib.util
import logging
import os
import subprocess
import sys
from unittest import mock

from tests.support import oracles


def run(program, *arguments, check=True, timeout=900):
    """One of the programs, such as `llama-quantize`."""
    path = oracles.file(oracles.LLAMA_CPP / "bin" / program)
    result = subprocess.run(
        [path, *map(str, arguments)],
        env=os.environ | {"OMP_WAIT_POLICY": "passive", "KMP_BLOCKTIME": "0"},  # tests share cores
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
    )
    assert result.returncode == 0 or not check, result.stderr[-3000:]
    return result


def run_until_logged(last_words, program, *arguments):
    """Run it again until its log reaches these words. On a busy machine it exits too early.

    A thread of its own prints the log and the generated text, and nothing waits for that thread.
    """
    for _ in range(10):
        if last_words in (result := run(program, *arguments)).stderr:
            return result
    raise AssertionError(f"{program} never logged {last_words!r}:\n{result.stderr[-3000:]}")


def complete(*arguments):
    return run_until_logged("graphs reused", "llama-completion", *arguments)


@functools.cache
def script(name):
    """`convert_hf_to_gguf` or `convert_lora_to_gguf` as a module, so torch is imported once."""
    if name != "convert_hf_to_gguf":
        script("convert_hf_to_gguf")
    oracles.module("torch")
    path = oracles.file(oracles.LLAMA_CPP_SCRIPTS / f"{name}.py")
    specification = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    with mock.patch.dict("os.environ", NO_LOCAL_GGUF="1"):
        specification.loader.exec_module(module)
    return module


def convert(folder, path, outtype="bf16", *arguments, pre=None, raw_config=False):
    """convert_hf_to_gguf.py. It knows a BPE tokenizer by a hash, so `pre` names a home-made one.

    `raw_config` makes it read config.json itself: transformers 5 hides Phi's rope keys from it.
    """
    module = script("convert_hf_to_gguf")
    recognise = module.TextModel.get_vocab_base_pre
    command = ["convert", folder, "--outfile", path, "--outtype", outtype, *arguments]
    with (
        mock.patch.object(sys, "argv", list(map(str, command))),
        mock.patch.object(logging, "basicConfig"),
        mock.patch.object(module, "AutoConfig", None if raw_config else module.AutoConfig),
        mock.patch.object(
            module.TextModel, "get_vocab_base_pre", (lambda *_: pre) if pre else recognise
        ),
    ):
        module.main()
    return path


def quantize(source, path, preset, *arguments):
    run("llama-quantize", *arguments, source, path, preset.upper(), 2)
    return path


def tokenize(path, text, *, add_bos=True):
    prompt = path.with_suffix(".prompt")
    prompt.write_bytes(text.encode())
    flags = ["--ids", "--no-escape", "--log-disable", *([] if add_bos else ["--no-bos"])]
    return ast.literal_eval(run("llama-tokenize", "-m", path, "-f", prompt, *flags).stdout.strip())


def generate(path, prompt, count=16):
    """The prompt and its greedy continuation."""
    flags = ["-n", count, "-t", 1, "-c", 256, "--temp", 0, "-no-cnv", "--no-warmup", "-fit", "off"]
    return complete("-m", path, "-p", prompt, *flags).stdout


def logits(path, prompt, *arguments):
    """The prompt's ids, and the logits after each of them."""
    results = path.with_suffix(".results")
    precise = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    flags = ["-c", 256, "-t", 1, "-ngl", 0, "-fit", "off", *precise]
    run("llama-results", "-m", path, "-p", prompt, "-o", results, *flags, *arguments)
    found = {tensor.name: tensor.data for tensor in _reader(results).tensors}
    return found["tokens"].tolist(), found["logits"].reshape(len(found["tokens"]), -1).copy()


def tensors(path):
    """name: (type, shape, bytes), in the file's order."""
    return {
        t.name: (t.tensor_type.name, tuple(t.shape.tolist()[::-1]), t.data.tobytes())
        for t in _reader(path).tensors
    }


def metadata(path):
    """key: (types, value), in the file's order."""
    return {
        key: ([kind.name for kind in field.types], field.contents())
        for key, field in _reader(path).fields.items()
        if not key.startswith("GGUF.")
    }


def assert_same_tensors(actual, expected):
    """Two files hold the same names, types, shapes and bytes."""
    ours, theirs = tensors(actual), tensors(expected)
    assert {name: t[:2] for name, t in ours.items()} == {name: t[:2] for name, t in theirs.items()}
    assert [name for name in theirs if ours[name] != theirs[name]] == []


def _reader(path):
    """It takes seconds on a real vocabulary, so the last few files are remembered."""
    status = path.stat()
    return _remembered(path, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=4)
def _remembered(path, *_):
    return oracles.module("gguf").GGUFReader(path)
