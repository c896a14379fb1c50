"""The two-task problem of the CAGrad paper (Liu et al., 2021), from five starts, for every method.

The gradients are in closed form and Adam is written out, since autograd and torch.optim would take
most of the time of these millions of steps.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

import robgrad_fast as rf

from .runner import Row, Runner, Size, steps

METHODS = (
    *("RobGrad", "Uniform", "UW", "DWA", "RLW", "FAMO", "MGDA", "PSMGD", "GradDrop", "PCGrad"),
    *("CAGrad", "IMTLG", "NashMTL", "FairGrad", "SDMGrad"),
    *("DualProj", "UPGrad", "AlignedMTL", "ConFIG", "GradVac", "MoDo", "STCH"),
)
STARTS = ((-8.5, 7.5), (0.0, 0.0), (9.0, 9.0), (-7.5, -0.5), (9.0, -1.0))
BALANCED, TOLERANCE = -15.0916, 0.05
RATE = 1e-3
# UW, DWA and FAMO need positive losses. The other methods ignore a shift that all losses share.
SHIFT = 21.0
RECORDS = 200
LOSSES = ["loss_1", "loss_2"]


def evaluate(x: float, y: float) -> tuple[np.ndarray, np.ndarray]:
    """The two losses and their Jacobian. Task 2 is task 1 mirrored in x.

    On y = 0 the slopes of both halves count, as published, or the start (0, 0) would not move.
    """
    gate, bend = math.tanh(y / 2), math.tanh(y)
    upper, lower, gate_slope = max(gate, 0), max(-gate, 0), (1 - gate**2) / 2
    losses, jacobian = [], []
    for mirror in (1, -1):
        offset = (mirror * x + 7) / 2 - bend
        valley = 6 + math.log(max(abs(offset), 5e-6))
        valley_slope = 1 / offset if abs(offset) >= 5e-6 else 0
        bowl = ((mirror * x - 7) ** 2 + 0.1 * (y + 8) ** 2) / 10 - 20
        losses.append(upper * valley + lower * bowl)
        along_x = mirror * (upper * valley_slope / 2 + lower * (mirror * x - 7) / 5)
        along_y = lower * (y + 8) / 50 - upper * valley_slope * (1 - bend**2)
        jacobian.append((along_x, along_y + gate_slope * ((y >= 0) * valley - (y <= 0) * bowl)))
    return np.array(losses), np.array(jacobian)


def direction_of(method: rf.Method) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    def by_weights(losses: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
        gram = torch.from_numpy(jacobian @ jacobian.T)
        return method(gram, torch.from_numpy(losses)).numpy() @ jacobian

    if not isinstance(method, rf.GradDrop):
        return by_weights
    # GradDrop has no weights, so a balancer gets linear losses with the same values and gradients.
    origin = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    balancer = rf.Balancer([origin], method)

    def by_balancer(losses: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
        origin.grad = None
        balancer.backward(torch.from_numpy(losses).addmv(torch.from_numpy(jacobian), origin))
        return origin.grad.numpy()

    return by_balancer


def descend(count: int, method: str, start: int) -> Iterator[Row]:
    kind = getattr(rf, method)
    random = "seed" in inspect.signature(kind).parameters
    direction = direction_of(kind(seed=torch.initial_seed()) if random else kind())
    point, first, second = np.array(STARTS[start]), np.zeros(2), np.zeros(2)
    losses, jacobian = evaluate(*point.tolist())

    def record(step: int) -> Row:
        return dict(zip(["step", "x", "y", *LOSSES], [step, *point, *losses], strict=True))

    yield record(0)
    for step in steps(count):
        gradient = direction(losses + SHIFT, jacobian)
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        point -= RATE / (1 - 0.9**step) * first / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
        losses, jacobian = evaluate(*point.tolist())
        if step % math.ceil(count / RECORDS) == 0 or step == count:
            yield record(step)


@functools.cache
def front() -> np.ndarray:
    """The Pareto front: for each x between the two bowls, the y with the lowest losses."""
    columns = (
        [evaluate(x, y)[0] for y in np.linspace(-9, -8, 11)] for x in np.linspace(-7, 7, 561)
    )
    return np.array([min(column, key=np.sum) for column in columns])


def score(run: pd.DataFrame) -> pd.Series:
    losses = run[LOSSES].to_numpy()
    distances = np.linalg.norm(losses - BALANCED, axis=1)
    stays = np.logical_and.accumulate(distances[::-1] <= TOLERANCE)[::-1]
    beaten = (front() < losses[-1] - TOLERANCE).all(axis=1).any()
    return pd.Series(
        {
            "front": np.isfinite(distances[-1]) and not beaten,
            "balanced": stays[-1],
            "distance": distances[-1],
            "arrival": run.step[stays].min(),
        },
        dtype=float,
    )


def summarise(rows: pd.DataFrame) -> pd.DataFrame:
    scores = rows.groupby(["method", "start"], sort=False).apply(score)
    by_method = scores.groupby("method", sort=False)
    worst = by_method.agg(lambda values: values.max(skipna=False))
    return pd.DataFrame(
        {
            "ends on the front": by_method.front.sum(),
            "ends balanced": by_method.balanced.sum(),
            "largest distance": worst.distance,
            "all balanced from step": worst.arrival,
        }
    )


def plot(rows: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(10, 7), layout="constrained")
    panels = figure.subplots(4, 6, sharex=True, sharey=True).ravel()
    for axes, (method, runs) in zip(panels, rows.groupby("method", sort=False), strict=False):
        axes.plot(*front().T, color="lightgrey", linewidth=5)
        axes.plot(BALANCED, BALANCED, "k+", markersize=14)
        for _, run in runs.groupby("start"):
            axes.plot(*run[LOSSES].T.to_numpy(), "o-", markevery=[-1], markersize=4, linewidth=1)
        axes.set_title(method, fontsize=10)
    for axes in panels[len(METHODS) :]:
        axes.remove()
    figure.supxlabel("loss 1")
    figure.supylabel("loss 2")
    return figure


def main() -> None:
    runner = Runner("toy", __doc__, steps=Size(50_000, 20, "steps from each start"))
    run = functools.partial(descend, runner.sizes["steps"])
    rows = runner.sweep(run, method=METHODS, start=range(len(STARTS)))
    runner.report(plot(rows), summarise(rows))


if __name__ == "__main__":
    main()
