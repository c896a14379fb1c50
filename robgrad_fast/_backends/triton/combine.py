"""The kernel for Jᵀw. Each program takes a span of columns, and goes down the rows a few at a time.

A column is read in full before it is written, and by one program only, so the direction may take
the place of a row.
"""

import triton
import triton.language as tl

from . import tiles
from .launch import kernel
from .tree import TICKETS

WARPS = 4
# By the size of an element: enough for the streaming loops. With 96, five programs fit at once.
REGISTERS = {2: 96, 4: 96, 8: 128}
WIDTH = tl.constexpr(1024)  # one 16-byte load by every thread, for a 16-bit dtype
_STRIDED_WIDTH = tl.constexpr(512)
_ROWS = tl.constexpr(4)  # in flight at once


@kernel
def combine_kernel(
    header,
    weights,
    skips_zeros: tl.int32,  # J is known to be finite, so a row of weight 0 need not be read
    blocks: tl.int32,
    tasks: tl.int32,
    span: tl.int64,
    address: tl.int64,
    row_bytes: tl.int64,
    stride: tl.int64,
    size: tl.int64,
    dense_layout: tl.int32,
    out_address: tl.int64,
    out_stride: tl.int64,
    DTYPE: tl.constexpr,
):
    table = header + TICKETS
    first = tl.program_id(0).to(tl.int64) * span
    last = first + span
    dense = address, row_bytes.to(tl.int64), stride, out_address, out_stride
    factors = weights, skips_zeros
    block = tiles.block_at(table, blocks, first)
    more = first < last
    while more:
        entry, layout, column, end, more = tiles.open_block(
            table, blocks, block, tasks, first, last, size, dense_layout, tiles.WRITE_LAYOUT
        )
        source = table, entry, blocks, tasks
        while (layout == tiles.ALIGNED) & (column + WIDTH <= end):
            _combine_tile(source, dense, factors, column, end, DTYPE, WIDTH, tiles.ALIGNED)
            column += WIDTH
        while (layout != tiles.STRIDED) & (column < end):
            _combine_tile(source, dense, factors, column, end, DTYPE, WIDTH, tiles.CONSECUTIVE)
            column += WIDTH
        while column < end:
            _combine_strided(source, dense, factors, column, end, DTYPE)
            column += _STRIDED_WIDTH
        block += 1


@triton.jit
def _combine_tile(
    source,
    dense,
    factors,
    column,
    end,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
):
    _, entry, blocks, tasks = source
    address, row_bytes, _, out_address, _ = dense
    weights, skips_zeros = factors
    inside = tiles.inside(tl.arange(0, WIDTH)[None, :], column, end, WIDTH, LAYOUT)
    total = tl.zeros((1, WIDTH), tl.float64 if DTYPE.is_fp64() else tl.float32)
    row = tl.zeros((), tl.int32)
    while row < tasks:
        rows = row + tl.arange(0, _ROWS)
        addresses = tiles.addresses_of(
            entry, blocks, rows, rows < tasks, address + rows * row_bytes
        )
        weight = tl.load(weights + rows, rows < tasks, other=0)
        read = (addresses != 0) & ((weight != 0) | (skips_zeros == 0))
        pointers = _locate(addresses, column, DTYPE, WIDTH, LAYOUT)
        values = tiles.widen(tl.load(pointers, read[:, None] & inside, other=0))
        total += tl.sum(tl.where(read, weight, 0).to(total.dtype)[:, None] * values, 0)[None, :]
        row += _ROWS
    out = tasks + tl.arange(0, 1)
    target = tiles.addresses_of(entry, blocks, out, out == tasks, out_address)
    places = _locate(target, column, DTYPE, WIDTH, LAYOUT)
    tl.store(places, tiles.narrow(total, DTYPE), inside)


@triton.jit
def _locate(addresses, column, DTYPE: tl.constexpr, WIDTH: tl.constexpr, LAYOUT: tl.constexpr):
    starts = tiles.pointers_to(addresses, DTYPE, LAYOUT)[:, None]
    return tiles.tile_at(starts, column, WIDTH) + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _combine_strided(source, dense, factors, column, end, DTYPE: tl.constexpr):
    """A row at a time. Given several, the compiler would spread them over the threads, and sum
    them through shared memory."""
    _, entry, blocks, tasks = source
    address, row_bytes, stride, out_address, out_stride = dense
    weights, skips_zeros = factors
    columns = column + tl.arange(0, _STRIDED_WIDTH)
    total = tl.zeros((_STRIDED_WIDTH,), tl.float64 if DTYPE.is_fp64() else tl.float32)
    row = tl.zeros((), tl.int32)
    while row < tasks:
        start = tiles.addresses_of(entry, blocks, row, row < tasks, address + row * row_bytes)
        weight = tl.load(weights + row)
        if (start != 0) & ((weight != 0) | (skips_zeros == 0)):
            pointers = _locate_strided(source, row, start, stride, columns, DTYPE)
            total += weight.to(total.dtype) * tiles.widen(tl.load(pointers, columns < end, other=0))
        row += 1
    target = tiles.addresses_of(entry, blocks, tasks, tasks > 0, out_address)
    places = _locate_strided(source, tasks, target, out_stride, columns, DTYPE)
    tl.store(places, tiles.narrow(total, DTYPE), columns < end)


@triton.jit
def _locate_strided(source, row, start, stride, columns, DTYPE: tl.constexpr):
    table, entry, blocks, tasks = source
    offsets = tiles.strided_offsets(table, entry, blocks, tasks, row, columns, stride)
    return tiles.pointers_to(start, DTYPE, tiles.STRIDED) + offsets
