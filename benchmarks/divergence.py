"""The KL divergence of a quantized model from its original, by the engine that it is for."""

import re
from functools import cache
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

import refold
from benchmarks import inputs, texts
from benchmarks.measure import output
from benchmarks.mlx_blas import load_blas
from refold.basics.threads import default_threads
from tests.support import llama_cpp

WINDOW, WINDOWS = 256, 16
_CHUNKS = ("-c", WINDOW, "-b", WINDOW, "--chunks", WINDOWS, "-t", default_threads(), "-fit", "off")


@cache
def folder_of(name):
    wanted = ["*.json", "*.txt", "model*.safetensors"]
    return snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"])


def divergence(name, path):
    """Of the second half of each window, as llama-perplexity has it."""
    if path.suffix == ".gguf":
        return _in_llama_cpp(name, path)
    is_mlx = '"quantization":' in (path / "config.json").read_text()
    run = _by_mlx_lm if is_mlx else _by_transformers
    ids = _ids(name)
    exact = inputs.cached(f"{_stem(name)}-{run.__name__}.npy", lambda file: _save(file, run, name))
    pairs = zip(np.load(exact, mmap_mode="r"), run(path, ids), strict=True)
    return float(np.mean([(np.exp(p) * (p - q)).sum(axis=1).mean() for p, q in pairs]))


def _stem(name):
    return name.replace("/", "--")


def _in_llama_cpp(name, path):
    def perplexity(model, logits, *flags):
        arguments = ("-m", model, "--kl-divergence-base", logits, *_CHUNKS, *flags)
        result = llama_cpp.run("llama-perplexity", *arguments, timeout=None)
        return result.stdout + result.stderr

    def build(logits):
        refold.convert(folder_of(name), exact := output("exact.gguf"), dtype="f32")
        perplexity(exact, logits, "-f", texts.unseen())
        exact.unlink()

    logits = inputs.cached(f"{_stem(name)}.logits", build)
    if "num_local_experts" in Path(folder_of(name), "config.json").read_text():
        # This build's BLAS decodes every other matrix. Its own code for experts is very slow.
        path = llama_cpp.quantize(path, output("decoded.gguf"), "f32", "--allow-requantize")
    return float(re.search(r"Mean +KLD: +([\d.]+)", perplexity(path, logits, "--kl-divergence"))[1])


def _ids(name):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(name))
    ids = tokenizer(texts.unseen().read_text(), verbose=False).input_ids
    return np.reshape(ids[: WINDOW * WINDOWS], (WINDOWS, WINDOW))


def _save(file, run, name):
    with file.open("wb") as stream:
        np.save(stream, np.stack(list(run(folder_of(name), _ids(name)))))


def _by_transformers(folder, ids):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        for window in torch.from_numpy(ids):
            yield model(window[None]).logits[0, WINDOW // 2 :].log_softmax(-1).numpy()


def _by_mlx_lm(folder, ids):
    """MLX decodes the weights first, since its quantized products are slow on a CPU."""
    load_blas()
    from mlx import core, nn
    from mlx_lm import utils

    model = utils.load_model(Path(folder))[0]
    model.set_dtype(core.float32)
    model = utils.dequantize_model(model)
    for window in ids:
        yield np.array(nn.log_softmax(model(core.array(window[None]))[0, WINDOW // 2 :]))
