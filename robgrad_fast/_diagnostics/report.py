"""The result of `diagnose`, as text and as a plot."""

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from .._types import TaskNames
from .advice import advise

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDEST_TABLE, _MOST_LABELS = 12, 40  # tasks


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """What `diagnose` returns. An entry is NaN if no batch had a gradient for it.

    Attributes:
        tasks: The tasks' names, or their positions.
        losses: The (p,) mean losses.
        norms: The (p,) mean lengths of the tasks' gradients.
        cosines: The (p, p) mean cosines between them.
        costs: For each kind of step that applies, its time over that of a plain forward and
            backward pass.
    """

    tasks: TaskNames
    losses: Tensor
    norms: Tensor
    cosines: Tensor
    costs: dict[str, float]

    def __repr__(self) -> str:
        costs = [[kind, f"{cost:.1f}"] for kind, cost in self.costs.items()]
        advice = advise(self._names(), self.norms, self.cosines, self.costs)
        return "\n\n".join(
            [
                self._task_table(),
                _table(["Kind of step", "Cost in plain steps"], costs),
                *(textwrap.fill(x, 100, break_on_hyphens=False) for x in advice),
            ]
        )

    def _names(self) -> list[str]:
        return [name if name.isprintable() else repr(name) for name in map(str, self.tasks)]

    def _task_table(self) -> str:
        names = self._names()
        if len(names) <= _WIDEST_TABLE:
            headings = [f"cos {name}" for name in names]
            cosines = [[f"{x:+.2f}" for x in row] for row in self.cosines.tolist()]
        else:
            headings = ["lowest cosine", "with"]
            lowest = zip(*self.cosines.nan_to_num(1.0).fill_diagonal_(2).min(1), strict=True)
            cosines = [[f"{cosine:+.2f}", names[other]] for cosine, other in lowest]
        columns = zip(names, self.losses, self.norms, cosines, strict=True)
        rows = [[name, f"{loss:.3g}", f"{norm:.3g}", *rest] for name, loss, norm, rest in columns]
        return _table(["Task", "Loss", "Gradient norm", *headings], rows)

    def plot(self) -> "Figure":
        """The cosines and the norms, as a Matplotlib figure. Save it with `savefig`."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(10, 4.5), layout="constrained")
        left, right = figure.subplots(1, 2, sharey=True)
        image = left.imshow(self.cosines.numpy(), cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
        figure.colorbar(image, ax=left)
        left.set_title("cosine of the gradients: red is conflict")
        right.barh(places := range(len(self.tasks)), self.norms.numpy())
        right.set(title="gradient norm", xscale="log" if (self.norms > 0).any() else "linear")
        if len(places) <= _MOST_LABELS:
            left.set_xticks(places, self._names(), rotation=90, parse_math=False)
            left.set_yticks(places, self._names(), parse_math=False)
        return figure


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column is flush left, and the others flush right."""
    first, *others = (max(map(len, column)) for column in zip(headings, *rows, strict=True))
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], others)] for row in [headings, *rows])
    return "\n".join(map("  ".join, lines))
