"""Device functions for G = JJᵀ.

Each program streams its span of columns into float64 sums. J's rows are cut into strips of one
height, a power of two, and G into the square blocks on and below its diagonal, row by row. So 40
rows cost 6 blocks of 16 × 16, where one padded block would cost 16. `DOTS`, chosen in shapes.py,
says how a tile's products are formed:

    0       for few rows: each thread multiplies the pairs of rows in its own columns
    1       all warps share one `tl.dot`
    more    each warp takes `tl.dot` of its own columns
"""

import triton
import triton.language as tl

from . import tiles

# Flush to float64 after this many tiles, so that rounding does not grow with n.
_FLUSH = tl.constexpr(32)
_FLOAT64_TILES = tl.constexpr(256)


@triton.jit
def program_gram(
    table,
    blocks,
    tasks,
    span,
    dense,
    DTYPE: tl.constexpr,
    HEIGHT: tl.constexpr,
    STRIPS: tl.constexpr,
    WIDTH: tl.constexpr,
    NARROW: tl.constexpr,
    DOTS: tl.constexpr,
):
    """`span_gram` of this program's `span` columns."""
    first = tl.program_id(0).to(tl.int64) * span
    last = first + span
    shape: tl.constexpr = (DOTS, HEIGHT, HEIGHT) if DOTS > 1 else (HEIGHT, HEIGHT)
    totals = _zeros(STRIPS, shape, tl.float64)
    source = table, blocks, tasks, dense
    if DTYPE.is_fp64():
        # There is no wider type to flush to, so a third level of sums keeps each of them short.
        while first < last:
            end = tl.minimum(first + _FLOAT64_TILES * WIDTH, last)
            part = _zeros(STRIPS, shape, tl.float64)
            part = span_gram(part, source, first, end, DTYPE, STRIPS, WIDTH, NARROW, DOTS)
            totals = _added(totals, part)
            first = end
    else:
        totals = span_gram(totals, source, first, last, DTYPE, STRIPS, WIDTH, NARROW, DOTS)
    sums = ()
    for i in tl.static_range(len(totals)):
        sums += (tl.sum(totals[i], 0) if DOTS > 1 else totals[i],)
    return sums


