"""The types that the layers pass to each other."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray
from torch import Tensor

JacobianRow = Sequence[Tensor | None]  # one task's gradient for each parameter; None is zero
Jacobian = Tensor | Sequence[JacobianRow]
Direction = Tensor | list[Tensor | None]
Out = Tensor | JacobianRow | None
Coefficient = float | Tensor
Array = NDArray[Any]
TaskNames = tuple[str | int, ...]  # tasks without names go by their positions


class RobGradResult(NamedTuple):
    direction: Direction
    weights: Tensor
    gram: Tensor


class BarrierResult(NamedTuple):
    multipliers: Tensor
    feasible: Tensor  # 0-d and boolean, so that a device need not be waited for


AVERAGES = 5  # the rows of `AutoProblem.averages`


class AutoProblem(NamedTuple):
    """AutoRobGrad's step for aim="all" apart from G, checked and cut to the tasks present."""

    losses: Tensor
    #: With mean 1 over all tasks, the absent ones included.
    priority: Tensor | None
    #: A column for each task: its last share times the number of tasks, the moving average of its
    #: gradient's norm and that average's peak, and the same two for the size of its loss.
    averages: Tensor
    #: The mean length of the plain mean's gradient, and the number of steps so far.
    length: Tensor
    #: A 0-d factor that J has and the losses lack, such as a GradScaler's.
    gradient_scale: Tensor | None = None


class AutoSolution(NamedTuple):
    weights: Tensor
    averages: Tensor
    length: Tensor


class AutoResult(NamedTuple):
    direction: Direction
    solution: AutoSolution
    gram: Tensor
