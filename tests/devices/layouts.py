"""Where tensor-core instructions keep each element. test_layouts.py checks these against CuTe."""

from typing import NamedTuple

import numpy as np

_LANE = np.arange(32)[:, None]
_G, _T = _LANE // 4, _LANE % 4


def a_fragment(per_register):
    """The row and depth of each [lane, element]."""
    register, element = np.divmod(np.arange(4 * per_register), per_register)
    return _G + 8 * (register % 2), per_register * (_T + 4 * (register // 2)) + element


def b_fragment(per_register):
    """The column and depth of each [lane, element]."""
    register, element = np.divmod(np.arange(2 * per_register), per_register)
    return _G + 0 * register, per_register * (_T + 4 * register) + element


def sum_fragment(columns=8):
    """The row and column of each [lane, accumulator]."""
    i = np.arange(columns // 2)
    return _G + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * _T + i % 2


def for_warpgroup(fragment):
    """The same for 128 threads, where each warp has the next 16 rows."""
    rows, others = fragment
    return np.concatenate([rows + 16 * warp for warp in range(4)]), np.tile(others, (4, 1))


def ldmatrix_fragment(count, transpose):
    """The lane whose address is read, and the 16-bit column, of each [lane, element]."""
    matrix, element = np.divmod(np.arange(2 * count), 2)
    row, column = _G + 0 * element, 2 * _T + element
    return (8 * matrix + column, row) if transpose else (8 * matrix + row, column)


def swizzled(offsets, swizzle):
    return offsets ^ (offsets >> 3 & max(swizzle - 16, 0))


class SharedOperand(NamedTuple):
    offsets: np.ndarray
    """Of each [row, depth], in bytes."""
    stride: int
    leading: int


def shared_operand(rows, depth, itemsize, swizzle, transposed):
    """An operand of wgmma, as blocks of 8 lines that run first across the rows."""
    line = max(swizzle, 16)
    row, k = np.indices((rows, depth))
    if transposed:
        block, byte = np.divmod(row * itemsize, line)
        offsets = k // 8 * rows * 16 + block * 8 * line + k % 8 * line + byte
    else:
        block, byte = np.divmod(k * itemsize, line)
        offsets = block * rows * line + row * line + byte
    if not swizzle:
        return SharedOperand(offsets, 128, rows * 16)
    steps = (rows * 16, 8 * line) if transposed else (8 * line, 16)
    return SharedOperand(swizzled(offsets, swizzle), *steps)
