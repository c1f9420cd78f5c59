"""Whole commands beside llama-quantize at equal threads: a real model, and one so small that
start-up counts."""

import os
from pathlib import Path
from unittest import mock

from benchmarks import inputs
from benchmarks.measure import measure, median_cost, output, peer, refold, row
from benchmarks.suites.encoders import QUANTIZING_MEMORY, THREADS, importance_matrix, random_gguf
from benchmarks.suites.gguf import QUANTIZE, require_same_tensors

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMALL = inputs.LLAMA_1B | {  # 36M weights
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_hidden_layers": 3,
    "vocab_size": 256,
}
PAIRS = 3


def granite():
    def build(path):
        from huggingface_hub import snapshot_download

        source = snapshot_download(GRANITE, allow_patterns=["*.json", "*.txt", "*.safetensors"])
        refold("convert", Path(source), path, "--to", "gguf", runs=1)

    source, ours, theirs = inputs.cached("granite.gguf", build), output("a.gguf"), output("b.gguf")
    cost = refold("convert", source, ours, "--quant", "q4_k_m", "--threads", THREADS)
    if quantizing := peer(QUANTIZE, source, theirs, "Q4_K_M", THREADS):
        require_same_tensors(ours, theirs)
    job = "Granite 1.3B, real weights, BF16 GGUF to Q4_K_M"
    return row(job, cost, "`llama-quantize`", quantizing, faster=10, memory=QUANTIZING_MEMORY)


def small(*, first_run):
    """Medians of alternating runs, so that a busy moment falls on both."""
    source, ours, theirs = random_gguf("36m.gguf", SMALL), output("a.gguf"), output("b.gguf")
    matrix, costs, peers = ("--imatrix", importance_matrix(source)), [], []
    for _ in range(PAIRS):
        flags = ("--quant", "q4_k_m", *matrix, "--threads", THREADS)
        # A new home has no compiled kernels in its cache.
        with mock.patch.dict(os.environ, {"HOME": str(output("home"))} if first_run else {}):
            costs.append(refold("convert", source, ours, *flags, runs=1))
        peers.append(measure(QUANTIZE, *matrix, source, theirs, "Q4_K_M", THREADS, writes=theirs))
    require_same_tensors(ours, theirs)
    job = "36M weights to Q4_K_M with a matrix" + ", the first time on a machine" * first_run
    targets = {} if first_run else {"faster": 4, "memory": QUANTIZING_MEMORY}
    return row(job, median_cost(costs), "`llama-quantize`", median_cost(peers), **targets)


def run():
    yield small(first_run=False)
    yield small(first_run=True)
    yield granite()
