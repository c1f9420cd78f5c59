"""Each ggml type with an importance matrix, beside llama.cpp, in CPU seconds.

First whole commands, at equal threads, and then the encoders alone, in this process.
"""

import sys
import time

import gguf
import ml_dtypes
import numpy as np

from benchmarks import inputs
from benchmarks.measure import Cost, Settings, figure, measure, output, refold, row
from benchmarks.suites.gguf import QUANTIZE, require_same_tensors
from refold.tensors.codecs.ggml.encoders import USE_IMPORTANCE, encode_blocks
from tests.support import libggml

THREADS, QUANTIZING_MEMORY = 2, 128e6  # the target for memory is for so many threads
# The layers of each type's model, which keep llama-quantize busy for ten seconds, and its target.
COMMANDS = {
    **dict.fromkeys(("Q2_K", "Q4_K", "Q5_K"), (2, 8)),
    **dict.fromkeys(("Q3_K", "Q6_K"), (8, 8)),
    **dict.fromkeys(("IQ4_NL", "IQ4_XS"), (1, 10)),
    **dict.fromkeys(("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M"), (1, 10)),
}
# The presets of these names would make another type, even with --pure.
PRESETS = {"IQ2_S": "IQ2_M"}


def random_gguf(name, config):
    def build(path):
        shapes, folder = inputs.llama_shapes(config), output("hf")
        inputs.write_random(folder, {n: ("BF16", s) for n, s in shapes.items()}, config)
        refold("convert", folder, path, "--to", "gguf", runs=1)

    return inputs.cached(name, build)


def model(layers):
    config = inputs.LLAMA_1B | {"num_hidden_layers": layers, "vocab_size": 256}
    return random_gguf(f"llama-1b-{layers}-layers.gguf", config)


def importance(cols):
    return np.random.default_rng(cols).lognormal(0, 1.5, cols).astype(np.float32)


def importance_matrix(source):
    path = output("imatrix.gguf")
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["random"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 512)
    for tensor in gguf.GGUFReader(source).tensors:
        if len(tensor.shape) == 2 and tensor.name.startswith("blk."):
            writer.add_tensor(f"{tensor.name}.in_sum2", importance(int(tensor.shape[0]))[None])
            writer.add_tensor(f"{tensor.name}.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def in_cpu_seconds(cost):
    return Cost(cost.cpu_seconds, cost.memory, cost.cpu_seconds)


def job_of(name):
    if name not in COMMANDS:
        return f"{name}, one weight"
    layers, _ = COMMANDS[name]
    return f"{name}, {layers} layer{'s' * (layers > 1)}"


def command(name):
    layers, target = COMMANDS[name]
    source, ours, theirs = model(layers), output("ours.gguf"), output("theirs.gguf")
    matrix, types = importance_matrix(source), output("types.yaml")
    types.write_text(f"version: 1\nrules: [{{role: embed, type: q8_0}}, {{type: {name}}}]")
    arguments = ("convert", source, ours, "--precision", types, "--imatrix", matrix)
    cost = in_cpu_seconds(refold(*arguments, "--threads", THREADS))
    options = ("--pure", "--token-embedding-type", "q8_0", "--imatrix", matrix)
    arguments = (*options, source, theirs, PRESETS.get(name, name), THREADS)
    peer = in_cpu_seconds(measure(QUANTIZE, *arguments))
    require_same_tensors(ours, theirs)
    return row(
        job_of(name), cost, "`llama-quantize`", peer, faster=target, memory=QUANTIZING_MEMORY
    )


def encoder(name):
    """The two take turns, so that both meet the same load. The first turn builds their tables."""
    random, seconds = np.random.default_rng(0), np.zeros((5, 2))
    for turn, cols in enumerate((256, 2048, 8192, 2048, 8192)):
        values = random.normal(0, 0.02, (2**18 // cols, cols)).astype(ml_dtypes.bfloat16)
        values, weights, results = values.astype(np.float32), importance(cols), []
        for number, encode in enumerate((encode_blocks, libggml.quantize)):
            start = time.process_time()
            results.append(encode(name, values, weights if name in USE_IMPORTANCE else None))
            seconds[turn, number] = time.process_time() - start
        if not np.array_equal(*results):
            sys.exit(f"{name}: the bytes differ from libggml's")
    ours, theirs = seconds[1:].mean(axis=0) / 2**18 * 1e9
    against = f"the encoder alone, {theirs / ours:.1f} times as fast as `libggml`'s"
    return figure(job_of(name), f"{ours:.1f} ns", against)


def run():
    if not Settings.peers:
        return
    yield from map(command, COMMANDS)
    yield from map(encoder, (*USE_IMPORTANCE, "Q1_0"))
