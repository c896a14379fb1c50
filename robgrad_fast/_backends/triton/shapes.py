"""The tile that the Gram kernel uses for each task count and dtype.

They are chosen to keep many bytes in flight while the streaming loops compile without spills, which
tests/backends/compilation.py checks. They have not been timed on a GPU.
"""

from typing import NamedTuple

import torch

MOST_TASKS = 64  # that one program can hold
_REGISTERS = 1 << 16  # of a multiprocessor, on every supported GPU


class Shape(NamedTuple):
    rows: int  # the tasks, padded
    width: int
    narrow: int  # the width where loads take more registers: if strided, or for dots unaligned
    dots: int  # decides how the products are formed: see gram.py
    warps: int
    resident: int  # programs on one multiprocessor

    @property
    def registers(self) -> int:
        """The most that a thread may use, if that many programs are to fit."""
        return min(255, _REGISTERS // (32 * self.warps * self.resident) // 8 * 8)


def padded(tasks: int) -> int:
    return max(2, 1 << (tasks - 1).bit_length())


def solver_warps(rows: int) -> int:
    """One warp needs no barriers, but a large matrix needs the registers of more."""
    return {32: 4, 64: 8}.get(rows, 1)


_SINGLE = (
    Shape(2, 2048, 256, 0, 4, 4),
    Shape(4, 1024, 128, 0, 4, 4),
    Shape(8, 512, 32, 0, 4, 3),
    Shape(16, 256, 128, 4, 4, 2),
    Shape(32, 128, 64, 4, 4, 2),
    Shape(64, 64, 32, 1, 8, 1),
)
_HALF = (
    Shape(2, 2048, 256, 0, 4, 4),
    Shape(4, 1024, 128, 0, 4, 4),
    Shape(8, 1024, 32, 0, 4, 2),
    Shape(16, 256, 128, 4, 4, 2),
    Shape(32, 128, 64, 4, 4, 2),
    Shape(64, 64, 64, 1, 4, 2),
)
_DOUBLE = (
    Shape(2, 1024, 256, 0, 4, 4),
    Shape(4, 512, 128, 0, 4, 2),
    Shape(16, 64, 64, 1, 4, 2),
    Shape(32, 32, 32, 1, 4, 2),
    Shape(64, 16, 16, 1, 8, 1),
)
SHAPES = {
    torch.float32: _SINGLE,
    torch.float64: _DOUBLE,
    torch.bfloat16: _HALF,
    torch.float16: _HALF,
}


def shape_for(tasks: int, dtype: torch.dtype) -> Shape:
    return next(shape for shape in SHAPES[dtype] if shape.rows >= tasks)
