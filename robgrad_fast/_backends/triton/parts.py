"""J as the kernels' arguments."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._extension import _C
from ..._transfer import upload
from ..._types import Direction, Jacobian, Out
from . import tiles, tree

TICKETS: int = tree.TICKETS.value
_ALIGNED, _CONSECUTIVE, _STRIDED = (
    layout.value for layout in (tiles.ALIGNED, tiles.CONSECUTIVE, tiles.STRIDED)
)


class Part(NamedTuple):
    """The parameters of one dtype. The format is described in tiles.py."""

    dtype: torch.dtype
    columns: int
    header: Tensor | None  # the tickets and then the table. A dense J has neither.
    blocks: int
    # A dense J's address, row stride in bytes, column stride, size and layout.
    read: tuple[int, ...] = (0,) * 5
    # The same, with the layout that it shares with the direction, whose address and stride follow.
    write: tuple[int, ...] = (0,) * 7


def describe(
    J: Jacobian, device: torch.device, out: Out, writes: bool
) -> tuple[list[Part], Direction, object]:
    """Checks J and `out`. Returns the parts, the direction, and what keeps their memory alive."""
    if isinstance(J, Tensor):
        J = J.resolve_neg()
    operands = _C.Operands(J)
    direction = operands.direction(out) if writes else []
    if isinstance(J, Tensor):
        return [Part(J.dtype, J.shape[1], None, 0, *dense(J, direction))], direction, operands
    parts = [_listed(*table, device) for table in operands.tables(tiles.GRAIN)]
    return parts or [Part(torch.float32, 0, None, 0)], direction, operands


def _listed(
    dtype: torch.dtype, blocks: int, columns: int, table: bytes, device: torch.device
) -> Part:
    words = torch.frombuffer(bytearray(8 * TICKETS) + table, dtype=torch.int64)
    return Part(dtype, columns, upload(words, device), blocks)


def dense(J: Tensor, direction: Direction) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """`Part.read` and `Part.write`, for a J that is checked and is not a negated view."""
    address, (tasks, size), (row_stride, stride) = J.data_ptr(), J.shape, J.stride()
    row_bytes = row_stride * J.itemsize if tasks > 1 else 0
    layout = _STRIDED if stride != 1 else _CONSECUTIVE if (address | row_bytes) % 16 else _ALIGNED
    read = address, row_bytes, stride, size, layout
    if isinstance(direction, list):
        return read, ()
    target, (step,) = direction.data_ptr(), direction.stride()
    shared = _STRIDED if step != 1 else layout or (_CONSECUTIVE if target % 16 else _ALIGNED)
    return read, (address, row_bytes, stride, size, shared, target, step)
