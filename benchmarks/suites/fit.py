"""`--fit` at the size of three presets, by llama-perplexity's KL divergence from the original.

The matrix is collected on Python's language reference, and the divergence on two of llama.cpp's
pages. Both files of a pair use that matrix.
"""

import re
import statistics
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download

import refold
from benchmarks import inputs
from benchmarks.measure import figure, output
from tests.support import llama_cpp, oracles

# The constants of `quantize/sensitivity.py` come from the first three, and never from the others.
CALIBRATED_ON = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
    "EleutherAI/pythia-70m",
)
JUDGED_ON = (
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "openai-community/gpt2",
    "EleutherAI/pythia-160m",
)
PRESETS = ("Q4_K_M", "IQ4_XS", "IQ3_M")
TARGET = 0.8  # for the mean, and no pair may be above 1
CHUNKS = ("-c", 256, "-b", 256, "--chunks", 8, "-t", 1, "-fit", "off")


def seen_text(path):
    """A passage from the middle of each of the longer topics."""
    long = [text for _, text in sorted(topics.items()) if len(text) > 6000]
    path.write_text("\n".join(" ".join(text[3000:3500].split()) for text in long))


def unseen_text(path):
    pages = (oracles.LLAMA_CPP_SCRIPTS / name for name in ("SECURITY.md", "CONTRIBUTING.md"))
    path.write_text("\n".join(page.read_text() for page in pages))


def references(name):
    """The model as a GGUF in its own type, its importance matrix, and its predictions."""

    def build(folder):
        folder.mkdir()
        model, matrix, logits = files(folder)
        wanted = ["config.json", "model.safetensors", "tokenizer*", "vocab.json", "merges.txt"]
        refold.convert(snapshot_download(name, allow_patterns=wanted), model)
        seen = inputs.cached("seen.txt", seen_text)
        llama_cpp.run("llama-imatrix", "-m", model, "-f", seen, "-o", matrix, "--no-ppl", *CHUNKS)
        perplexity(model, logits, "-f", inputs.cached("unseen.txt", unseen_text))

    def files(folder):
        return folder / "model.gguf", folder / "imatrix.gguf", folder / "logits"

    return files(inputs.cached(name.replace("/", "--"), build))


def perplexity(model, logits, *flags):
    arguments = ("-m", model, "--kl-divergence-base", logits, *CHUNKS, *flags)
    result = llama_cpp.run("llama-perplexity", *arguments)
    return result.stdout + result.stderr


def size_and_divergence(name, **options):
    model, matrix, logits = references(name)
    path = output("quantized.gguf")
    refold.convert(model, path, imatrix=matrix, **options)
    mean = re.search(r"Mean +KLD: +([\d.]+)", perplexity(path, logits, "--kl-divergence"))
    return path.stat().st_size, float(mean[1])


def run():
    for label, names in (("calibrated", CALIBRATED_ON), ("judged", JUDGED_ON)):
        ratios = []
        for name in names:
            for preset in PRESETS:
                size, theirs = size_and_divergence(name, quant=preset)
                _, ours = size_and_divergence(name, fit=size)
                ratios.append(ours / theirs)
                job = f"{name.split('/')[1]} in {size / 1e6:.1f} MB"
                yield line(job, f"KL {ours:.4f}", f"{preset} ({theirs:.4f})", ratios[-1], 1)
        yield line(f"The mean of those {label} on", "", "presets", statistics.mean(ratios), TARGET)


def line(job, ours, theirs, ratio, target):
    missed = f"{target} of the KL" if ratio > target else None
    return figure(job, ours, f"{ratio:.2f} of the KL of {theirs}", missed=missed)
