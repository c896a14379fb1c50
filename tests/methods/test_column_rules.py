"""TrimmedMean, and GradDrop with a leak or at the features."""

import copy

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torchjd import aggregation

import robgrad_fast as rf
from tests.balancer.many import Many, count_passes, forward, make_data
from tests.balancer.models import assert_close, assert_same_grads, jacobian
from tests.methods.catalogue import assert_near, random_rows, tensor


def direction_of(method, J, absent=()):
    x = torch.zeros_like(J[0], requires_grad=True)
    rf.Balancer([x], method).backward([None if i in absent else x @ g for i, g in enumerate(J)])
    return x.grad


@pytest.mark.parametrize(("tasks", "trim"), [(1, 0), (4, 0), (3, 1), (8, 2), (9, 4), (41, 15)])
def test_the_trimmed_mean_matches_torchjd(tasks, trim):
    J = random_rows(tasks, 40_000)
    assert_near(direction_of(rf.TrimmedMean(trim=trim), J), aggregation.TrimmedMean(trim)(J))


def test_the_trimmed_mean_ignores_absent_tasks_and_huge_ones():
    J = torch.tensor([[1.0], [1e15], [7.0], [2.0], [-1e15]])
    assert direction_of(rf.TrimmedMean(trim=1), J, absent=[2]).tolist() == [1.5]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_trimming_does_not_hide_a_gradient_that_is_not_finite(bad):
    x = torch.ones(1, requires_grad=True)
    spoiled = x.clone()
    spoiled.register_hook(lambda gradient: gradient * bad)
    weights = rf.Balancer([x], rf.TrimmedMean(trim=1)).backward([1 * x, 2 * x, 3 * spoiled])
    assert weights.isnan().all()
    assert x.grad.isnan().all()


@pytest.mark.parametrize("leak", [0.25, [0.0, 1.0, 0.5, 0.1]], ids=str)
def test_a_leak_gives_one_of_torchjds_two_answers(monkeypatch, leak):
    J, kept, answers = random_rows(4, 1000), [0, 1, 3], []
    J[:2] = J[:2].abs() * tensor([[1], [-1]])  # so that each column has both signs
    peer = aggregation.GradDrop(leak=tensor(leak).expand(4)[kept])
    direction = direction_of(rf.GradDrop(leak=leak), J, absent=[2])
    for draw in (0.0, 1.0):
        monkeypatch.setattr(torch, "rand", lambda shape, u=draw, **o: torch.full(shape, u, **o))
        answers.append(peer(J[kept]))
    keeps_positive = direction_of(rf.GradDrop(), J, absent=[2]) > 0
    assert_near(direction, answers[0].where(keeps_positive, answers[1]))


def check_at_features(model, twin, data, balancer, scale=1.0, ranks=1):
    """The features get one sign's sum in each entry, and the trunk what follows from that."""
    features, losses = forward(model, *data)
    features.retain_grad()
    weights = balancer.backward(losses, features=features)
    own, losses = forward(twin, *data)
    assert weights.tolist() == [loss is not None for loss in losses]
    J, kept = jacobian(losses, [own]), features.grad * ranks / scale
    gaps = (torch.stack([J.clamp(min=0).sum(0), J.clamp(max=0).sum(0)]) - kept.flatten()).abs()
    assert gaps.amin(0).max() < 1e-12
    assert gaps.amax(1).min() > 1e-3  # both signs are kept somewhere
    total = sum(loss for loss in losses if loss is not None) * scale / ranks
    total.backward(inputs=list(twin.heads.parameters()), retain_graph=True)
    own.backward(kept * scale / ranks)


@pytest.mark.parametrize("heads", ["weighted", "unweighted"])
@pytest.mark.parametrize("scale", [1.0, 1024.0])
def test_graddrop_at_the_features(scale, heads):
    twin, data = copy.deepcopy(model := Many(4)), make_data(tasks=4)
    data[1][:, 2] = torch.nan
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, enabled=scale > 1)
    balancer = rf.Balancer(model.trunk.parameters(), rf.GradDrop(), scaler=scaler, heads=heads)
    passes = count_passes(model.trunk[4].weight)
    check_at_features(model, twin, data, balancer, scale)
    assert_same_grads(model, twin, 1e-12 * scale)
    assert len(passes) == 1


def at_features_across_ranks(rank, size):
    twin = copy.deepcopy(network := Many(4))
    model, data = DistributedDataParallel(network), make_data(4 * size, tasks=4)
    balancer = rf.Balancer(network.trunk.parameters(), rf.GradDrop(), model=model)
    check_at_features(model, twin, [part[rank::size] for part in data], balancer, ranks=size)
    for param in twin.parameters():
        if param.grad is not None:
            torch.distributed.all_reduce(param.grad)
    assert_same_grads(network, twin)


def test_graddrop_at_the_features_across_ranks(cluster):
    cluster.run(at_features_across_ranks)


def test_a_path_that_bypasses_the_features_keeps_its_gradient():
    x = torch.zeros(2, 1000, requires_grad=True)
    first, second = (2 * x).unbind()
    losses = [3 * first.sum() + x.sum(), second.sum() - first.sum()]
    rf.Balancer([x], rf.GradDrop()).backward(losses, features=[first, second], retain_graph=True)
    assert [row.unique().tolist() for row in x.grad] == [[-1, 7], [3]]
    assert_close(torch.autograd.grad(sum(losses), x)[0][0], torch.full((1000,), 5))  # no hook stays


def test_features_that_come_from_each_other_are_refused():
    x = torch.zeros(2, requires_grad=True)
    late = (early := 2 * x).sin()
    with pytest.raises(ValueError, match="computed from another"):
        rf.Balancer([x], rf.GradDrop()).backward(late * 3, features=[late, early])
    assert x.grad is None


def test_a_step_at_the_features_that_is_not_finite_draws_nothing():
    x, method = torch.zeros(2, requires_grad=True), rf.GradDrop()
    features = 2 * x
    assert rf.Balancer([x], method).backward(features.sqrt(), features=features).isnan().all()
    assert x.grad.isnan().all()
    assert method.state_dict()["state"] == {}
