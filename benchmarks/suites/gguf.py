"""To and from GGUF, beside llama.cpp and transformers. Everyone gets the same number of threads."""

import sys

from benchmarks import inputs
from benchmarks.measure import ROOT, copy_floor, output, peer, python, refold, remove, row
from refold.basics.threads import default_threads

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
    return peer(sys.executable, SCRIPT, model, "--outfile", path, "--outtype", outtype)


def require_same_tensors(ours, theirs):
    from refold import diff

    if diff(ours, theirs, bytes=True).verdict != "identical":
        sys.exit(f"{ours} and {theirs} hold different tensors")


def run():
    model, ours, theirs = inputs.llama_1b(), output("ours.gguf"), output("theirs.gguf")

    job, cost = "Llama 1B to GGUF Q8_0", refold("convert", model, ours, "--quant", "q8_0")
    yield row(job, cost, "`cp` of the input", copy_floor(model))
    if converting := script(model, theirs, "q8_0"):
        require_same_tensors(ours, theirs)
        yield row(job, cost, "`convert_hf_to_gguf.py`", converting, faster=5)

    job, cost = "Llama 1B to GGUF Q4_K_M", refold("convert", model, ours, "--quant", "q4_k_m")
    yield row(job, cost)
    between = output("bf16.gguf")
    if converting := script(model, between, "bf16"):
        quantizing = peer(QUANTIZE, between, theirs, "Q4_K_M", default_threads(), writes=theirs)
        remove(between)
        require_same_tensors(ours, theirs)
        yield row(job, cost, "`llama-quantize`", quantizing, faster=4)
        yield row(job, cost, "the script and it together", converting + quantizing, faster=5)

    folder = output("hf")
    cost = refold("convert", ours, folder)
    loading = python(TRANSFORMERS, ours, folder, writes=folder)
    yield row("Llama 1B, GGUF Q4_K_M to HF", cost, "transformers", loading, faster=5)
