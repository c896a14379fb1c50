"""What only a real GPU can show: waits, streams, graphs, races and very long rows."""

import contextlib
import copy
from unittest import mock

import pytest
import torch

import robgrad_fast as rf
from robgrad_fast._balancer.inputs.parameters import Parameters
from robgrad_fast._balancer.parallel import collectives
from tests.backends.devices import TRITON
from tests.oracle import assert_direction, assert_gram

pytestmark = pytest.mark.skipif(TRITON != "cuda", reason="needs a GPU that Triton serves")
each_form = pytest.mark.parametrize("listed", [False, True], ids=["dense", "listed"])
METHODS = {
    "RobGrad": rf.RobGrad,
    "scheduled": lambda: rf.RobGrad(**rf.schedules.convex(0.1, 1.0), loss_scales="initial"),
    "auto": lambda: rf.AutoRobGrad(priority={0: 2.0}),
    "worst": lambda: rf.AutoRobGrad("worst"),
    "GroupDRO": rf.GroupDRO,
    "MGDA": rf.MGDA,
    "barrier": lambda: rf.DynamicBarrier([0.1] * 5),
}


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def problem(tasks, size, listed=False, device="cuda"):
    J, losses = torch.randn(tasks, size, device=device), torch.rand(tasks, device=device)
    return [list(row.tensor_split(7)) for row in J] if listed else J, losses


def step(J, losses):
    return rf.robgrad(J, losses, alpha=1e-5, beta=1.0)


def assert_step(result, J, losses):
    assert_gram(result.gram, J)
    assert_direction(result.direction, J, result.weights)
    expected = rf.reference.simplex_qp(result.gram.cpu(), losses.cpu(), alpha=1e-5, beta=1.0)
    torch.testing.assert_close(result.weights.cpu(), expected, rtol=0, atol=1e-12)


