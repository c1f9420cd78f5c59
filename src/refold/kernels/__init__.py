"""Hot loops as plain Python functions that emit SIMD code, which LLVM compiles.

A kernel runs once, on `Value`s that stand for registers, and each operation on them emits an
instruction. Python's own `if` and `for` therefore shape the code, while `when` and `loop` run in
it. Unlike a loop that a compiler may or may not vectorize, this always gives vector code, and it
compiles in milliseconds, so nothing is cached on disk.

docs/contributing/kernels.md shows how to write one.
"""
