"""The dynamic barrier, on problems whose answers have a closed form."""

import pytest
import torch

import robgrad_fast as rf
from tests.methods.catalogue import assert_near, random_rows, tensor
from tests.methods.test_known_answers import GRAM_A, GRAM_B, LOSSES


def descend(method, start, problem, steps=700, rate=0.03):
    """`problem` gives f and J at a point. Returns the last point and weights."""
    x = tensor(start)
    for _ in range(steps):
        losses, J = problem(x)
        weights = method(J @ J.T, losses)
        x = x - rate * weights @ J
    return x, weights


@pytest.mark.parametrize("start", [0.1, 0.8])
@pytest.mark.parametrize("power", [0.5, 1, 2])
def test_a_bound_that_no_fixed_weighting_need_find(power, start):
    def problem(x):
        offsets = x - tensor([1, 0])
        return offsets.abs() ** power, (power * offsets.abs() ** power / offsets)[:, None]

    barrier = rf.DynamicBarrier(0.3**power)
    x, weights = descend(barrier, [start], problem)
    assert_near(x, [0.3], 1e-6)
    assert_near(weights, [1, (0.7 / 0.3) ** (power - 1)], 1e-5)
    assert barrier.kkt < 1e-6


def toy(x):
    offset, residual = x - tensor([2, 1]), x.sum() - 1
    return torch.stack([offset @ offset, residual**2]), 2 * torch.stack(
        [offset, residual.expand(2)]
    )


@pytest.mark.parametrize("start", [[0, 0], [3, 3]])
@pytest.mark.parametrize(
    ("bound", "answer", "multiplier"), [(5, [2, 1], 0), (0.25, [1.25, 0.25], 1.5)]
)
def test_the_nearest_point_of_a_band(start, bound, answer, multiplier):
    x, weights = descend(rf.DynamicBarrier([bound]), start, toy)
    assert_near(x, answer, 1e-6)
    assert_near(weights, [1, multiplier], 1e-6)


@pytest.mark.parametrize("start", [[0, 0], [3, 3]])
@pytest.mark.parametrize("lower_bound", [0.0, None])
def test_lexicographic_order(start, lower_bound):
    barrier = rf.DynamicBarrier.lexicographic(lower_bound, alpha=1.0, beta=0.15)
    assert_near(descend(barrier, start, toy, steps=1100)[0], [1, 0], 1e-6)


@pytest.mark.parametrize(
    ("lower_bound", "expected"),
    [
        (None, "DynamicBarrier.lexicographic(lower_bound=None, alpha=1.0, beta=0.5)"),
        (-1.0, "DynamicBarrier(bounds=[-1.0], alpha=1.0, beta=0.5)"),
    ],
)
def test_the_repr_is_a_call_that_makes_the_same_barrier(lower_bound, expected):
    assert repr(rf.DynamicBarrier.lexicographic(lower_bound, beta=0.5)) == expected


def test_several_bounds_by_name_through_the_balancer(target):
    x = torch.zeros(3, dtype=torch.float64, device=target.device, requires_grad=True)
    barrier = rf.DynamicBarrier({"z": 5.0, "y": -1.0, "x": 0.5}, alpha=2.0, beta=10.0)
    balancer = rf.Balancer([x], barrier, backend=target.backend)
    assert (barrier.kkt, barrier.feasible) == (None, None)
    for _ in range(3):
        x.grad = None
        losses = {"x": x[0], "distance": (x - 2).square().sum(), "y": x[1], "z": x[2]}
        weights = balancer.backward(losses)
        x.data -= 0.5 * x.grad
    assert_near(x.data.cpu(), [0.5, -1, 2])
    assert_near(weights.cpu(), [3, 1, 6, 0])
    assert barrier.feasible
    assert barrier.kkt < 1e-12


@pytest.mark.parametrize(("gram", "score"), [(GRAM_A, 5.071429), (GRAM_B, 1.5)])
def test_the_kkt_score(gram, score):
    barrier = rf.DynamicBarrier([-0.5, 0.75])
    barrier(gram, LOSSES)
    assert_near(barrier.kkt, score, 1e-6)


def test_conflicting_constraints_are_flagged_for_that_step_only():
    barrier, J = rf.DynamicBarrier([0.0, 0.0]), tensor([[0, 1], [1, 0], [-1, 0]])
    assert barrier(J @ J.T, [1.0, 1.0, 1.0]).isfinite().all()
    assert not barrier.feasible
    barrier(J @ J.T, [1.0, -1.0, 1.0])
    assert barrier.feasible


def linear_step(target, rows, bounds, dtype):
    """The weights, the direction and the flag, for losses that are 0 and have these gradients."""
    x = torch.zeros(rows.shape[1], dtype=dtype, device=target.device, requires_grad=True)
    barrier = rf.DynamicBarrier(bounds)
    weights = rf.Balancer([x], barrier, backend=target.backend).backward(rows.to(x) @ x)
    return weights.cpu(), x.grad.cpu().double(), bool(barrier.feasible)


@pytest.mark.parametrize(("constraints", "size"), [(2, 1000), (3, 2), (5, 300)])
def test_float32_rounding_does_not_hide_a_conflict(target, constraints, size):
    for _ in range(8):
        rows = torch.randn(constraints + 2, size, dtype=torch.float64) / size**0.5
        rows[-2] = -(torch.rand(constraints - 1).double() + 0.3) @ rows[1:-2]
        rows[-1] = 0
        bounds = [-1.0] * (constraints + 1)
        expected, direction, _ = linear_step(target, rows, bounds, torch.float64)
        weights, found, feasible = linear_step(target, rows, bounds, torch.float32)
        assert not feasible
        torch.testing.assert_close(weights, expected, rtol=1e-2, atol=0)
        assert (found - direction).norm() < 1e-2 * direction.norm()


def test_nearly_opposed_constraints_are_still_met_in_float32(target):
    rows = tensor([[0, 0], [1, 2**-7], [-1, 2**-7]])
    _, direction, feasible = linear_step(target, rows, [-0.5, -0.5], torch.float32)
    assert feasible
    assert_near(direction, [0, 64], 1e-3)


def test_an_absent_constraint_is_dropped_and_an_absent_objective_is_zero():
    gram, losses = rf.gram(random_rows(3)), torch.ones(3)
    weights = rf.DynamicBarrier([0.0, -1.0], beta=5.0)(gram, losses, present=[True, False, True])
    assert_near(weights[::2], rf.DynamicBarrier([-1.0], beta=5.0)(gram[::2, ::2], losses[::2]))
    weights = rf.DynamicBarrier([0.5, 2.0])(torch.eye(3), losses, present=[False, True, True])
    assert weights.tolist() == [0, 0.5, 0]


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"a": 0.0, "typo": 0.0}, "bounds names 'typo'"),
        ({"a": 0.0}, r"these have none: \['b', 'c'\]"),
        ({"a": 0.0, "b": 0.0, "c": 0.0}, "exactly one task"),
        ([0.0], "each of the 1 bounds, got 3 tasks"),
    ],
)
def test_bounds_that_do_not_fit_the_tasks(bounds, message):
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(ValueError, match=message):
        rf.Balancer([x], rf.DynamicBarrier(bounds)).backward(dict(zip("abc", x, strict=True)))
    assert x.grad is None


def test_bounds_by_name_need_names():
    with pytest.raises(ValueError, match="need a Balancer with named tasks"):
        rf.DynamicBarrier({"b": 0.0})(torch.eye(2), [1.0, 1.0])
