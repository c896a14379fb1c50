"""Every method at its defaults on the same problems, against the plain mean of the losses.

Each problem's learning rate is the one that is best for the plain mean on the validation set.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd
import torch

from ..runner import Row, Runner, Size
from . import chemistry, data, equations, images, report, tabular, text
from .problem import Problem
from .training import METHODS, PLAIN, evaluate, train

RATES = {"Adam": (1e-3, 3e-3, 1e-2, 3e-2, 1e-1), "SGD": (1e-2, 3e-2, 1e-1, 3e-1, 1.0)}
TIMED_PART = 0.1  # of a run's steps


class Entry(NamedTuple):
    problem: type[Problem]
    optimizer: str = "Adam"


# AutoRobGrad's rules and constants were chosen on the validation sets of these problems alone.
DEVELOPMENT = {
    "QM9": Entry(chemistry.Qm9),
    "40 tasks": Entry(images.FortyTasks),
    "Fashion": Entry(images.FashionByClass),
    "Fashion, SGD": Entry(images.FashionByClass, "SGD"),
    "clicks": Entry(tabular.Clicks),
    "Poisson": Entry(equations.Poisson),
    "Helmholtz": Entry(equations.Helmholtz),
}
HELD_OUT = {
    "Multi-MNIST": Entry(images.MultiMnist),
    "Multi-MNIST, SGD": Entry(images.MultiMnist, "SGD"),
    "Adult": Entry(tabular.AdultGroups),
    "reconstruction": Entry(images.Reconstruction),
    "mixed units": Entry(chemistry.MixedUnits),
    "language": Entry(text.LanguageMixture),
    "Burgers": Entry(equations.Burgers),
}
ENTRIES = DEVELOPMENT | HELD_OUT


def step_count(runner: Runner, entry: Entry, part: float = 1.0) -> int:
    return max(2, round(part * entry.problem.steps * runner.sizes["percent"] / 100))


def score(runner: Runner, sets: data.Data, name: str) -> pd.DataFrame:
    """Every method's runs on one problem, at the plain mean's best learning rate."""
    entry = ENTRIES[name]

    def run(problem: str, purpose: str, method: str, rate: float) -> Iterator[Row]:
        model = entry.problem(sets)
        train(model, method, entry.optimizer, rate, step_count(runner, entry))
        yield evaluate(model)

    sweep = functools.partial(runner.sweep, run, problem=[name], purpose=["score"])
    rates = RATES[entry.optimizer][: 2 if runner.quick else None]
    grid = sweep(method=[PLAIN], rate=rates, seed=runner.seeds(3))
    rate = grid.groupby("rate").validation_error.agg(report.geometric_mean).idxmin()
    runs = sweep(method=[PLAIN, *METHODS], rate=[rate], seed=runner.seeds(3))
    return runs.assign(held_out=name in HELD_OUT, shared_unit=entry.problem.shared_unit)


def time_steps(runner: Runner, sets: data.Data, name: str) -> pd.DataFrame:
    """Short runs in turn, at the lowest rate: a run that diverges has steps of another cost."""
    entry = ENTRIES[name]
    rate, count = RATES[entry.optimizer][0], step_count(runner, entry, TIMED_PART)

    def run(problem: str, purpose: str, method: str) -> Iterator[Row]:
        yield {"step_ms": 1000 * train(entry.problem(sets), method, entry.optimizer, rate, count)}

    axes = {"problem": [name], "purpose": ["cost"], "seed": runner.seeds(3)}
    return runner.sweep(run, **axes, method=[PLAIN, *METHODS])


def start() -> tuple[Runner, data.Data]:
    runner = Runner(
        "scoreboard",
        __doc__,
        data.SOURCE,
        percent=Size(100, 1, "percentage of each problem's steps to take"),
        molecules=Size(20_000, 200, "molecules to train on"),
    )
    read = functools.partial(data.read, molecule_count=runner.sizes["molecules"])
    return runner, runner.load(read, data.write_stand_in)


def main() -> None:
    runner, sets = start()
    # Saturated networks are full of denormal numbers, which would slow some methods' steps tenfold.
    torch.set_flush_denormal(True)
    try:
        runs = pd.concat(score(runner, sets, name) for name in ENTRIES)
        times = pd.concat(time_steps(runner, sets, name) for name in ENTRIES)
    finally:
        torch.set_flush_denormal(False)
    tables = [report.by_problem(runs, times, measure) for measure in report.MEASURES]
    runner.report(report.plot(runs, times), report.summary(runs, times), *tables)
