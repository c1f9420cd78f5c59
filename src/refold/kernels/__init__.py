"""Kernels as plain Python functions that emit SIMD code through llvmlite.

A kernel runs once, on `Value`s that stand for registers, and each operation on them emits an
instruction. Python's own `if` and `for` therefore shape the code, while `when` and `loop` run in
it. Code that is written for one block runs on `LANES` blocks at once, with `where` for a choice.

Unlike a loop that LLVM may or may not vectorize, this always gives vector code, and it compiles
in a tenth of the time that numba takes, so nothing is cached on disk.
"""
