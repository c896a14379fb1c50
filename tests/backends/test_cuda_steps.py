"""Every method and kind of step on a CUDA device, against the CPU. Any back end will do."""

import io
import re

import pytest
import torch
from torch import nn

import robgrad_fast as rf
from tests.methods.catalogue import METHODS

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:robgrad_fast. backend", "ignore:There is a performance"),
]

# Each has the balancer's options. The rest is in `train`.
STEPS = {
    "exact": {},
    "absent": {},
    "features": {},
    "accumulate": {},
    "counts": {},
    "custom function": {},
    "not finite": {},
    "resumed": {},
    "scaler": {},
    "batched": {"batched": True},
    "unweighted": {"heads": "unweighted"},
    "strict": {"error_if_nonfinite": True},
    "every": {"every": 2},
    "every, not finite": {"every": 2},
    "every, absent": {"every": 2},
    "every, resumed": {"every": 3},
}


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda _, tensor: 2 * tensor)
    backward = staticmethod(lambda _, gradient: 2 * gradient)


def train(make_method, kind, device, tasks=3, **options):
    """The weights and gradients of four steps."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, tasks)).double().to(device)
    data, results = torch.randn(4, 2, 16, 5).double().to(device), []
    if kind == "scaler":
        options["scaler"] = torch.amp.GradScaler(device, init_scale=64.0)

    def forward(x, step):
        features = model[:2](x)
        outputs = model[2](Doubled.apply(features) if kind == "custom function" else features)
        losses = list(outputs.square().mean(0))
        if "absent" in kind and step % 3 == 0:
            losses[2] = None
        if "not finite" in kind and step in (0, 2):
            losses[1] = losses[1] * torch.nan
        return features, losses

    balancer = rf.Balancer(model[0].parameters(), make_method(), **options)
    for step, (earlier, last) in enumerate(data):
        if "resumed" in kind and step == 2:
            torch.save(balancer.state_dict(), file := io.BytesIO())
            balancer = rf.Balancer(model[0].parameters(), make_method(), **options)
            balancer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
        model.zero_grad()
        counts = [1, 2, 3] if kind == "counts" else None
        if kind in ("accumulate", "counts"):
            balancer.accumulate(forward(earlier, step)[1], counts=counts)
        features, losses = forward(last, step)
        features = features if kind == "features" else None
        weights = balancer.backward(losses, counts=counts, features=features)
        assert weights.device == last.device
        # Reading them waits for the device, so `every=` knows whether the step was finite.
        results += [x.cpu() for x in (weights, *(param.grad for param in model.parameters()))]
    return results


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize("name", METHODS)
def test_a_step_matches_the_cpu(name, kind):
    try:
        expected = train(METHODS[name], kind, "cpu", **STEPS[kind])
    except ValueError as refusal:
        assert name == "GradDrop"
        with pytest.raises(ValueError, match=re.escape(str(refusal))):
            train(METHODS[name], kind, "cuda", **STEPS[kind])
        return
    results = train(METHODS[name], kind, "cuda", **STEPS[kind])
    if name == "GradDrop":  # a GPU draws other random numbers, so only the heads must match
        expected, results = (values[0::5] + values[3::5] for values in (expected, results))
    torch.testing.assert_close(results, expected, rtol=1e-6, atol=1e-8, equal_nan=True)


@pytest.mark.filterwarnings("ignore:matrix_free.*accumulate")
@pytest.mark.parametrize("kind", ["exact", "absent", "scaler", "accumulate"])
@pytest.mark.parametrize("settings", [True, rf.MatrixFree(products=1)], ids=["bounded", "fixed"])
def test_a_matrix_free_step_matches_the_cpu(settings, kind):
    results, expected = (
        train(rf.RobGrad, kind, device, 8, matrix_free=settings) for device in ("cuda", "cpu")
    )
    torch.testing.assert_close(results, expected, rtol=1e-6, atol=1e-8)


def test_graddrop_keeps_the_sum_of_one_sign_in_each_column():
    J = torch.randn(3, 100_000)
    x = torch.zeros(100_000, device="cuda", requires_grad=True)
    rf.Balancer([x], rf.GradDrop()).backward(J.cuda() @ x)
    positive, negative = J.clamp(min=0).sum(0), J.clamp(max=0).sum(0)
    kept_positive = x.grad.cpu() > 0
    torch.testing.assert_close(x.grad.cpu(), positive.where(kept_positive, negative))
    expected = (positive / (positive - negative)).mean().item()
    assert kept_positive.float().mean().item() == pytest.approx(expected, abs=0.01)
