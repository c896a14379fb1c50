"""Device functions for a small symmetric matrix that one program holds in registers.

Up to a warp's width it is a tuple of rows. Each row then lies along the lanes of every warp, and
values move by shuffles, with no barrier. A larger one is a 2-D tensor, which the warps share.
"""

import triton
import triton.language as tl

from .values import cells_of, passed, symmetric

_LANES = tl.constexpr(32)


@triton.jit
def load(address, tasks, P: tl.constexpr, SYMMETRIC: tl.constexpr):
    """The symmetric part of a (tasks, tasks) matrix, padded with zeros."""
    if P > _LANES:
        cells, inside = cells_of(tasks, P)
        matrix = tl.load(address + cells, inside, other=0)
        if not SYMMETRIC:
            matrix = symmetric(matrix)
    else:
        index = tl.arange(0, P)
        matrix = ()
        for i in tl.static_range(P):
            inside = (index < tasks) & (tasks > i)
            row = tl.load(address + tasks * i + index, inside, other=0)
            if not SYMMETRIC:
                row = 0.5 * row + 0.5 * tl.load(address + index * tasks + i, inside, other=0)
            matrix += (row,)
    return matrix


@triton.jit
def scaled(matrix, left, right, diagonal):
    """diag(left) × matrix × diag(right) in float32, with `diagonal` in the place of its own."""
    P: tl.constexpr = left.shape[0]
    index = tl.arange(0, P)
    if P > _LANES:
        entries = (matrix * passed(left)[:, None] * passed(right)[None, :]).to(tl.float32)
        result = tl.where(index[:, None] == index[None, :], passed(diagonal)[None, :], entries)
    else:
        result = ()
        for i in tl.static_range(P):
            row = (matrix[i] * entry(left, i) * right).to(tl.float32)
            result += (tl.where(index == i, diagonal, row),)
    return result


@triton.jit
def row_of(matrix, place, P: tl.constexpr):
    if P > _LANES:
        row = _sum_of_rows(tl.where((tl.arange(0, P) == place)[:, None], matrix, 0))
    else:
        row = matrix[0]
        for i in tl.static_range(1, P):
            row = tl.where(place == i, matrix[i], row)
    return row


@triton.jit
def plus_outer(matrix, left, right):
    """matrix + left × rightᵀ."""
    P: tl.constexpr = left.shape[0]
    if P > _LANES:
        result = tl.fma(left[:, None], right[None, :], matrix)
    else:
        result = ()
        for i in tl.static_range(P):
            result += (tl.fma(entry(left, i), right, matrix[i]),)
    return result


@triton.jit
def times(matrix, vector):
    P: tl.constexpr = vector.shape[0]
    if P > _LANES:
        product = _sum_of_rows(matrix * passed(vector)[:, None])
    else:
        product = matrix[0] * entry(vector, 0)
        for i in tl.static_range(1, P):
            product = tl.fma(matrix[i], entry(vector, i), product)
    return product


@triton.jit
def _sum_of_rows(matrix):
    """In two stages, so that a thread has several short chains of additions and not a long one."""
    P: tl.constexpr = matrix.shape[0]
    return tl.sum(tl.sum(tl.reshape(matrix, (P // 8, 8, P)), 0), 0)


@triton.jit
def entry(vector, place):
    """One entry of `vector`, repeated along it."""
    return tl.gather(vector, tl.full(vector.shape, place, tl.int32), 0)
