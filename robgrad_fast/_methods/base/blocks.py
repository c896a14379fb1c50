"""One parameter's columns of J, a few at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# The most entries of J that a method is given at once: what fits in a CPU's cache, and on a GPU
# enough that its operations take longer than their launches.
_CPU_BLOCK = 1 << 18
_DEVICE_BLOCK = 1 << 24


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def block_size(like: Tensor) -> int:
    return _CPU_BLOCK if like.is_cpu else _DEVICE_BLOCK


def column_blocks(entries: Sequence[Tensor | None], like: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """New (rows, m) blocks in float32 or float64, each with its place in the flat parameter.

    An entry of None stands for zeros of the size of `like`.
    """
    size, width = like.numel(), block_size(like) // len(entries)
    zeros = like.new_zeros(()).expand(size)
    flat = [zeros if entry is None else entry.reshape(-1) for entry in entries]
    for start in range(0, size, width):
        place = slice(start, start + width)
        block = torch.stack(flat if size <= width else [entry[place] for entry in flat])
        yield place, block.to(working_dtype(like.dtype))