def captured(call):
    """A graph of `call` and its result, after one run to warm up."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        result = call()
    return graph, result


def trainer(model, method, x, order=range(6), **options):
    balancer = rf.Balancer(model[0].parameters(), method, **options)

    def train():
        model.zero_grad()
        losses = model(x).square().mean(0)
        return balancer.backward([None if k is None else losses[k] for k in order])

    return train


def network():
    layers = torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 6)
    return torch.nn.Sequential(*layers).double(), torch.randn(16, 5).double()


@pytest.mark.parametrize(
    ("dtype", "tasks"),
    [(torch.float32, 3), (torch.float32, 40), (torch.bfloat16, 11), (torch.float64, 6)],
    ids=["pairs", "strips", "16 bits", "shared dot"],
)
def test_each_formulation_in_each_layout_and_with_both_solvers(dtype, tasks):
    def rows(*shape):
        return torch.randn(shape, device="cuda").to(dtype)

    losses = 3 * torch.rand(tasks, device="cuda")
    listed = [[rows(1029), rows(7, 9).T if k % 2 else rows(9, 7), None] for k in range(tasks)]
    for J in (rows(tasks, 35 * 1024), rows(tasks, 1027), rows(333, tasks).T, listed):
        assert_step(step(J, losses), J, losses)
    # Pivoting must give up on this one: the direction is unique, but the weights are not.
    J = torch.tensor([[1.0, 1.0], [-1.0, 1.0]]).repeat(tasks, 1)[:tasks].to(dtype).cuda()
    result = rf.robgrad(J, torch.zeros_like(losses), alpha=1.0, beta=0.0)
    assert result.weights[::2].sum().item() == pytest.approx(0.5, abs=1e-12)


@each_form
def test_the_kernels_never_wait(listed):
    J, losses = problem(11, 10_001, listed)
    step(J, losses)
    with never_waiting():
        result, spoiled = step(J, losses), step(J, losses * torch.inf)
        rf.barrier_qp(rf.gram(J), losses[1:])
        rf.combine(J, rf.simplex_qp(result.gram, losses, alpha=losses[0], beta=losses[1]))
    assert_step(result, J, losses)
    assert spoiled.weights.isnan().all()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in METHODS),
        ("RobGrad", {"matrix_free": rf.MatrixFree(products=1)}),
        ("auto", {"every": 2}),
    ],
    ids=str,
)
def test_a_balancer_never_waits_and_matches_the_cpu(name, options):
    model, x = network()
    on_gpu = copy.deepcopy(model).cuda()
    train = trainer(on_gpu, METHODS[name](), x.cuda(), **options)
    train()
    with never_waiting():
        later = [train() for _ in range(3)]
    on_cpu = trainer(model, METHODS[name](), x, **options)
    on_cpu()
    for weights in later:
        torch.testing.assert_close(weights.cpu(), on_cpu(), rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(on_gpu[0].weight.grad.cpu(), model[0].weight.grad)


def test_a_custom_function_that_returns_all_the_losses_never_waits():
    class Losses(torch.autograd.Function):
        @staticmethod
        def forward(ctx, outputs):
            ctx.save_for_backward(outputs)
            return outputs.square().sum(0)

        @staticmethod
        def backward(ctx, gradient):
            return 2 * ctx.saved_tensors[0] * gradient

    model, x = (value.cuda() for value in network())
    balancer = rf.Balancer(model[0].parameters())
    balancer.backward(Losses.apply(model(x)))
    with never_waiting():
        weights = balancer.backward(Losses.apply(model(x)))
    assert weights.sum().item() == pytest.approx(1)


@pytest.fixture
def two_ranks(monkeypatch):
    """Collectives as if a second rank sent the same values."""
    dist = mock.Mock(get_world_size=lambda group: 2)
    dist.all_reduce.side_effect = lambda values, op=None, *, group: op or values.mul_(2)
    dist.all_gather_single.side_effect = lambda out, part, group: out.copy_(part.repeat(2))
    dist.reduce_scatter_single.side_effect = lambda out, x, group: out.copy_(2 * x[: len(out)])
    monkeypatch.setattr(collectives, "dist", dist)
    monkeypatch.setattr(Parameters, "_process_group", lambda self: dist)
    return dist


@pytest.mark.parametrize("earlier", [None, 0.0, 1.0], ids="grad {}".format)
@pytest.mark.parametrize("kind", ["exact", "auto", "weighted", "every", "features", "absent"])
def test_a_step_across_ranks_waits_once(two_ranks, kind, earlier):
    model, x = (value.cuda() for value in network())
    method = {"auto": rf.AutoRobGrad, "weighted": rf.GroupDRO}.get(kind, rf.RobGrad)()
    balancer = rf.Balancer(model[0].parameters(), method, model=model, every=1 + (kind == "every"))
    to_host, waits, gathers = torch.Tensor.cpu, [], []

    def counted(tensor):
        waits.append(tensor)
        torch.cuda.set_sync_debug_mode("default")
        result = to_host(tensor)
        torch.cuda.set_sync_debug_mode("error")
        return result

    def train(value):
        for param in model.parameters():
            param.grad = None if value is None else torch.full_like(param, value)
        two_ranks.all_gather_single.reset_mock()
        losses = list(model[2](features := model[:2](x)).square().mean(0))
        losses[1] = None if kind == "absent" else losses[1]
        balancer.backward(losses, features=features if kind == "features" else None)
        gathers.append(two_ranks.all_gather_single.call_count)

    train(None), train(None)
    with never_waiting(), mock.patch.object(torch.Tensor, "cpu", counted):
        train(earlier), train(earlier)
    assert len(waits) == 2
    assert gathers[3] == gathers[1] + bool(earlier)  # only a .grad that is not zero is averaged


def test_a_graph_of_a_whole_period_of_every_solves_on_each_replay():
    model, x = network()
    train = trainer(copy.deepcopy(model).cuda(), METHODS["scheduled"](), x.cuda(), every=2)
    with pytest.warns(rf.BalancerWarning, match="capture 2 steps in a row"):
        graph, results = captured(lambda: (train(), train()))
    on_cpu = trainer(model, METHODS["scheduled"](), x, every=2)
    on_cpu(), on_cpu()
    for _ in range(3):
        graph.replay()
        for weights in results:
            torch.testing.assert_close(weights.cpu(), on_cpu(), rtol=1e-9, atol=1e-9)


@each_form
def test_a_graph_replays_on_new_values(listed):
    J, losses = problem(11, 300_001, listed)
    graph, result = captured(lambda: step(J, losses))
    for _ in range(3):
        for tensor in (losses, *(entry for row in J for entry in row)) if listed else (losses, J):
            tensor.normal_()
        step(*problem(3, 1000, listed))  # must not disturb what the graph has recorded
        graph.replay()
        assert_step(result, J, losses)


@pytest.mark.parametrize("order", [range(6), [1, 0, None, 3, 5, 4]], ids=str)
def test_a_graph_of_a_training_step_advances_the_state_and_sees_a_loaded_one(order):
    (model, x), methods = network(), [METHODS["scheduled"]() for _ in range(2)]
    train = trainer(copy.deepcopy(model).cuda(), methods[0], x.cuda(), order)
    graph, weights = captured(train)
    on_cpu = trainer(model, methods[1], x, order)
    on_cpu()
    first_state = methods[1].state_dict()
    for _ in range(2):
        for _ in range(3):
            graph.replay()
            torch.testing.assert_close(weights.cpu(), on_cpu(), rtol=1e-9, atol=1e-9)
        for method in methods:
            method.load_state_dict(first_state)


@pytest.mark.parametrize("tasks", [2, 11, 40])
def test_streams_that_run_together_give_the_bits_of_a_lone_call(tasks):
    problems = [problem(tasks, 1_000_001) for _ in range(4)]
    alone = [step(*arguments) for arguments in problems]
    assert_step(alone[0], *problems[0])
    streams, results = [torch.cuda.Stream() for _ in problems], []
    torch.cuda.synchronize()
    for index in range(200):
        with torch.cuda.stream(streams[index % 4]):
            results.append(step(*problems[index % 4]))
    torch.cuda.synchronize()
    for index, result in enumerate(results):
        assert all(map(torch.equal, result, alone[index % 4]))


@each_form
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_other_than_the_current_one(listed):
    J, losses = problem(3, 10_001, listed, "cuda:1")
    result = step(J, losses)
    assert result.weights.device == losses.device
    assert torch.cuda.current_device() == 0
    assert_step(result, J, losses)


def test_a_row_longer_than_2_to_the_31():
    J = torch.full((1, 2**31 + 9), 0.5, dtype=torch.bfloat16, device="cuda")
    J[0, -1] = 1024
    assert rf.gram(J).item() == pytest.approx((2**31 + 8) / 4 + 2**20, rel=1e-5)
    rf.combine(J, [2.0], out=J[0])
    assert J[0, -2:].tolist() == [1, 2048]
    assert J.min() == 1
