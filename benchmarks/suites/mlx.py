"""To MLX beside `mlx_lm.convert`, and what an importance matrix gains there."""

import sys

import numpy as np
from huggingface_hub import snapshot_download

from benchmarks import inputs
from benchmarks.measure import copy_floor, figure, output, peer, refold, row
from benchmarks.suites import fit
from benchmarks.suites.gguf import require_same_tensors

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW, WINDOWS = 256, 8
TYPES = {
    **{f"q{bits}": ("--q-bits", bits) for bits in (2, 3, 4, 5, 6, 8)},
    **{mode: ("--q-mode", mode) for mode in ("mxfp4", "nvfp4", "mxfp8")},
    **{f"mixed_{n}": ("--quant-predicate", f"mixed_{n}") for n in ("2_6", "3_4", "3_6", "4_6")},
}


def mlx_lm(model, folder, *flags):
    places = ("--hf-path", model, "--mlx-path", folder)
    return peer(sys.executable, "-m", "mlx_lm", "convert", *places, "-q", *flags, writes=folder)


def log_probabilities(folder, text):
    """MLX decodes the weights, and transformers, which is far faster on a CPU, runs them."""
    import mlx_lm.utils
    import torch
    import transformers
    from mlx.core import float32
    from mlx.utils import tree_flatten

    original = snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    if folder:
        decoded = mlx_lm.utils.dequantize_model(mlx_lm.utils.load_model(folder)[0])
        for name, tensor in tree_flatten(decoded.parameters()):
            model.get_parameter(name).data = torch.from_numpy(np.array(tensor.astype(float32)))
    ids = transformers.AutoTokenizer.from_pretrained(original)(text).input_ids
    with torch.no_grad():
        return model(torch.tensor(ids[: WINDOW * WINDOWS]).view(-1, WINDOW)).logits.log_softmax(-1)


def divergences(*folders):
    text = inputs.cached("unseen.txt", fit.unseen_text).read_text()
    exact = log_probabilities(None, text)
    gaps = (exact - log_probabilities(folder, text) for folder in folders)
    return [float((exact.exp() * gap).sum(-1).mean()) for gap in gaps]


def run():
    model, ours, theirs = inputs.llama_1b(), output("ours"), output("theirs")
    job, cost = "Llama 1B to MLX q4", refold("convert", model, ours, "--to", "mlx", "--quant", "q4")
    yield row(job, cost, "`cp` of the input", copy_floor(model), at_most=1.5)
    if converting := mlx_lm(model, theirs):
        require_same_tensors(ours, theirs)
        yield row(job, cost, "`mlx_lm.convert -q`", converting, faster=2)

    small = snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    for quant, flags in TYPES.items():  # which is a check, and has no row
        if mlx_lm(small, theirs, *flags):
            refold("convert", small, ours, "--to", "mlx", "--quant", quant, runs=1)
            require_same_tensors(ours, theirs)

    plain, searched, matrix = output("plain"), output("searched"), fit.references(SMOLLM)[1]
    refold("convert", small, plain, "--to", "mlx", "--quant", "q4", runs=1)
    refold("convert", small, searched, "--to", "mlx", "--quant", "q4", "--imatrix", matrix, runs=1)
    rounded, found = divergences(plain, searched)
    against = f"{found / rounded:.2f} of the KL of mlx-lm's rounding ({rounded:.4f})"
    missed = "0.85 of the KL" if found > 0.85 * rounded else None
    yield figure("SmolLM2 to MLX q4 with a matrix", f"KL {found:.4f}", against, missed=missed)