@triton.jit
def span_gram(
    totals,
    jacobian,
    first,
    last,
    DTYPE: tl.constexpr,
    STRIPS: tl.constexpr,
    WIDTH: tl.constexpr,
    NARROW: tl.constexpr,
    DOTS: tl.constexpr,
):
    """Adds the columns [first, last). Of a block on G's diagonal, the symmetric part counts."""
    HEIGHT: tl.constexpr = totals[0].shape[1]
    table, blocks, tasks, dense = jacobian
    address, row_bytes, stride, size, dense_layout = dense
    block = tiles.block_at(table, blocks, first)
    more = first < last
    while more:
        entry, layout, begin, end, more = tiles.open_block(
            table, blocks, block, tasks, first, last, size, dense_layout, tiles.READ_LAYOUT
        )
        source = entry, blocks, tasks, address, row_bytes
        # Whole aligned tiles go first. What they leave is taken by the other two loops.
        split = tl.maximum(tl.where(layout == tiles.ALIGNED, end // WIDTH * WIDTH, 0), begin)
        strided = layout == tiles.STRIDED
        # `_load_pieces` reads only whole tiles: it has no register left to mask columns with.
        column = tl.where(strided, split, end // NARROW * NARROW if DOTS > 1 else end)
        column = tl.maximum(column, split)
        listed, step = tl.where(strided, blocks, 0), tl.where(strided, stride, 1)
        if DOTS == 0:
            total = _pairs(totals[0], source, begin, split, DTYPE, WIDTH, tiles.ALIGNED)
            totals = (_pairs(total, source, split, column, DTYPE, WIDTH, tiles.CONSECUTIVE),)
        else:
            totals = _dots(totals, source, begin, split, DTYPE, STRIPS, WIDTH, DOTS, tiles.ALIGNED)
            totals = _dots(
                totals, source, split, column, DTYPE, STRIPS, NARROW, DOTS, tiles.CONSECUTIVE
            )
        while column < end:
            columns = column + tl.arange(0, NARROW)
            tile = ()
            for strip in tl.static_range(STRIPS):
                rows = tl.arange(strip * HEIGHT, (strip + 1) * HEIGHT)
                starts, present = _starts(source, rows, DTYPE, tiles.STRIDED)
                offsets = tiles.strided_offsets(
                    table, entry, listed, tasks, rows[:, None], columns[None, :], step
                )
                mask = present[:, None] & (columns < end)[None, :]
                tile += (_by_warp(tl.load(starts[:, None] + offsets, mask, other=0), DOTS),)
            if DOTS == 0:
                values = tiles.widen(tile[0])
                products = tl.sum(values[:, None, :] * values[None, :, :], 2)
                totals = (totals[0] + products.to(tl.float64),)
            else:
                totals = _added(totals, _flushed(_half_products(tile)))
            column += NARROW
        block += 1
    return totals


@triton.jit
def _starts(source, rows, DTYPE: tl.constexpr, LAYOUT: tl.constexpr):
    """Pointers to a block's rows, and which of them have a gradient."""
    entry, blocks, tasks, address, row_bytes = source
    addresses = tiles.addresses_of(entry, blocks, rows, rows < tasks, address + rows * row_bytes)
    return tiles.pointers_to(addresses, DTYPE, LAYOUT), addresses != 0


@triton.jit
def _pairs(
    total, source, column, end, DTYPE: tl.constexpr, WIDTH: tl.constexpr, LAYOUT: tl.constexpr
):
    """Adds consecutive columns, with a running sum for each pair of rows in each thread.

    Each row is a tensor of its own, shaped so that the axis to sum over lies within a thread. With
    the rows in one tensor, the compiler sends every tile through shared memory.
    """
    P: tl.constexpr = total.shape[0]
    RUN: tl.constexpr = 128 // DTYPE.primitive_bitwidth  # the elements in 16 bytes
    LANES: tl.constexpr = WIDTH // RUN
    AXIS: tl.constexpr = 1 if LAYOUT == tiles.ALIGNED else 0
    if LAYOUT == tiles.ALIGNED:
        offsets = tl.arange(0, LANES)[:, None] * RUN + tl.arange(0, RUN)[None, :]
    else:
        offsets = tl.arange(0, RUN)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    index = tl.arange(0, P)
    while column < end:
        run_end = tl.minimum(column + _FLUSH * WIDTH, end)
        rows = ()
        for i in tl.static_range(P):
            rows += (_starts(source, tl.full((), i, tl.int32), DTYPE, LAYOUT),)
        zeros = tl.zeros((LANES,), tl.float64 if DTYPE.is_fp64() else tl.float32)
        sums = ()
        for _ in tl.static_range(P * (P + 1) // 2):
            sums += (zeros,)
        while column < run_end:
            sums = _add_pairs(sums, rows, offsets, column, end, AXIS, LAYOUT)
            column += WIDTH
        for i in tl.static_range(P):
            for j in tl.static_range(i + 1):
                # A tree over the threads adds little rounding, and float64 is slow on most GPUs.
                entry = tl.sum(sums[i * (i + 1) // 2 + j], 0).to(tl.float64) * (1 if i == j else 2)
                total += tl.where((index == i)[:, None] & (index == j)[None, :], entry, 0)
    return total


@triton.jit
def _add_pairs(sums, rows, offsets, column, end, AXIS: tl.constexpr, LAYOUT: tl.constexpr):
    WIDTH: tl.constexpr = offsets.shape[0] * offsets.shape[1]
    inside = tiles.inside(offsets, column, end, WIDTH, LAYOUT)
    values = ()
    for i in tl.static_range(len(rows)):
        pointers = tiles.tile_at(rows[i][0], column, WIDTH) + offsets
        values += (tiles.widen(tl.load(pointers, rows[i][1] & inside, other=0)),)
    added = ()
    for i in tl.static_range(len(rows)):
        for j in tl.static_range(i + 1):
            added += (sums[i * (i + 1) // 2 + j] + tl.sum(values[i] * values[j], AXIS),)
    return added


@triton.jit
def _dots(
    totals,
    source,
    column,
    end,
    DTYPE: tl.constexpr,
    STRIPS: tl.constexpr,
    WIDTH: tl.constexpr,
    DOTS: tl.constexpr,
    LAYOUT: tl.constexpr,
):
    """Adds consecutive columns. The next tile is always in flight while this one is multiplied."""
    HEIGHT: tl.constexpr = totals[0].shape[1]
    if column < end:
        strips = ()
        for strip in tl.static_range(STRIPS):
            rows = tl.arange(strip * HEIGHT, (strip + 1) * HEIGHT)
            if DOTS > 1:
                strips += (_piece_starts(source, rows, DTYPE, WIDTH, LAYOUT),)
            else:
                strips += (_starts(source, rows, DTYPE, LAYOUT),)
        tile = _load_tile(strips, column, end, HEIGHT, WIDTH, DOTS, LAYOUT)
        while column < end:
            run_end = tl.minimum(column + _FLUSH * WIDTH, end)
            sums = _zeros(STRIPS, totals[0].shape, tl.float64 if DTYPE.is_fp64() else tl.float32)
            while column < run_end:
                column += WIDTH
                upcoming = _load_tile(strips, column, end, HEIGHT, WIDTH, DOTS, LAYOUT)
                sums = _added(sums, _half_products(tile))
                tile = upcoming
            totals = _added(totals, _flushed(sums))
    return totals


@triton.jit
def _load_tile(
    strips,
    column,
    end,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DOTS: tl.constexpr,
    LAYOUT: tl.constexpr,
):
    tile = ()
    for i in tl.static_range(len(strips)):
        starts, present = strips[i]
        if DOTS > 1:
            tile += (_load_pieces(starts, present, column, end, HEIGHT, WIDTH, DOTS),)
        else:
            tile += (_load(starts, present, column, end, WIDTH, LAYOUT),)
    return tile


@triton.jit
def _by_warp(strip, DOTS: tl.constexpr):
    if DOTS > 1:
        strip = tl.reshape(strip, (strip.shape[0], DOTS, strip.shape[1] // DOTS))
        strip = tl.permute(strip, (1, 0, 2))
    return strip


@triton.jit
def _piece_starts(source, rows, DTYPE: tl.constexpr, WIDTH: tl.constexpr, LAYOUT: tl.constexpr):
    """`_starts` for each piece that `_load_pieces` reads."""
    entry, blocks, tasks, address, row_bytes = source
    GROUPS: tl.constexpr = rows.shape[0] // 8
    PIECES: tl.constexpr = WIDTH // (
        512 // DTYPE.primitive_bitwidth if LAYOUT == tiles.ALIGNED else 4
    )
    addresses = tiles.addresses_of(entry, blocks, rows, rows < tasks, address + rows * row_bytes)
    addresses = tl.broadcast_to(tl.reshape(addresses, (GROUPS, 8))[:, None, :], (GROUPS, PIECES, 8))
    addresses = tl.reshape(addresses, (GROUPS * PIECES * 8,))
    return tiles.pointers_to(addresses, DTYPE, LAYOUT), addresses != 0


@triton.jit
def _load_pieces(
    starts,
    present,
    column,
    end,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DOTS: tl.constexpr,
):
    """A strip as `_by_warp` gives it, but for the order of its columns, on which G does not depend.

    A tensor core wants 8 rows across a warp, with 4 lanes to a row. A piece is what 4 lanes load at
    once. Read 8 rows at a time, each value lands where it is needed, without shared memory.
    """
    PIECES: tl.constexpr = starts.shape[0] // HEIGHT  # in a row
    LENGTH: tl.constexpr = WIDTH // PIECES
    piece = tl.arange(0, HEIGHT * PIECES)[:, None] // 8 % PIECES
    first = piece % DOTS * (WIDTH // DOTS) + piece // DOTS * LENGTH
    offsets = first + tl.arange(0, LENGTH)[None, :]
    mask = present[:, None] & (column < end)
    pieces = tl.load(tiles.tile_at(starts[:, None], column, WIDTH) + offsets, mask, other=0)
    pieces = tl.reshape(pieces, (HEIGHT // 8, PIECES // DOTS, DOTS, 8, 4, LENGTH // 4))
    return tl.reshape(tl.permute(pieces, (2, 0, 3, 1, 5, 4)), (DOTS, HEIGHT, WIDTH // DOTS))


@triton.jit
def _load(starts, present, column, end, WIDTH: tl.constexpr, LAYOUT: tl.constexpr):
    P: tl.constexpr = starts.shape[0]
    if LAYOUT == tiles.ALIGNED:
        offsets = tl.arange(0, WIDTH)[None, :]
        mask = present[:, None] & tiles.inside(offsets, column, end, WIDTH, LAYOUT)
        tile = tl.load(tiles.tile_at(starts[:, None], column, WIDTH) + offsets, mask, other=0)
    else:
        # Threads lie along the last axis first. If it is short, each thread reads few rows, and
        # their addresses fit in its registers. It is never under a 32-byte sector.
        BYTES: tl.constexpr = starts.dtype.element_ty.primitive_bitwidth // 8
        RUN: tl.constexpr = min(WIDTH, 2048 // (P * BYTES))
        offsets = tl.arange(0, WIDTH // RUN)[:, None, None] * RUN + tl.arange(0, RUN)[None, None, :]
        mask = present[None, :, None] & tiles.inside(offsets, column, end, WIDTH, LAYOUT)
        runs = tl.load(tiles.tile_at(starts[None, :, None], column, WIDTH) + offsets, mask, other=0)
        tile = tl.reshape(tl.permute(runs, (1, 0, 2)), (P, WIDTH))
    return tile


@triton.jit
def _half_products(tile):
    """For each block of tile × tileᵀ, half of it.

    Tensor cores round towards zero, which biases a sum of 64 squares by about 5e-7, so they are
    given no more. Halving the result stops the compiler from folding the running sum into the dot.
    """
    highs, lows, halves = (), (), ()
    for a in tl.static_range(len(tile)):
        values = tiles.widen(tile[a])
        high = values
        if tile[a].dtype.is_fp32():
            # Tensor cores keep 11 bits, which hold both 16-bit types. With x = h + l, xy is
            # hh' + hl' + lh' to within 2⁻²². On the diagonal the last two mirror each other.
            bits = values.to(tl.int32, bitcast=True)
            high = ((bits + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
            lows += (values - high,)
        highs += (high,)
        for b in tl.static_range(a + 1):
            if tile[a].dtype.is_fp32():
                # The small terms go first, where their rounding does no harm.
                small = _dot(high, lows[b], None, "tf32")
                small = 2 * small if a == b else _dot(lows[a], highs[b], small, "tf32")
                products = _dot(high, highs[b], small, "tf32")
            else:
                products = _dot(high, highs[b], None, "ieee" if high.dtype.is_fp64() else "tf32")
            halves += (0.5 * products,)
    return halves


@triton.jit
def _dot(left, right, start, PRECISION: tl.constexpr):
    if len(right.shape) == 3:
        transposed = tl.permute(right, (0, 2, 1))
    else:
        transposed = tl.permute(right, (1, 0))
    return tl.dot(left, transposed, start, input_precision=PRECISION)


@triton.jit
def _flushed(halves):
    blocks = ()
    for i in tl.static_range(len(halves)):
        blocks += (2 * halves[i].to(tl.float64),)
    return blocks


@triton.jit
def _zeros(STRIPS: tl.constexpr, SHAPE: tl.constexpr, DTYPE: tl.constexpr):
    blocks = ()
    for _ in tl.static_range(STRIPS * (STRIPS + 1) // 2):
        blocks += (tl.zeros(SHAPE, DTYPE),)
    return blocks


@triton.jit
def _added(blocks, others):
    sums = ()
    for i in tl.static_range(len(blocks)):
        sums += (blocks[i] + others[i],)
    return sums
