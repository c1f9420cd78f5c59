"""To and from GGUF, beside llama.cpp and transformers. Everyone gets the same number of threads."""

import os
import sys
from unittest import mock

from benchmarks import inputs
from benchmarks.measure import ROOT, copy_floor, measure, output, python, refold, remove, row
from refold.threads import default_threads

SCRIPT = ROOT / ".oracles" / "llama.cpp-scripts" / "convert_hf_to_gguf.py"
QUANTIZE = ROOT / ".oracles" / "llama.cpp" / "bin" / "llama-quantize"
TRANSFORMERS = """
import pathlib, sys, torch, transformers
file = pathlib.Path(sys.argv[1])
source = {"pretrained_model_name_or_path": file.parent, "gguf_file": file.name}
model = transformers.AutoModelForCausalLM.from_pretrained(
    **source, dtype=torch.bfloat16, quantization_config=transformers.GgufConfig(dequantize=True)
)
model.save_pretrained(sys.argv[2])
transformers.AutoTokenizer.from_pretrained(**source).save_pretrained(sys.argv[2])
"""


def script(model, path, outtype):
    return measure(sys.executable, SCRIPT, model, "--outfile", path, "--outtype", outtype)


def first_run(model, path, quant):
    """With no compiled kernel on disk."""
    with mock.patch.dict(os.environ, NUMBA_CACHE_DIR=str(output("kernels"))):
        return refold("convert", model, path, "--quant", quant, runs=1)


def require_same_tensors(ours, theirs):
    from refold import diff

    if diff(ours, theirs, bytes=True).verdict != "identical":
        sys.exit(f"{ours} and {theirs} hold different tensors")


def run():
    model, ours, theirs = inputs.llama_1b(), output("ours.gguf"), output("theirs.gguf")

    job, cost = "Llama 1B to GGUF Q8_0", refold("convert", model, ours, "--quant", "q8_0")
    yield row(job, cost, "`convert_hf_to_gguf.py`", script(model, theirs, "q8_0"), faster=5)
    require_same_tensors(ours, theirs)
    yield row(job, cost, "`cp` of the input", copy_floor(model))

    job, cost = "Llama 1B to GGUF Q4_K_M", refold("convert", model, ours, "--quant", "q4_k_m")
    between = output("bf16.gguf")
    converting = script(model, between, "bf16")
    quantizing = measure(QUANTIZE, between, theirs, "Q4_K_M", default_threads(), writes=theirs)
    remove(between)
    require_same_tensors(ours, theirs)
    yield row(job, cost, "that script, then `llama-quantize`", converting + quantizing, faster=5)
    yield row(job, cost, "`llama-quantize` alone", quantizing, faster=4)
    yield row(f"{job}, compiling kernels", first_run(model, ours, "q4_k_m"), "a later run", cost)

    folder = output("hf")
    cost = refold("convert", theirs, folder)
    peer = python(TRANSFORMERS, theirs, folder, writes=folder)
    yield row("Llama 1B, GGUF Q4_K_M to HF", cost, "transformers, load and save", peer, faster=5)
