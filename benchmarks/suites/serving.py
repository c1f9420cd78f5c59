"""RTP-LLM ranks against a copy, and MLC's 4-bit weights against the same formulas in NumPy."""

from benchmarks import inputs, measure

# It writes the words and scales of every matrix, and leaves out the index and its checksums.
_NUMPY_Q4F16 = """
import json, sys
import ml_dtypes, numpy as np

with open(f"{sys.argv[1]}/model.safetensors", "rb") as file, open(sys.argv[2], "wb") as out:
    start = 8 + int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(start - 8))
    del header["__metadata__"]
    for entry in header.values():
        first, last = entry["data_offsets"]
        file.seek(start + first)
        weight = np.fromfile(file, ml_dtypes.bfloat16, (last - first) // 2).astype(np.float16)
        if len(entry["shape"]) == 1:
            out.write(weight)
            continue
        groups = weight.reshape(-1, 32)
        scales = np.abs(groups).max(1, keepdims=True) / np.float16(7)
        codes = np.clip(np.rint(groups / scales + np.float16(7)), 0, 14).astype(np.uint8).ravel()
        out.write(codes[0::2] | codes[1::2] << 4)
        out.write(scales)
"""


def run():
    model = inputs.llama_1b()

    ranks = measure.output("rtp-llm")
    ours = measure.refold("convert", model, ranks, "--to", "rtp-llm", "--tp", 4)
    floor = measure.copy_floor(ranks)
    yield measure.row("Llama 1B to RTP-LLM, 4 ranks", ours, "`cp` of the output", floor, at_most=2)
    measure.remove(ranks)

    folder, theirs = measure.output("mlc"), measure.output("numpy.bin")
    ours = measure.refold("convert", model, folder, "--to", "mlc", "--quant", "q4f16_1")
    numpy = measure.python(_NUMPY_Q4F16, model, theirs, writes=theirs)
    yield measure.row("Llama 1B to MLC q4f16_1", ours, "the formulas in NumPy", numpy, faster=5)
