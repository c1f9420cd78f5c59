"""`--calibrate` and `refold imatrix` beside their peers, on one model and one text."""

import sys

import gguf
import transformers
from numpy.linalg import norm

import refold as library
from benchmarks import texts
from benchmarks.divergence import divergence, folder_of
from benchmarks.measure import figure, measure, output, peer
from tests.support import oracles

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8192
_APART = f"PYTHONPATH={oracles.ROOT / '.oracles' / 'calibrators'}"  # they need another transformers
JOBS = {
    "int4": (("--quant", "int4", "--set", "group_size=64"), ["llm-compressor"]),
    "MLX q4": (("--to", "mlx", "--quant", "q4"), ["mlx-gptq"]),
    "Q4_K_M": (("--to", "gguf", "--quant", "q4_k_m"), ["auto-round-searched", "auto-round-tuned"]),
}


def result_in(folder):
    """A GGUF, or else the folder, with the size of its weights."""
    files = [*folder.rglob("*.gguf")] or [*folder.glob("*.safetensors")]
    return files[0] if files[0].suffix == ".gguf" else folder, sum(f.stat().st_size for f in files)


def described(cost, folder):
    path, size = result_in(folder)
    kl = divergence(MODEL, path)
    return kl, f"KL {kl:.4f} in {size / 1e6:.1f} MB, {cost.cpu_seconds:.0f} s of CPU"


def beside_quantizers(job):
    (flags, peers), source, ours = JOBS[job], folder_of(MODEL), output("ours")
    flags = (*flags, "--calibrate", texts.seen(), "--tokens", TOKENS)
    cost = measure(sys.executable, "-m", "refold", "convert", source, ours, *flags, writes=ours)
    kl, words = described(cost, ours)
    yield figure(job, words)
    for name in peers:
        script, theirs = ("-m", "benchmarks.calibration_peers"), output("theirs")
        apart = () if name.startswith("mlx") else ("env", _APART)
        arguments = (name, source, texts.seen(), TOKENS, theirs)
        if their_cost := peer(*apart, sys.executable, *script, *arguments, writes=theirs):
            their_kl, their_words = described(their_cost, theirs)
            ahead = kl < their_kl and cost.cpu_seconds < their_cost.cpu_seconds
            missed = None if ahead else f"less divergence than {name}, in less time"
            yield figure(job, words, f"{name}: {their_words}", missed=missed)


def sums_in(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def beside_llama_imatrix():
    source, text, model = folder_of(MODEL), output("text.txt"), output("bf16.gguf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    text.write_text(tokenizer.decode(tokenizer(texts.seen().read_text()).input_ids[: TOKENS + 8]))
    library.convert(source, model)
    ours, theirs = output("ours.gguf"), output("theirs.gguf")
    cost = measure(sys.executable, "-m", "refold", "imatrix", source, ours, "--text", text)
    program = oracles.LLAMA_CPP / "bin" / "llama-imatrix"
    flags = ("-m", model, "-f", text, "-o", theirs, "-c", 512, "--no-ppl", "-fit", "off")
    if their_cost := peer("env", "OMP_WAIT_POLICY=passive", "KMP_BLOCKTIME=0", program, *flags):
        found, expected = sums_in(ours), sums_in(theirs)
        gaps = [norm(found[name] - sums) / norm(sums) for name, sums in expected.items()]
        against = f"llama-imatrix: {their_cost.cpu_seconds:.0f} s; entries within {max(gaps):.2%}"
        missed = "llama-imatrix's time" if cost.cpu_seconds > their_cost.cpu_seconds else None
        yield figure("`refold imatrix`", f"{cost.cpu_seconds:.0f} s of CPU", against, missed=missed)


def run():
    yield from beside_llama_imatrix()
    for job in JOBS:
        yield from beside_quantizers(job)
