"""Tests for NaN and infinity that are quick on a CPU, and never wait for another device."""

import math

import numpy as np
from torch import Tensor

#: A Python bool, or a 0-d boolean tensor on a device.
Flag = bool | Tensor


def all_finite(*tensors: Tensor) -> Flag:
    """For small float64 tensors. On a CPU, torch's own test takes ten times as long."""
    finite: Flag = True
    for tensor in tensors:
        if not tensor.is_cpu:
            finite = both(finite, tensor.isfinite().all())
        elif tensor.ndim == 1:
            finite = both(finite, all(map(math.isfinite, tensor.tolist())))
        else:
            finite = both(finite, bool(np.isfinite(tensor.numpy()).all()))
    return finite


def both(first: Flag, second: Flag) -> Flag:
    if first is True or second is False:
        return second
    return first if second is True or first is False else first & second
