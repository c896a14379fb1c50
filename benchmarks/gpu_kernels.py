"""Times the Triton kernels on the published shapes, with CUDA events and a flushed cache."""

import argparse
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean, median

import torch
from torch import Tensor

import robgrad_fast as rf
from robgrad_fast._backends import SimplexProblem, select
from robgrad_fast._workload import ALPHA, BETA, floor, plain_torch_step, random_problem

from .cases import PEERS, TENSORS, Calls, peer_calls, per_parameter_call, step_calls
from .shapes import SHAPES, Shape
from .table import print_table

FLUSH_BYTES = 256 << 20  # twice the largest L2 cache
SMALL = {"small": Shape(11, 3_000)}


def event_times(calls: Calls, rounds: int, device: torch.device) -> dict[str, float]:
    """The median seconds of each call. It starts on an idle GPU, so the host's time counts."""
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=device)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            flush.zero_()
            torch.cuda.synchronize()
            start.record()
            call()
            end.record()
            torch.cuda.synchronize()
            times[name].append(start.elapsed_time(end) / 1e3)
    return {name: median(seconds[1:]) for name, seconds in times.items()}


def replay_of(call: Callable[[], object]) -> Callable[[], object]:
    """A graph does not keep its inputs alive, so the caller must keep `call`."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def time_shape(J: Tensor, losses: Tensor, rounds: int) -> dict[str, float]:
    splitting, out = type(select("triton", J.device))(fused=False), torch.empty_like(J[0])
    calls = step_calls(J, losses) | per_parameter_call(J, losses)
    calls["split"] = partial(splitting.robgrad, J, SimplexProblem(losses, None, ALPHA, BETA), out)
    calls |= {f"{name} graph": replay_of(calls[name]) for name in ("step", "split")}
    calls["copy"] = partial(torch.empty_like(J).copy_, J)
    calls["plain torch"] = partial(plain_torch_step, J, losses, out)
    if J.dtype == torch.float32 and find_spec("torchjd"):
        calls |= peer_calls(J)
    return event_times(calls, rounds, J.device)


def row(name: str, shape: Shape, dtype: torch.dtype, seconds: Mapping[str, float]) -> dict:
    least, step, graph = floor(seconds["read"], shape.tasks), seconds["step"], seconds["step graph"]
    row_bytes = shape.size * dtype.itemsize
    others = ("per parameter", "plain torch", *PEERS)
    return {
        "shape": name,
        "copy, GB/s": round(2 * shape.tasks * row_bytes / seconds["copy"] / 1e9),
        "graph, GB/s": round((2 * shape.tasks + 1) * row_bytes / graph / 1e9),
        "floor, µs": round(least * 1e6),
        "step, µs": round(step * 1e6),
        "graph, µs": round(graph * 1e6),
        "step, × floor": step / least,
        "graph, × floor": graph / least,
        "split graph, × graph": seconds["split graph"] / graph,
    } | {f"{other}, × step": seconds[other] / step for other in others if other in seconds}


def compare(device: torch.device, shapes: Mapping[str, Shape] = SHAPES, rounds: int = 15) -> None:
    for dtype in (torch.float32, torch.bfloat16):
        results = {
            name: time_shape(*random_problem(*shape, dtype, device), rounds)
            for name, shape in shapes.items()
        }
        rows = [row(name, shapes[name], dtype, seconds) for name, seconds in results.items()]
        print_table(f"{dtype}; per parameter, each row is in {TENSORS} tensors", rows)
        if timed := [seconds for seconds in results.values() if PEERS[0] in seconds]:
            gain = geometric_mean(min(s[peer] for peer in PEERS) / s["step"] for s in timed)
            print(f"\nOver the faster peer: {gain:.2f}× (geometric mean)", flush=True)


def qp_rows(name: str, shape: Shape, rounds: int, device: torch.device) -> list[dict]:
    """The QP alone and in a step, as graphs. Zeros cost it more rounds, and save reading rows."""
    J, losses = random_problem(*shape, torch.float32, device)
    spread = torch.linspace(1, 7, shape.tasks, device=device)
    # A row that lies beyond another gets no weight from MGDA.
    beyond = J.clone()
    beyond[1::2].add_(J[:-1:2], alpha=2)
    out, rows = torch.empty_like(J[0]), []
    for kind, (matrix, values, alpha, beta) in {
        "all positive": (J, losses, ALPHA, BETA),
        "some zero": (J, spread, ALPHA, BETA),
        "MGDA": (beyond, torch.zeros_like(losses), 1.0, 0.0),
    }.items():
        calls = {
            "QP": partial(rf.simplex_qp, rf.gram(matrix), values, alpha=alpha, beta=beta),
            "step": partial(rf.robgrad, matrix, values, alpha=alpha, beta=beta, out=out),
        }
        seconds = event_times({key: replay_of(call) for key, call in calls.items()}, rounds, device)
        zeros = int((calls["QP"]() == 0).sum())
        times = {f"{key}, µs": round(value * 1e6) for key, value in seconds.items()}
        rows.append({"shape": name, "weights": kind, "zeros": f"{zeros} of {shape.tasks}"} | times)
    return rows


def compare_qps(device: torch.device, shapes: Mapping[str, Shape], rounds: int) -> None:
    rows = [row for name, shape in shapes.items() for row in qp_rows(name, shape, rounds, device)]
    print_table("QPs in float32 steps, replayed as graphs", rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_kernels", description=__doc__)
    parser.add_argument("--small", action="store_true", help="one tiny shape, once")
    shapes, rounds = (SMALL, 1) if parser.parse_args().small else (SHAPES, 15)
    warnings.filterwarnings("error", "robgrad_fast: Triton")  # or a fallback would be timed
    compare(torch.device("cuda"), shapes, rounds)
    compare_qps(torch.device("cuda"), shapes, rounds)


if __name__ == "__main__":
    main()
