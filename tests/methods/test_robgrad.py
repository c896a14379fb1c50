import io
import pickle

import pytest
import torch

import robgrad_fast as rf
from robgrad_fast._methods.base.state import Memory

GRAM = torch.tensor([[5.0, -1, -2], [-1, 3, -1], [-2, -1, 5]], dtype=torch.float64)
LOSSES = torch.tensor([1.0, 0.5, 0.25], dtype=torch.float64)


def assert_equal(weights, expected):
    torch.testing.assert_close(weights, torch.as_tensor(expected).double(), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("options", "alpha", "beta"),
    [
        ({}, lambda k: 0.1, lambda k: 1.0),
        (rf.schedules.convex(0.5, 2.0), lambda k: 0.5 / k**0.5, lambda k: 2 / k**0.5),
        (rf.schedules.nonconvex(), lambda k: 0.1 / k ** (1 / 3), lambda k: k ** (4 / 3)),
    ],
)
def test_each_step_starts_from_the_last_and_follows_the_schedule(options, alpha, beta):
    method, expected = pickle.loads(pickle.dumps(rf.RobGrad(**options))), None
    for k in range(1, 5):
        expected = rf.reference.simplex_qp(GRAM, LOSSES, expected, alpha=alpha(k), beta=beta(k))
        assert_equal(method(GRAM, LOSSES), expected)


@pytest.mark.parametrize("learnt", [False, True])
def test_loss_scales_undo_a_change_of_units(learnt):
    units = torch.tensor([1e3, 1.0, 1e-2], dtype=torch.float64)
    plain, scaled = rf.RobGrad(), rf.RobGrad(loss_scales="initial" if learnt else units.tolist())
    for losses in (torch.tensor([1.0, -1.0, 1.0]), LOSSES):
        weights = scaled(GRAM * units * units[:, None], losses * units)
        assert_equal(weights * units, plain(GRAM, losses))


def test_an_initial_scale_waits_for_a_loss_that_is_not_zero():
    method = rf.RobGrad(alpha=0.0, beta=0.0, loss_scales="initial")
    assert_equal(method(torch.eye(2), [0.0, 2.0]), [0, 0.5])
    assert_equal(method(torch.eye(2), [4.0, 1.0]), [0.25, 0])


def test_an_absent_task_keeps_its_share():
    method = rf.RobGrad()
    first = method(GRAM, LOSSES)
    share = first[0] + first[2]
    second = method(GRAM, [1.0, torch.nan, 0.25], present=[True, False, True])
    pair = rf.reference.simplex_qp(
        GRAM[::2, ::2], LOSSES[::2], first[::2] / share, alpha=0.1, beta=1
    )
    assert_equal(second, torch.stack([pair[0], 0 * share, pair[1]]))
    previous = torch.stack([share * pair[0], first[1], share * pair[1]])
    expected = rf.reference.simplex_qp(GRAM, LOSSES, previous, alpha=0.1, beta=1.0)
    assert_equal(method(GRAM, LOSSES), expected)


def test_tasks_that_had_no_weight_start_from_uniform():
    method = rf.RobGrad(alpha=0.0)
    assert_equal(method(GRAM, [9.0, 0.0, 0.0]), [1, 0, 0])
    assert_equal(method(GRAM, [0.0, 1.0, 1.0], present=[False, True, True]), [0, 0.5, 0.5])


@pytest.mark.parametrize("good_steps", [0, 2])
def test_a_non_finite_step_leaves_no_trace(good_steps):
    disturbed, clean = (rf.RobGrad(**rf.schedules.convex(), loss_scales="initial") for _ in "ab")
    for _ in range(good_steps):
        assert_equal(disturbed(GRAM, LOSSES), clean(GRAM, LOSSES))
    assert disturbed(GRAM, [7.0, torch.inf, 1.0]).isnan().all()
    assert disturbed(GRAM * torch.nan, 3 * LOSSES).isnan().all()
    assert torch.equal(disturbed(GRAM, LOSSES + 1), clean(GRAM, LOSSES + 1))


def test_changing_the_returned_weights_does_not_change_the_state():
    method, twin = rf.RobGrad(), rf.RobGrad()
    method(GRAM, LOSSES).zero_()
    twin(GRAM, LOSSES)
    assert torch.equal(method(GRAM, LOSSES), twin(GRAM, LOSSES))


def test_a_stored_state_resumes_and_reset_starts_again():
    method, resumed = (rf.RobGrad(**rf.schedules.convex(), loss_scales="initial") for _ in "ab")
    first = method(GRAM, LOSSES)
    torch.save(method.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(resumed(GRAM, LOSSES + 1), method(GRAM, LOSSES + 1))
    method.reset()
    assert torch.equal(method(GRAM, LOSSES), first)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": -1}, "alpha"),
        ({"beta": torch.nan}, "beta"),
        ({"loss_scales": [1.0, 0.0]}, "loss_scales must be positive"),
        ({"loss_scales": "first"}, "loss_scales .* got 'first'"),
    ],
)
def test_bad_hyper_parameters(options, message):
    with pytest.raises(ValueError, match=message):
        rf.RobGrad(**options)


def test_a_refused_call_changes_nothing():
    betas = iter([1.0, -1.0, 1.0])
    method, twin = rf.RobGrad(beta=lambda step: next(betas)), rf.RobGrad()
    assert_equal(method(GRAM, LOSSES), twin(GRAM, LOSSES))
    with pytest.raises(ValueError, match="2 tasks"):
        method(torch.eye(2), [1.0, 1.0])
    with pytest.raises(ValueError, match="beta"):
        method(GRAM, LOSSES)
    assert_equal(method(GRAM, LOSSES), twin(GRAM, LOSSES))
    with pytest.raises(ValueError, match="loss_scales has 2 values, but there are 3 tasks"):
        rf.RobGrad(loss_scales=[1.0, 2.0])(GRAM, LOSSES)


def test_a_state_on_a_device_is_loaded_in_place():
    """A CUDA graph keeps its addresses."""
    saved, method = rf.RobGrad(), rf.RobGrad()
    saved(torch.eye(2), [1.0, 0.5])
    meta = torch.device("meta")
    method._memory = Memory(2, meta, method.initial_state(2, meta))
    previous = method._memory.tensors["previous"]
    version = previous._version
    method.load_state_dict(saved.state_dict())
    assert method._memory.tensors["previous"] is previous
    assert previous._version > version
