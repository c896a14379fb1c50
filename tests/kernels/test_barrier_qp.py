import pytest
import torch

import robgrad_fast as rf
from tests.properties import given, st


def solve(target, J, phi):
    J, phi = (torch.as_tensor(x, dtype=torch.float64) for x in (J, phi))
    gram = (J @ J.T).to(target.device)
    multipliers, feasible = rf.barrier_qp(gram, phi.to(target.device), backend=target.backend)
    assert (multipliers.dtype, multipliers.device) == (torch.float64, gram.device)
    assert (feasible.dtype, feasible.shape) == (torch.bool, ())
    return multipliers.cpu(), bool(feasible)


@given(
    seed=st.integers(0, 2**31),
    constraints=st.integers(1, 15),
    rank=st.integers(1, 20),
    decades=st.sampled_from([0, 2, 6]),
    duplicate=st.sampled_from([None, 1.0, -1.0, 0.0]),
)
def test_the_optimality_conditions_hold(target, seed, constraints, rank, decades, duplicate):
    torch.manual_seed(seed)
    J = torch.randn(constraints + 1, rank).double()
    J *= 10 ** (decades * (2 * torch.rand(len(J), 1) - 1))
    if duplicate is not None:
        J[-1] = duplicate * J[1]
    norms, inside = J.norm(dim=1), torch.randn(rank).double() * J[0].norm()
    phi = J[1:] @ inside - torch.rand(constraints) * norms[1:] * norms[0]  # so it can be met
    multipliers, feasible = solve(target, J, phi)
    slack = J[1:] @ (J[0] + multipliers @ J[1:]) - phi
    allowed = 1e-11 * (norms[1:] * (norms[0] + multipliers @ norms[1:]) + phi.abs())
    assert feasible
    assert multipliers.min() >= 0
    assert (slack >= -allowed).all()
    assert (slack <= allowed)[multipliers > 0].all()


@pytest.mark.parametrize(("phi", "expected"), [(3.0, 1.25), (-2.0, 0.0), (-5.0, 0.0)])
def test_one_constraint_has_a_closed_form(target, phi, expected):
    multipliers, feasible = solve(target, [[-1, 1], [2, 0]], [phi])
    assert (multipliers.tolist(), feasible) == (pytest.approx([expected], abs=1e-15), True)


@pytest.mark.parametrize(("phi", "feasible"), [(1.0, False), (0.0, True), (-1.0, True)])
def test_a_zero_row_gets_zero_and_leaves_the_others(target, phi, feasible):
    result = solve(target, [[1, 0], [0, 0], [0, 2]], [phi, 1.0])
    assert (result[0].tolist(), result[1]) == (pytest.approx([0, 0.25], abs=1e-15), feasible)


def test_conflicting_constraints_get_the_ridge(target):
    multipliers, feasible = solve(target, [[0, 1], [1, 0], [-1, 0]], [1.0, 1.0])
    assert (multipliers.tolist(), feasible) == (pytest.approx([1 / 2e-4] * 2, rel=1e-10), False)


def test_no_constraint(target):
    multipliers, feasible = solve(target, [[1, 2]], [])
    assert (multipliers.tolist(), feasible) == ([], True)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_non_finite_input_gives_nan(target, bad):
    for J, phi in (([[bad], [1], [2]], [1, 1]), ([[1], [1], [2]], [1, bad])):
        multipliers, feasible = solve(target, J, phi)
        assert multipliers.isnan().all()
        assert not feasible


@pytest.mark.parametrize(
    ("gram", "phi", "message"),
    [
        (torch.eye(3), [1.0], r"phi must have shape \(2,\)"),
        (torch.ones(2, 3), [1.0], "gram must have shape"),
        (torch.eye(2).long(), [1.0], "gram has dtype"),
        (torch.eye(2), torch.ones(1, device="meta"), "phi is on device"),
    ],
)
def test_bad_input(gram, phi, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rf.barrier_qp(gram, phi)


def test_it_is_an_operator_and_traces_as_one_graph():
    gram, phi = rf.gram(torch.randn(4, 9)), torch.rand(3) + 5
    torch.library.opcheck(torch.ops.robgrad_fast.barrier_qp.default, ("auto", gram, phi))
    compiled = torch.compile(rf.barrier_qp, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(gram, phi), rf.barrier_qp(gram, phi), rtol=0, atol=0)
