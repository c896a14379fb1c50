"""The repairs to Triton's interpreter."""

import pytest
import torch

from tests.backends.devices import TRITON

if TRITON != "cpu":
    pytest.skip("needs Triton's interpreter", allow_module_level=True)

import triton
import triton.language as tl

SEVEN = tl.constexpr(7)


@triton.jit
def constant_on_the_left(out):
    x = tl.arange(1, 3)
    place = out + x - 1
    tl.store(place, x + SEVEN * x)
    tl.store(place + 2, x + (SEVEN - x))
    tl.store(place + 4, x + SEVEN // x)
    tl.store(place + 6, x + (SEVEN << x))
    tl.store(place + 8, tl.where((x > 0) & (SEVEN > 4 * x), 1, 0))  # noqa: SIM300


def test_a_constant_may_stand_on_the_left_of_a_tensor():
    out = torch.zeros(10, dtype=torch.int32)
    constant_on_the_left[(1,)](out)
    assert out.tolist() == [8, 16, 7, 7, 8, 5, 15, 30, 1, 0]
