"""The loops behind every block type. They take a type as data, so each is compiled only once."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from refold.kernels.jit import kernel
from refold.tensors.index import Array

LANES = 16  # no type has fewer values to a scale
_BATCH = 64  # blocks that stay in the first cache while every move passes over them


def _pointer(builder: Any, address: Any, element: Any) -> Any:
    return builder.inttoptr(address, element.as_pointer())


def _move_signature(context: Any, source: Any, mask: Any, turn: Any, target: Any) -> Any:
    """`*target |= rotate_left(*source & mask, turn)`, on words that need not be aligned."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(64)
        source, mask, turn, target = arguments
        taken = builder.and_(builder.load(_pointer(builder, source, word), align=1), mask)
        rotate = builder.module.declare_intrinsic(
            "llvm.fshl", [word], ir.FunctionType(word, [word] * 3)
        )
        turned, place = builder.call(rotate, [taken, taken, turn]), _pointer(builder, target, word)
        builder.store(builder.or_(builder.load(place, align=1), turned), place, align=1)

    return types.void(*[types.uint64] * 4), generate


def _scale_signature(context: Any, levels: Any, out: Any, at: Any, scale: Any, offset: Any) -> Any:
    """`levels * scale + offset` for the lanes from `at`. Numba leaves so short a loop scalar."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        floats, words = (ir.VectorType(lane, LANES) for lane in (ir.FloatType(), ir.IntType(32)))

        def lanes(which: int) -> Any:
            array = context.make_array(signature.args[which])(context, builder, arguments[which])
            vector = ir.VectorType(context.get_data_type(signature.args[which].dtype), LANES)
            return builder.bitcast(builder.gep(array.data, [arguments[2]]), vector.as_pointer())

        def repeated(value: Any) -> Any:
            first = builder.insert_element(floats(None), value, ir.IntType(32)(0))
            return builder.shuffle_vector(first, first, words(None))

        values = builder.sitofp(builder.load(lanes(0), align=1), floats)
        values = builder.fadd(builder.fmul(values, repeated(arguments[3])), repeated(arguments[4]))
        bits = builder.bitcast(values, words)
        if out.dtype.bitwidth == 16:  # bf16, to nearest even; a NaN here is quiet already
            one, half, shift = (words([number] * LANES) for number in (1, 0x7FFF, 16))
            odd = builder.and_(builder.lshr(bits, shift), one)
            rounded = builder.add(builder.add(bits, half), odd)
            bits = builder.select(builder.fcmp_unordered("uno", values, values), bits, rounded)
            bits = builder.trunc(builder.lshr(bits, shift), ir.VectorType(ir.IntType(16), LANES))
        builder.store(bits, lanes(1), align=1)

    return types.void(levels, out, types.intp, types.float32, types.float32), generate


_move: Any = intrinsic(_move_signature)
_scale_lanes: Any = intrinsic(_scale_signature)


@kernel
def move_bits(source: Array, target: Array, moves: Array) -> None:
    """Run each (source byte, mask, rotation, target byte) on every row of two byte matrices."""
    source_step, target_step = np.uint64(source.shape[1]), np.uint64(target.shape[1])
    for first in range(0, len(source), _BATCH):
        for move in range(len(moves)):
            mask, turn = moves[move, 1], moves[move, 2]
            read = np.uint64(source.ctypes.data) + np.uint64(first) * source_step + moves[move, 0]
            write = np.uint64(target.ctypes.data) + np.uint64(first) * target_step + moves[move, 3]
            for _ in range(min(_BATCH, len(source) - first)):
                _move(read, mask, turn, write)
                read += source_step
                write += target_step


@kernel
def scale_levels(levels: Array, scales: Array, offsets: Array, out: Array) -> None:
    """`out` takes the bits of f32 or bf16. Each scale and offset serves an equal run of levels."""
    group = len(levels) // len(scales)
    for number in range(len(scales)):
        # Adding -0 changes nothing, where +0 would change the sign of a zero.
        offset = offsets[number] if len(offsets) else np.float32(-0.0)
        for step in range(group // LANES):
            _scale_lanes(levels, out, number * group + step * LANES, scales[number], offset)


@kernel
def look_up(table: Array, codes: Array) -> Array:
    entries = np.empty(len(codes), table.dtype)
    for i in range(len(codes)):
        entries[i] = table[np.uint16(codes[i])]
    return entries
