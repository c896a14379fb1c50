"""AutoRobGrad's rule on every back end, against the reference."""

import pytest
import torch

from robgrad_fast._backends import select
from robgrad_fast._types import AutoProblem
from robgrad_fast.reference._auto import auto_qp
from tests.oracle import assert_direction, assert_gram


def first_problem(tasks):
    averages = torch.zeros(5, tasks, dtype=torch.float64)
    averages[0] = 1
    return AutoProblem(torch.rand(tasks).double(), None, averages, torch.zeros(2).double())


def moved(problem, device):
    return AutoProblem._make(x if x is None else x.to(device) for x in problem)


def assert_solution(actual, gram, problem):
    for found, expected in zip(actual, auto_qp(gram.cpu(), problem), strict=True):
        torch.testing.assert_close(found.cpu(), expected, rtol=1e-11, atol=1e-14)


def test_a_run_follows_the_reference_through_every_floor(target):
    """The tasks: with a spike, suddenly short, converged long ago, never any gradient, negative."""
    backend = select(target.backend, torch.device(target.device))
    problem = first_problem(5)._replace(priority=torch.tensor([1, 2, 0.5, 1, 1]).double())
    for step in range(5):
        J, losses = torch.randn(5, 7).double(), torch.rand(5).double()
        J[3], losses[3], losses[4] = 0, 0, -2
        if step == 2:
            problem.averages[[1, 3], 2] *= 1e-12
            problem.length[1] = 500
        if step == 3:
            J[0], losses[0] = 1e3 * J[0], 1e3
        if step >= 2:
            J[1], J[2], losses[2] = 0.01 * J[1], 1e-9 * J[2], 1e-18
        gram = J @ J.T * (step < 4)
        problem = problem._replace(losses=losses)
        solution = backend.auto_qp(gram.to(target.device), moved(problem, target.device))
        assert_solution(solution, gram, problem)
        problem = problem._replace(averages=solution.averages.cpu(), length=solution.length.cpu())


@pytest.mark.parametrize("tasks", [3, 1, 17, 64, 65])
@pytest.mark.parametrize("listed", [False, True])
def test_the_fused_call_forms_the_gram_matrix_the_weights_and_the_direction(target, tasks, listed):
    J = torch.randn(tasks, 300, device=target.device) * 2 ** torch.randn(tasks, 1).to(target.device)
    J = [[row[:200], row[200:].double()] for row in J] if listed else J
    problem = first_problem(tasks)._replace(gradient_scale=torch.tensor(8.0).double())
    backend = select(target.backend, torch.device(target.device))
    direction, solution, gram = backend.auto_robgrad(J, moved(problem, target.device), None)
    assert_gram(gram, J)
    assert_solution(solution, gram / 64, problem._replace(gradient_scale=None))
    assert_direction(direction, J, solution.weights)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", ["J", "losses"])
def test_non_finite_input_gives_nan_even_for_a_task_without_a_gradient(target, bad, place):
    J, problem = torch.randn(3, 9), first_problem(3)
    J[2] = 0
    (J[1] if place == "J" else problem.losses)[0] = bad
    backend = select(target.backend, torch.device(target.device))
    result = backend.auto_robgrad(J.to(target.device), moved(problem, target.device), None)
    assert result.solution.weights.isnan().all()
    assert result.direction.isnan().all()
