"""Times the CPU kernels on the published shapes, beside the memory floor and TorchJD."""

import argparse
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
from matplotlib.figure import Figure

import robgrad_fast as rf
from robgrad_fast import _C
from robgrad_fast._timing import best_times
from robgrad_fast._workload import floor, random_problem

from .cases import PEERS, TENSORS, peer_calls, per_parameter_call, qp_calls, step_calls
from .shapes import SHAPES, Shape
from .table import print_table

Seconds = Mapping[str, float]
PARTS = ("float32", "bfloat16", "gram", "tensors", "qp", "scaling")
PRODUCT_SIZE = 2048  # of the square matrices whose product sets the arithmetic floor


def step_row(name: str, shape: Shape, dtype: torch.dtype, seconds: Seconds) -> dict[str, object]:
    moved = (2 * shape.tasks + 1) * shape.size * dtype.itemsize
    least = floor(seconds["read"], shape.tasks)
    return {
        "shape": name,
        "floor, ms": least * 1e3,
        "step, ms": seconds["step"] * 1e3,
        "GB/s": moved / seconds["step"] / 1e9,
        "× floor": seconds["step"] / least,
        "no out=, ms": seconds["step, no out"] * 1e3,
    }


def compare_float32(shapes: Mapping[str, Shape], rounds: int) -> dict[str, Seconds]:
    results: dict[str, Seconds] = {}
    for name, shape in shapes.items():
        J, losses = random_problem(*shape)
        calls = step_calls(J, losses) | per_parameter_call(J, losses) | peer_calls(J)
        results[name] = best_times(calls, rounds=rounds)
    print_table(
        "float32",
        [
            step_row(name, shapes[name], torch.float32, seconds)
            | {f"{TENSORS} tensors, × dense": seconds["per parameter"] / seconds["step"]}
            | {f"{peer}, × step": seconds[peer] / seconds["step"] for peer in PEERS}
            for name, seconds in results.items()
        ],
    )
    gains = [min(seconds[peer] for peer in PEERS) / seconds["step"] for seconds in results.values()]
    print(f"\nOver the faster peer: {geometric_mean(gains):.2f}× (geometric mean), ", end="")
    print(f"{min(gains):.2f}× at least")
    return results


def compare_bfloat16(shapes: Mapping[str, Shape], rounds: int) -> None:
    rows = []
    for name, shape in shapes.items():
        seconds = best_times(step_calls(*random_problem(*shape, torch.bfloat16)), rounds=rounds)
        rows.append(step_row(name, shape, torch.bfloat16, seconds))
    print_table("bfloat16", rows)


def compare_gram(shapes: Mapping[str, Shape], rounds: int, product_size: int) -> None:
    """The Gram pass reads J once, and makes p(p + 1)/2 × n multiply-adds."""
    square = torch.randn(product_size, product_size)
    product = partial(torch.mm, square, square, out=torch.empty_like(square))
    celeba = shapes["CelebA"]
    rows = []
    for tasks, size in (shapes["QM9"], celeba, Shape(128, celeba.tasks * celeba.size // 128)):
        J, _ = random_problem(tasks, size)
        calls = {"gram": partial(rf.gram, J), "read": J.sum, "product": product}
        seconds = best_times(calls, rounds=rounds)
        arithmetic = seconds["product"] * tasks * (tasks + 1) / 2 * size / product_size**3
        rows.append(
            {
                "p × n": f"{tasks} × {size:,}",
                "memory floor, ms": seconds["read"] * 1e3,
                "arithmetic floor, ms": arithmetic * 1e3,
                "Gram, ms": seconds["gram"] * 1e3,
                "× the larger floor": seconds["gram"] / max(seconds["read"], arithmetic),
            }
        )
    print_table("The Gram pass, float32", rows)


def measure_tensors(rounds: int) -> None:
    """On tensors so small that nearly all of the difference from a dense J is their handling."""
    rows = []
    for tasks in (2, 11, 40):
        J, losses = random_problem(tasks, 64 * TENSORS)
        calls = {"dense": step_calls(J, losses)["step"]} | per_parameter_call(J, losses)
        seconds = best_times(calls, rounds=rounds)
        added = seconds["per parameter"] - seconds["dense"]
        rows.append({"p": tasks, "µs": added / ((tasks + 1) * TENSORS) * 1e6})
    print_table(f"One tensor of J or out=, with {TENSORS} in a row", rows)


def compare_qp(rounds: int) -> None:
    seconds = best_times(qp_calls(), rounds=rounds)
    rows = [
        {"solver": name, "µs": round(time * 1e6), "speed-up": seconds["TorchJD MGDA"] / time}
        for name, time in seconds.items()
    ]
    print_table("The QP at p = 40, warm-started", rows)


def measure_scaling(shapes: Mapping[str, Shape], rounds: int) -> None:
    rows = []
    for name, dtype in (("QM9", torch.float32), ("CelebA", torch.bfloat16)):
        tasks, size = shapes[name]
        longest, losses = random_problem(tasks, 10 * size, dtype)
        steps = {k: step_calls(longest[:, : k * size], losses)["step"] for k in (1, 2, 5, 10)}
        seconds = best_times(steps, rounds=min(rounds, 3))
        per_value = {f"{k} × n": time / (tasks * k * size) * 1e12 for k, time in seconds.items()}
        rows.append({"shape": name, "dtype": str(dtype)} | per_value)
    print_table("Picoseconds per value of J, as n grows", rows)


def plot(results: Mapping[str, Seconds], shapes: Mapping[str, Shape], path: Path) -> None:
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    series = {"step": "robgrad_fast", "step, no out": "robgrad_fast, no out="}
    series |= {peer: peer for peer in PEERS}
    for i, (key, label) in enumerate(series.items()):
        ratios = [
            row[key] / floor(row["read"], shapes[name].tasks) for name, row in results.items()
        ]
        places = [shape + 0.2 * (i - 1.5) for shape in range(len(results))]
        axes.bar_label(axes.bar(places, ratios, 0.2, label=label), fmt="%.1f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8, zorder=0)
    labels = [f"{name}\n{shapes[name].tasks} × {shapes[name].size:,}" for name in results]
    axes.set_xticks(range(len(results)), labels)
    axes.set(yscale="log", ylabel="time per step ÷ memory floor", title="float32; lower is better")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--plot", type=Path, default=Path("kernels.png"))
    parser.add_argument("--quick", action="store_true", help="tiny shapes, to see that it runs")
    options = parser.parse_args()
    shapes, rounds = SHAPES, options.rounds
    if options.quick:
        shapes, rounds = {name: Shape(shape.tasks, 3000) for name, shape in SHAPES.items()}, 1
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    print(f"torch {torch.__version__}, {_C.current_isa()}, {options.threads} threads")
    if "float32" in options.only:
        plot(compare_float32(shapes, rounds), shapes, options.plot)
        print(f"Plot: {options.plot}")
    if "bfloat16" in options.only:
        compare_bfloat16(shapes, rounds)
    if "gram" in options.only:
        compare_gram(shapes, rounds, 64 if options.quick else PRODUCT_SIZE)
    if "tensors" in options.only:
        measure_tensors(rounds)
    if "qp" in options.only:
        compare_qp(rounds)
    if "scaling" in options.only:
        measure_scaling(shapes, rounds)


if __name__ == "__main__":
    main()
