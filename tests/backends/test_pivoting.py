"""Which QPs the quick solver on a GPU takes, and which it leaves to the active-set method."""

import pytest
import torch

import robgrad_fast as rf
from tests.backends.devices import TRITON as DEVICE

if DEVICE is None:
    pytest.skip("Triton cannot run here", allow_module_level=True)

import triton
import triton.language as tl

from robgrad_fast._backends.triton.pivoting import try_simplex
from robgrad_fast._backends.triton.shapes import padded


@triton.jit(do_not_specialize=["tasks"])
def quick_kernel(gram, linear, point, solved, tasks, P: tl.constexpr):
    index, one = tl.arange(0, P), tl.full((), 1, tl.float64)
    slopes = tl.load(linear + index, index < tasks, other=0)
    units = tl.full((P,), 1, tl.float64)
    solution, success = try_simplex(gram, tasks, one, units, 0 * one, slopes, False)
    tl.store(point + index, solution, index < tasks)
    tl.store(solved, success)


def quick(gram, linear):
    """The point on the simplex that minimises x·Gx/2 + linear·x, or None if it gives up."""
    gram, linear = (torch.as_tensor(x, dtype=torch.float64, device=DEVICE) for x in (gram, linear))
    point, solved = torch.empty_like(linear), torch.empty((), dtype=torch.bool, device=DEVICE)
    arguments = gram, linear, point, solved, len(gram), padded(len(gram))
    quick_kernel[(1,)](*arguments, enable_fp_fusion=False)
    return point.cpu() if solved else None


@pytest.mark.parametrize("tasks", [11, 40])
@pytest.mark.parametrize("kind", ["positive", "some zero", "correlated", "spread", "tiny", "huge"])
def test_it_solves_a_well_conditioned_problem_to_rounding(tasks, kind):
    J = torch.randn(tasks, 4 * tasks, dtype=torch.float64) / (4 * tasks) ** 0.5
    losses = torch.rand(tasks, dtype=torch.float64) * (0.01 / tasks if kind == "positive" else 1)
    if kind == "positive":
        J = torch.eye(tasks) + 0.1 * J[:, :tasks]
    elif kind == "correlated":
        J += torch.randn(tasks, 1) * J[0]
    elif kind == "spread":
        J *= torch.logspace(-6, 6, tasks)[:, None]
        losses *= 1e-12
    scale = {"tiny": 1e-200, "huge": 1e200}.get(kind, 1.0)
    expected = rf.reference.simplex_qp(J @ J.T, losses, alpha=1.0, beta=0.0)
    point = quick(scale * (J @ J.T), scale * (losses.max() - losses))
    torch.testing.assert_close(point, expected, rtol=1e-11, atol=0)
    assert point.all() == (kind == "positive")


@pytest.mark.parametrize(
    ("gram", "linear"),
    [
        ([[1, 1], [1, 1]], [0, 0]),
        ([[1, 1 + 1e-7], [1 + 1e-7, 1]], [0, 0]),  # the centre is stationary, and the worst point
        ([[0, 0], [0, 0]], [0, 1]),
        ([[-1, 0], [0, 1]], [0, 0]),
        ([[1, torch.inf], [torch.inf, 1]], [0, 9]),
        ([[1, 0], [0, torch.nan]], [0, 9]),
        ([[1, 0], [0, 1]], [0, torch.inf]),
    ],
)
def test_it_leaves_what_is_singular_indefinite_or_not_finite(gram, linear):
    assert quick(gram, linear) is None


@pytest.mark.parametrize("gap", [-1e-9, 1e-9])
def test_a_support_that_float32_cannot_tell_is_never_taken_on_trust(gap):
    point = quick(torch.eye(2), [0, 1 - gap])
    assert point is None or point[1].item() == pytest.approx(max(gap, 0) / 2, abs=1e-15)
