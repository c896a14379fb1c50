import pytest
import torch

import robgrad_fast as rf
from tests.properties import given, st


def solve(target, gram, losses, previous=None, **coefficients):
    tensors = [
        None if x is None else torch.as_tensor(x, dtype=torch.float64, device=target.device)
        for x in (gram, losses, previous)
    ]
    return rf.simplex_qp(*tensors, **coefficients, backend=target.backend).cpu()


def assert_optimal(weights, gram, losses, previous, alpha, beta):
    """Feasible, and moving weight from any task that has some to any other gains nothing."""
    assert weights.min() >= 0
    assert weights.sum().item() == pytest.approx(1, abs=1e-14)
    regret = losses.max() - losses
    gradient = regret + alpha * gram @ weights + 2 * beta * (weights - previous)
    norms = gram.diagonal().sqrt()
    terms = regret + alpha * norms * (norms @ weights) + 2 * beta
    gains = (gradient[:, None] - gradient)[weights > 0]
    assert (gains <= 1e-12 * (terms[:, None] + terms)[weights > 0]).all()


coefficients = st.sampled_from([0.0, 1e-9, 1e-3, 0.1, 1.0, 1e6])


@given(
    seed=st.integers(0, 2**31),
    tasks=st.integers(1, 24),
    rank=st.integers(1, 30),
    decades=st.sampled_from([0, 2, 6]),
    duplicate=st.sampled_from([None, 1.0, -1.0, 0.0]),
    alpha=coefficients,
    beta=coefficients,
)
def test_the_optimality_conditions_hold(target, seed, tasks, rank, decades, duplicate, alpha, beta):
    torch.manual_seed(seed)
    J = torch.randn(tasks, rank).double() * 10 ** (decades * (2 * torch.rand(tasks, 1) - 1))
    if duplicate is not None:
        J[-1] = duplicate * J[0]
    losses, previous = torch.randn(tasks).double(), (30 * torch.randn(tasks).double()).softmax(0)
    weights = solve(target, J @ J.T, losses, previous, alpha=alpha, beta=beta)
    assert_optimal(weights, J @ J.T, losses, previous, alpha, beta)


@pytest.mark.parametrize(("rank", "beta"), [(1100, 1.0), (1100, 0.0), (20, 0.0), (20, 1e-3)])
def test_1024_tasks(rank, beta):
    J, losses = torch.randn(1024, rank).double(), torch.rand(1024).double()
    weights = rf.simplex_qp(J @ J.T, losses, alpha=0.1, beta=beta)
    assert_optimal(weights, J @ J.T, losses, torch.full_like(losses, 1 / 1024), 0.1, beta)


@given(seed=st.integers(0, 2**31), alpha=coefficients, beta=st.sampled_from([1e-3, 1.0]))
def test_two_tasks_match_the_closed_form(target, seed, alpha, beta):
    torch.manual_seed(seed)
    J, f, previous = torch.randn(2, 9).double(), torch.randn(2).double(), torch.rand(()).item()
    G = J @ J.T
    first = (f[0] - f[1] + alpha * (G[1, 1] - G[0, 1]) + 4 * beta * previous) / (
        alpha * (G[0, 0] - 2 * G[0, 1] + G[1, 1]) + 4 * beta
    )
    weights = solve(target, G, f, [previous, 1 - previous], alpha=alpha, beta=beta)
    assert weights[0].item() == pytest.approx(first.clamp(0, 1).item(), abs=1e-12)


@pytest.mark.parametrize(
    ("gram", "expected"),
    [
        ([[5, -1, -2], [-1, 3, -1], [-2, -1, 5]], [11 / 14, 3 / 14, 0]),
        ([[2, -4, 1], [-4, 10, 0], [1, 0, 9]], [0.875, 0.125, 0]),
    ],
)
def test_known_answers(target, gram, expected):
    weights = solve(target, gram, [1, 0.5, 0.25], alpha=0.1, beta=0.1)
    assert weights.tolist() == pytest.approx(expected, abs=1e-12)


def test_a_constant_added_to_every_loss_changes_nothing(target):
    weights = solve(target, torch.eye(2), [1e12 + 1, 1e12 + 0.5], alpha=1.0, beta=0.0)
    assert weights.tolist() == pytest.approx([0.75, 0.25], abs=1e-12)


def test_with_the_losses_alone_the_worst_tasks_share_the_weight(target):
    assert solve(target, torch.eye(3), [2, 1, 2], alpha=0, beta=0).tolist() == [0.5, 0, 0.5]


def test_previous_need_not_lie_on_the_simplex(target):
    weights = solve(target, torch.eye(2), [0, 0], [-3.0, -3.5], alpha=0.0, beta=1.0)
    assert weights.tolist() == pytest.approx([0.75, 0.25], abs=1e-12)


def test_tensor_coefficients_and_narrow_strided_inputs(target):
    gram = torch.eye(4, dtype=torch.bfloat16, device=target.device)[::2, ::2]
    losses = torch.tensor([1, 9, 0.5], dtype=torch.float16, device=target.device)[::2]
    alpha, beta = torch.tensor([1.0, 0.0], device=target.device)
    weights = rf.simplex_qp(gram, losses, alpha=alpha, beta=beta, backend=target.backend)
    assert weights.dtype == torch.float64
    assert weights.tolist() == pytest.approx([0.75, 0.25], abs=1e-12)


def test_a_gram_that_overflows_gives_nan(target):
    gram = 1e300 * torch.eye(2, dtype=torch.float64)
    assert solve(target, gram, [1, 2], alpha=1e10, beta=1.0).isnan().all()
