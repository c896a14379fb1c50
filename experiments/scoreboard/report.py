"""The scoreboard's table and plot."""

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from .training import PLAIN

MEASURES = {"test_error": "geometric mean of the tasks' errors", "test_worst": "worst task's loss"}


def geometric_mean(values: pd.Series) -> float:
    return float(np.exp(np.log(values).mean()))


def over_seeds(runs: pd.DataFrame, measure: str, statistic: object) -> pd.DataFrame:
    """A row for each problem that has the measure, and a column for each method."""
    if measure == "test_worst":
        runs = runs[runs.shared_unit]
    labels = runs.problem + np.where(runs.held_out, " (held out)", "")
    grid = runs.groupby([labels, runs.method])[measure].agg(statistic).unstack()
    return grid.loc[labels.unique(), runs.method.unique()]


def relative(grid: pd.DataFrame) -> pd.DataFrame:
    return grid.div(grid[PLAIN], axis=0)


def table(runs: pd.DataFrame, times: pd.DataFrame) -> pd.DataFrame:
    """Each result over the plain mean's, and in brackets the step's cost over the plain step's.

    ↓ marks a method whose worst seed beats the plain mean's best, and ↑ the reverse.
    """
    fastest = times.groupby(["problem", "method"], as_index=False).step_ms.min()
    runs = runs.drop(columns="step_ms", errors="ignore").merge(fastest)
    return pd.concat(_section(runs, measure) for measure in MEASURES)


def _section(runs: pd.DataFrame, measure: str) -> pd.DataFrame:
    means, lowest, highest = (over_seeds(runs, measure, f) for f in (geometric_mean, "min", "max"))
    milliseconds, rates = (over_seeds(runs, x, "min").loc[means.index] for x in ("step_ms", "rate"))
    ratios, costs = relative(means), relative(milliseconds)
    better, worse = highest.lt(lowest[PLAIN], axis=0), lowest.gt(highest[PLAIN], axis=0)
    marks = np.select([better, worse], ["↓", "↑"], "")
    cells = ratios.map(_short) + marks + costs.map(" ({:.1f}×)".format)
    cells[PLAIN] = means[PLAIN].map("{:.3g}".format) + milliseconds[PLAIN].map(
        " ({:.1f} ms)".format
    )
    cells.insert(0, "rate", rates[PLAIN].map("{:g}".format))

    held_out = means.index.str.endswith("(held out)")
    summary = {
        "geometric mean": ratios.agg(geometric_mean).map(_short),
        "mean rank": means.rank(axis=1).mean().map("{:.1f}".format),
        "mean rank, held out": means[held_out].rank(axis=1).mean().map("{:.1f}".format),
    }
    heading = pd.DataFrame(index=[f"**{MEASURES[measure]}**"], columns=cells.columns)
    return pd.concat([heading, cells, pd.DataFrame(summary).T]).fillna("")


def _short(ratio: float) -> str:
    if not np.isfinite(ratio):
        return "diverged"
    return f"{ratio:.2f}" if 0.1 <= ratio < 10 else f"{ratio:.2g}"


def plot(runs: pd.DataFrame) -> Figure:
    grids = [relative(over_seeds(runs, x, geometric_mean)).drop(columns=PLAIN) for x in MEASURES]
    figure = Figure(figsize=(3 + 0.6 * grids[0].shape[1], 9), layout="constrained")
    panels = figure.subplots(2, sharex=True, height_ratios=[len(grid) for grid in grids])
    for axes, grid, title in zip(panels, grids, MEASURES.values(), strict=True):
        colours = {"cmap": "RdBu_r", "norm": LogNorm(1 / 3, 3), "aspect": "auto"}
        image = axes.imshow(grid.fillna(np.inf).clip(0.4, 2.5), **colours)
        for (row, column), ratio in np.ndenumerate(grid):
            colour = "black" if 0.5 < ratio < 2 else "white"
            axes.text(column, row, _short(ratio), ha="center", va="center", size=8, color=colour)
        axes.set_xticks(range(grid.shape[1]), grid.columns, rotation=30, ha="right")
        axes.set_yticks(range(len(grid)), grid.index)
        axes.set_title(f"{title} on the test set ÷ the plain mean's", size=10)
    bar = figure.colorbar(image, ax=panels, ticks=[0.5, 1, 2], format="{x:g}", shrink=0.4)
    bar.minorticks_off()
    return figure
