"""Save, restart and resume."""

import io

import pytest
import torch

import robgrad_fast as rf
from tests.balancer.models import Network, Softmax, assert_close, losses_of, make_data
from tests.methods import catalogue


class Run:
    def __init__(self, method):
        self.model = Network().float()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.scaler = torch.amp.GradScaler("cpu", 16.0, growth_interval=2)
        self.balancer = rf.Balancer(self.model.trunk.parameters(), method, scaler=self.scaler)

    def train(self, batches):
        for data in batches:
            self.optimizer.zero_grad()
            self.balancer.backward(dict(zip("abc", losses_of(self.model, *data), strict=True)))
            self.scaler.step(self.optimizer)
            self.scaler.update()
        return self.balancer.weights, self.model.state_dict()

    def save(self):
        torch.save({name: x.state_dict() for name, x in vars(self).items()}, file := io.BytesIO())
        return file.getvalue()

    def load(self, saved):
        for name, state in torch.load(io.BytesIO(saved), weights_only=True).items():
            getattr(self, name).load_state_dict(state)


METHODS = (
    catalogue.METHODS
    | catalogue.LARGE
    | {
        "scheduled": lambda: rf.RobGrad(**rf.schedules.nonconvex(), loss_scales="initial"),
    }
)


@pytest.mark.parametrize("stop", [0, 3])
@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_run_has_the_same_bits(method, stop):
    batches = [make_data(6) for _ in range(7)]
    if not catalogue.refuses(method, [1]):
        batches[2][1][:, 1] = torch.nan
    unbroken, resumed = Run(METHODS[method]()), Run(METHODS[method]())
    unbroken.train(batches[:stop])
    saved = unbroken.save()
    expected = unbroken.train(batches[stop:])
    resumed.load(saved)
    assert_close(resumed.train(batches[stop:]), expected, 0)


def test_the_first_format_loads():
    """Written out in full, since every later release must read it."""
    tensors = {"previous": torch.tensor([0.25, 0.75]).double(), "step": torch.tensor(7.0).double()}
    method = {"format": 1, "method": "RobGrad", "tasks": 2, "state": tensors}
    x, steps = torch.zeros(2, requires_grad=True), []
    balancer = rf.Balancer([x], rf.RobGrad(alpha=lambda step: steps.append(step.item()) or 0.0))
    balancer.load_state_dict(
        {"format": 1, "tasks": ["a", "b"], "method": method, "backoff": [2, 1]}
    )
    assert balancer.backward({"b": x[0], "a": x[1]}).tolist() == pytest.approx([0.25, 0.75])
    assert (balancer.tasks, steps) == (("a", "b"), [8])


def state_after(method, names):
    x = torch.ones(len(names), requires_grad=True)
    balancer = rf.Balancer([x], method)
    balancer.backward(dict(zip(names, x, strict=True)))
    return balancer.state_dict()


def changed(part, **entries):
    state = state_after(rf.RobGrad(), "abc")
    (state[part] if part else state).update(entries)
    return state


@pytest.mark.parametrize(
    ("state", "error", "message"),
    [
        (lambda: state_after(Softmax(), "abc"), ValueError, "method 'Softmax', not 'RobGrad'"),
        (lambda: state_after(rf.RobGrad(), "ab"), ValueError, "state is for the tasks"),
        (lambda: state_after(rf.RobGrad(), "acb"), ValueError, "state is for the tasks"),
        (lambda: state_after(rf.RobGrad(loss_scales="initial"), "abc"), ValueError, "scales"),
        (lambda: changed(None, format=2), ValueError, "upgrade robgrad_fast"),
        (lambda: changed("method", format=2), ValueError, "upgrade robgrad_fast"),
        (lambda: changed(None, backoff=[1, -1]), ValueError, "two whole numbers"),
        (lambda: changed("method", tasks=2), ValueError, "2 tasks"),
        (lambda: changed("method", state={"previous": torch.ones(3)}), ValueError, "state holds"),
        (lambda: changed("method")["method"], ValueError, "not a balancer's state_dict"),
        (lambda: Network().state_dict(), ValueError, "not a balancer's state_dict"),
        (lambda: "balancer.pt", TypeError, "got str"),
    ],
)
def test_a_refused_state_keeps_the_current_one_and_its_micro_batches(state, error, message):
    batches, results = [make_data(6) for _ in range(3)], []
    for refuse in (False, True):
        torch.manual_seed(1)
        run = Run(rf.RobGrad())
        run.train(batches[:1])
        run.balancer.accumulate(losses_of(run.model, *batches[1]))
        if refuse:
            with pytest.raises(error, match=message):
                run.balancer.load_state_dict(state())
        results.append(run.train(batches[2:]))
    assert_close(*results, 0)


def test_a_state_is_a_copy_in_both_directions():
    run = Run(rf.RobGrad())
    run.train([make_data(6)])
    state = run.balancer.state_dict()
    previous = state["method"]["state"]["previous"].clone()
    run.train([make_data(6)])
    run.balancer.load_state_dict(state)
    run.train([make_data(6)])
    assert torch.equal(state["method"]["state"]["previous"], previous)
