"""Rounding with error feedback, as in GPTQ and LDLQ, into the blocks of any type.

With inputs of covariance `H = L Lᵀ`, an error `E` in a matrix costs `‖E L‖²` in its outputs. `L` is
lower triangular, so columns are rounded from its last to its first, each at the value that best
makes up for the errors so far. Arrays here are transposed: a column of the matrix is a row.
"""
