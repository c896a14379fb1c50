"""A model with enough tasks for the matrix-free step to pay, and ways to watch a step."""

import copy

import pytest
import torch
from torch import nn

import robgrad_fast as rf
from robgrad_fast._torch_private import STARTS_FROM_EDGES
from tests.balancer.models import jacobian, weighted_backward

TASKS = 12

needs_products = pytest.mark.skipif(not STARTS_FROM_EDGES, reason="torch 2.4 takes the exact step")


class Many(nn.Module):
    """`middle` acts on the features, and `last` on the last task's output alone."""

    def __init__(self, tasks=TASKS, dtype=torch.float64, middle=None, last=None):
        super().__init__()
        self.trunk = nn.Sequential(
            *(nn.Conv1d(1, 3, 3), nn.BatchNorm1d(3).eval(), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(12, 9), nn.Tanh()),
        )
        self.heads = nn.ModuleList(nn.Linear(9, 1) for _ in range(tasks))
        self.unused = nn.Parameter(torch.ones(2))
        self.middle, self.last = middle or nn.Identity(), last or nn.Identity()
        self.to(dtype)

    def forward(self, inputs):
        features = self.middle(self.trunk(inputs))
        outputs = [head(features)[:, 0] for head in self.heads]
        return features, [*outputs[:-1], self.last(outputs[-1])]


def make_data(size=16, tasks=TASKS, dtype=torch.float64):
    inputs = torch.randn(size, 1, 6, dtype=dtype)
    return inputs, inputs[:, 0, :1] * torch.linspace(-1, 1, tasks) + torch.randn(size, tasks) / 4


def forward(model, inputs, targets):
    """The features, and each task's loss over the targets that are not NaN, or None."""
    features, outputs = model(inputs)
    losses = []
    for output, target in zip(outputs, targets.T, strict=True):
        known = ~target.isnan()
        losses.append((output[known] - target[known]).square().mean() if known.any() else None)
    return features, losses


def losses_of(model, *data):
    return forward(model, *data)[1]


def exact_weights(method, losses, compared):
    """What `method` would answer for the true G, from plain passes. Its state is left alone."""
    J = jacobian(losses, compared)
    values = [0.0 if loss is None else loss.item() for loss in losses]
    return copy.deepcopy(method)(J @ J.T, values, present=[loss is not None for loss in losses])


def reference_weights(losses, params, previous=None, alpha=0.1, beta=1.0):
    J, values = jacobian(losses, params), torch.stack(losses).detach().double()
    return rf.reference.simplex_qp(J @ J.T, values, previous, alpha=alpha, beta=beta)


def plain_backward(model, weights, losses, heads="weighted"):
    """The balancer's rule, by plain autograd."""
    if heads == "weighted":
        return weighted_backward(weights, losses)
    present = [(w, loss) for w, loss in zip(weights, losses, strict=True) if loss is not None]
    outside = list(model.heads.parameters())
    sum(loss for _, loss in present).backward(inputs=outside, retain_graph=True)
    sum(w * loss for w, loss in present).backward(inputs=list(model.trunk.parameters()))


def count_passes(param):
    """A list that grows by one with each backward pass that reaches `param`."""
    passes = []
    param.register_hook(lambda gradient: passes.append(None))
    return passes
