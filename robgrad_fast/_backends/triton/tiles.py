"""Device functions that find J's columns and load them, for both passes.

A *block* is the columns of one parameter; a dense J is a single block. The blocks are laid end to
end, each rounded up to `GRAIN` columns, and every program takes one span of that line.

A dense J is described by the kernel's arguments. Any other has a table of int64 words, written by
csrc/binding/table.cpp:

    starts    each block's first column on the line
    entries   per block: size, read layout, write layout, outer axes, where its strides are, and
              p + 1 addresses: the rows' (0 for None), then the direction's
    strides   per strided block: p + 1 strides of the innermost axis, and then for each outer axis
              the columns that one step along it covers, and p + 1 strides

Every address and column is int64.
"""

import triton
import triton.language as tl

GRAIN = 4096  # a multiple of every tile's width

# Layouts, from the quickest: consecutive from a multiple of 16 bytes, consecutive, and any.
ALIGNED = tl.constexpr(0)
CONSECUTIVE = tl.constexpr(1)
STRIDED = tl.constexpr(2)

# The fields of an entry.
SIZE = tl.constexpr(0)
READ_LAYOUT = tl.constexpr(1)
WRITE_LAYOUT = tl.constexpr(2)
_OUTER_AXES = tl.constexpr(3)
_STRIDES = tl.constexpr(4)
_ADDRESSES = tl.constexpr(5)

_SEARCH = tl.constexpr(512)


@triton.jit
def block_at(table, blocks, column):
    """Counts the blocks that start by `column`: one round trip to memory, unlike a bisection."""
    count = tl.zeros((), tl.int32)
    first = tl.zeros((), tl.int32)
    while first < blocks:
        index = first + tl.arange(0, _SEARCH)
        starts = tl.load(table + index, mask=index < blocks, other=column + 1)
        count += tl.sum((starts <= column).to(tl.int32), 0)
        first += _SEARCH
    return tl.maximum(count - 1, 0)


@triton.jit
def open_block(table, blocks, block, tasks, first, last, size, layout, LAYOUT_FIELD: tl.constexpr):
    """A block's entry and layout, and which of its columns lie in the span [first, last).

    `blocks` is 0 for a dense J, and `size` and `layout` then stand in for the entry's.
    """
    listed = block < blocks
    entry = table + blocks + block.to(tl.int64) * (tasks + 1 + _ADDRESSES)
    start = tl.load(table + block, mask=listed, other=0)
    following = tl.load(table + block + 1, mask=block + 1 < blocks, other=last)
    size = tl.load(entry + SIZE, mask=listed, other=size)
    layout = tl.load(entry + LAYOUT_FIELD, mask=listed, other=layout)
    begin = tl.maximum(first - start, 0)
    return entry, layout, begin, tl.minimum(last - start, size), following < last


@triton.jit
def addresses_of(entry, blocks, rows, wanted, dense):
    """The addresses of `rows`, where row p is the direction. 0 marks a row of zeros."""
    addresses = tl.load(entry + _ADDRESSES + rows, mask=wanted & (blocks > 0), other=0)
    return tl.where(wanted & (blocks == 0), dense, addresses)


@triton.jit
def strided_offsets(table, entry, blocks, tasks, rows, columns, dense_stride):
    """Where each of `rows` keeps each of `columns`, in elements. The two broadcast."""
    listed = blocks > 0
    rows = tl.minimum(rows, tasks)
    strides = table + tl.load(entry + _STRIDES, mask=listed, other=0)
    innermost = tl.load(strides + rows, mask=listed, other=dense_stride)
    axes = tl.load(entry + _OUTER_AXES, mask=listed, other=0)
    offsets = 0 * innermost * columns
    axis = strides + tasks + 1
    while axes > 0:
        covered = tl.load(axis)
        steps = columns // covered
        columns -= steps * covered
        offsets += tl.load(axis + 1 + rows) * steps
        axis += tasks + 2
        axes -= 1
    return offsets + innermost * columns


@triton.jit
def pointers_to(addresses, DTYPE: tl.constexpr, LAYOUT: tl.constexpr):
    """bfloat16 travels as its bits, because the interpreter rounds it differently from a GPU."""
    element: tl.constexpr = tl.uint16 if DTYPE.is_bf16() else DTYPE
    pointers = addresses.to(tl.pointer_type(element))
    if LAYOUT == ALIGNED:
        pointers = tl.multiple_of(pointers, 16)
    return pointers


@triton.jit
def tile_at(rows, column, WIDTH: tl.constexpr):
    """`column` is a multiple of `WIDTH`. The compiler must see that, to load 16 bytes at once."""
    return rows + column // WIDTH * WIDTH


@triton.jit
def inside(offsets, column, end, WIDTH: tl.constexpr, LAYOUT: tl.constexpr):
    """Which of a tile's columns lie before `end`."""
    if LAYOUT == ALIGNED:
        # These tiles are whole. A mask that varied along the columns would split the loads.
        mask = column < end
    else:
        mask = offsets < tl.minimum(end - column, WIDTH).to(tl.int32)
    return mask


@triton.jit
def widen(values):
    """To float32, or float64 if it is that already."""
    if values.dtype == tl.uint16:
        values = (values.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif values.dtype == tl.float16:
        values = values.to(tl.float32)
    return values


@triton.jit
def narrow(values, DTYPE: tl.constexpr):
    """The inverse of `widen`, rounding to the nearest, and to even on a tie."""
    if DTYPE.is_bf16():
        bits = values.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        result = tl.where(values == values, rounded, 0x7FC0).to(tl.uint16)
    else:
        result = values.to(DTYPE)
    return result
