"""The loop that casts between float32, float16 and bfloat16."""

from refold.kernels.compiler import kernel
from refold.kernels.control import runs
from refold.kernels.memory import Buffer


@kernel
def copy_rounded(source: Buffer, out: Buffer) -> None:
    for run in runs(source.size):
        out[run] = source[run]
