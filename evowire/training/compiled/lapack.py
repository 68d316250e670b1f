"""Bindings to SciPy's BLAS and LAPACK routines, which kernels can call without the GIL.

Matrices are C-ordered. The routines read and write only the upper triangle of a symmetric matrix.
"""

from typing import Any

import numpy as np
from llvmlite import binding
from numba import types
from numba.extending import get_cython_function_address

from evowire.training.compiled.jit import compile_kernel


def _bind_routine(library: str, name: str, argument_count: int) -> Any:
    """Return routine `name` of `library` ("blas" or "lapack") as a Numba external function.

    It takes `argument_count` pointers. It is linked by symbol name, because Numba cannot cache
    callers of a raw address.
    """
    symbol = f"evowire_{name}"
    binding.add_symbol(symbol, get_cython_function_address(f"scipy.linalg.cython_{library}", name))
    return types.ExternalFunction(symbol, types.void(*[types.voidptr] * argument_count))


_ssyrk = _bind_routine("blas", "ssyrk", 10)
_dpotrf = _bind_routine("lapack", "dpotrf", 5)
_dpotri = _bind_routine("lapack", "dpotri", 5)
# Fortran is column-major, so its lower triangle is the upper triangle of a C-ordered matrix.
_LOWER = np.frombuffer(b"L", np.uint8)
_TRANSPOSED = np.frombuffer(b"T", np.uint8)
_ONE = np.ones(1, np.float32)
_ZERO = np.zeros(1, np.float32)


@compile_kernel
def compute_gram_matrix(matrix: np.ndarray, column_count: int, result: np.ndarray) -> None:
    """Set the upper triangle of `result` to A @ A.T, for float32 A = `matrix[:, :column_count]`."""
    dimensions = np.zeros(3, np.int32)
    dimensions[0] = len(matrix)
    dimensions[1] = column_count
    dimensions[2] = matrix.shape[1]
    row_count_pointer = dimensions.ctypes
    column_count_pointer = dimensions[1:].ctypes
    stride_pointer = dimensions[2:].ctypes
    _ssyrk(
        _LOWER.ctypes,
        _TRANSPOSED.ctypes,
        row_count_pointer,
        column_count_pointer,
        _ONE.ctypes,
        matrix.ctypes,
        stride_pointer,
        _ZERO.ctypes,
        result.ctypes,
        row_count_pointer,
    )


@compile_kernel
def factorize_cholesky(matrix: np.ndarray, invert: bool) -> bool:
    """Overwrite `matrix` with U such that UᵀU = `matrix`, or with its full inverse if `invert`.

    Return False if `matrix` is not positive definite or not finite.
    """
    order = np.zeros(1, np.int32)
    order[0] = len(matrix)
    status = np.zeros(1, np.int32)
    _dpotrf(_LOWER.ctypes, order.ctypes, matrix.ctypes, order.ctypes, status.ctypes)
    if invert and status[0] == 0:
        _dpotri(_LOWER.ctypes, order.ctypes, matrix.ctypes, order.ctypes, status.ctypes)
        for row in range(len(matrix)):
            for column in range(row):
                matrix[row, column] = matrix[column, row]
    return bool(status[0] == 0 and np.isfinite(matrix[-1, -1]))
