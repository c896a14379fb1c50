"""Device functions that read and check the solvers' small operands."""

import triton
import triton.language as tl

from . import tiles


@triton.jit
def cells_of(tasks, P: tl.constexpr):
    """The offsets of a row-major (tasks, tasks) matrix padded to P, and which are inside it."""
    index = tl.arange(0, P)
    inside = (index < tasks)[:, None] & (index < tasks)[None, :]
    return index[:, None] * tasks + index[None, :], inside


@triton.jit
def symmetric(matrix):
    return 0.5 * matrix + 0.5 * tl.permute(matrix, (1, 0))


@triton.jit
def load_gram(gram, tasks, P: tl.constexpr):
    """G's symmetric part. The threads take a flat tensor's entries in turn, so this order gives
    each row to few of them, and makes a sum along it short."""
    LANES: tl.constexpr = min(P, max(4, 128 // P))  # that share a row
    ROWS: tl.constexpr = min(P, 128 // LANES)  # that the threads cover at once
    turn = tl.arange(0, P * P)
    rows = turn // (P * ROWS) * ROWS + turn // LANES % ROWS
    columns = turn // (ROWS * LANES) % (P // LANES) * LANES + turn % LANES
    inside = (rows < tasks) & (columns < tasks)
    entries = 0.5 * tl.load(gram + rows * tasks + columns, inside, other=0)
    entries += 0.5 * tl.load(gram + columns * tasks + rows, inside, other=0)
    entries = tl.reshape(entries, (P // ROWS, P // LANES, ROWS, LANES))
    return tl.reshape(tl.permute(entries, (0, 2, 1, 3)), (P, P))


@triton.jit
def passed(vector):
    """`vector`, passed between the threads. To spread it over a matrix, the compiler would rather
    have each thread compute again every entry that it needs, with all its loads and divisions."""
    return tl.gather(vector, tl.arange(0, vector.shape[0]), 0)


@triton.jit
def all_finite(matrix, vector):
    """Zero times a value is zero, unless the value is not finite."""
    return tl.sum(tl.sum(0 * matrix, 1) + 0 * vector, 0) == 0


@triton.jit
def read(address, form, index, wanted, absent):
    """Values of a small operand as float64, or `absent` if its address is 0.

    `form` is 4 × its stride + its dtype's place in `FLOAT_DTYPES`. Neither is worth a launch of
    its own to convert, or a kernel of its own.
    """
    address = address.to(tl.int64)
    offsets = index * (form.to(tl.int64) // 4)
    wanted &= address != 0
    values = _read_as(address, offsets, wanted & (form % 4 == 0), tl.float32)
    values += _read_as(address, offsets, wanted & (form % 4 == 1), tl.float64)
    values += _read_as(address, offsets, wanted & (form % 4 == 2), tl.bfloat16)
    values += _read_as(address, offsets, wanted & (form % 4 == 3), tl.float16)
    return tl.where(wanted, values, absent)


@triton.jit
def _read_as(address, offsets, mask, DTYPE: tl.constexpr):
    pointers = tiles.pointers_to(address, DTYPE, tiles.STRIDED) + offsets
    return tiles.widen(tl.load(pointers, mask, other=0)).to(tl.float64)
