"""The sum of the programs' matrices, formed within the launch that computes them.

A matrix travels as its lower triangle, row after row with no padding.
"""

import triton
import triton.language as tl

from .values import cells_of, symmetric

FAN_IN = tl.constexpr(32)  # matrices that one program sums: two levels serve 1,024 programs
TICKETS = tl.constexpr(128)  # 2,048 programs form 64 + 2 + 1 groups


@triton.jit
def split_workspace(header, workspace):
    """J's table and the partial sums. Each follows room for the tickets, which are `header`'s, so
    that without a table one allocation can serve as both."""
    return header + TICKETS, (workspace + TICKETS).to(tl.pointer_type(tl.float64))


@triton.jit
def sum_over_programs(blocks, STRIPS: tl.constexpr, partials, tickets, tasks):
    """Returns the address of the sum of every program's `blocks`, and whether this is the program
    that may read it. `blocks` is as `gram.span_gram` returns it.

    Each program stores its matrix and takes a ticket of its group. The holder of the last ticket
    sums the group in a fixed order and goes up a level, so the bits do not depend on timing. Nobody
    waits, so the programs need not all be resident. `tickets` must be zero at the launch.
    """
    # A cell or two for each thread, which then has the whole group's loads in flight at once.
    AT_ONCE: tl.constexpr = 128 if STRIPS * blocks[0].shape[0] <= 16 else 256
    cells = tasks * (tasks + 1) // 2
    index, count = tl.program_id(0), tl.num_programs(0)
    _store_triangle(blocks, STRIPS, partials + index * cells, tasks)
    holder = count > 0
    while holder & (count > 1):
        # One thread takes the ticket. The barrier puts every thread's stores before its release,
        # and the broadcast of the ticket puts every thread's loads after its acquire.
        tl.debug_barrier()
        index = index // FAN_IN
        members = tl.minimum(count - index * FAN_IN, FAN_IN)
        holder = tl.atomic_add(tickets + index, 1, sem="acq_rel", scope="gpu") == members - 1
        group = partials + index * FAN_IN * cells
        # Each level has slots of its own: other programs may still be reading this one's.
        partials += count * cells
        first = tl.zeros((), tl.int32)
        while holder & (first < cells):
            member, cell = tl.arange(0, FAN_IN)[:, None], first + tl.arange(0, AT_ONCE)
            mask = (member < members) & (cell < cells)[None, :]
            # L1 is not coherent between multiprocessors, and ".cg" goes past it.
            terms = tl.load(group + member * cells + cell[None, :], mask, 0, cache_modifier=".cg")
            tl.store(partials + index * cells + cell, tl.sum(terms, 0), cell < cells)
            first += AT_ONCE
        count = (count + FAN_IN - 1) // FAN_IN
        tickets += count
    return partials, holder


@triton.jit
def _store_triangle(blocks, STRIPS: tl.constexpr, address, tasks):
    HEIGHT: tl.constexpr = blocks[0].shape[0]
    for a in tl.static_range(STRIPS):
        for b in tl.static_range(a + 1):
            block = blocks[a * (a + 1) // 2 + b]
            if a == b:
                block = symmetric(block)
            rows = tl.arange(a * HEIGHT, (a + 1) * HEIGHT)[:, None]
            columns = tl.arange(b * HEIGHT, (b + 1) * HEIGHT)[None, :]
            mask = (rows < tasks) & (columns <= rows)
            tl.store(address + rows * (rows + 1) // 2 + columns, block, mask)


@triton.jit
def store_gram(triangle, earlier, resumes, gram, tasks, P: tl.constexpr):
    """Stores G: the sum at `triangle`, plus `earlier` if the launch `resumes`. All the program's
    threads may then read it."""
    index = tl.arange(0, P)
    rows = tl.maximum(index[:, None], index[None, :])
    columns = tl.minimum(index[:, None], index[None, :])
    cells, inside = cells_of(tasks, P)
    tl.debug_barrier()
    matrix = tl.load(triangle + rows * (rows + 1) // 2 + columns, inside, other=0)
    if resumes != 0:
        matrix += tl.load(earlier + cells, inside, other=0)
    tl.store(gram + cells, matrix, inside)
    tl.debug_barrier()
