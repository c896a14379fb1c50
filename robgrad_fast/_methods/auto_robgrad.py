"""RobGrad with nothing to tune."""

from typing import Literal

import torch
from torch import Tensor

from .._types import AVERAGES, AutoProblem, AutoSolution
from .base.gradients import TaskGradients
from .base.hyperparameters import ByTask, Hyperparameter, PerTask
from .base.method import Method
from .base.presence import Presence
from .base.shares import equal_shares, redivide, shares_among
from .base.state import State

# For aim="worst". They were chosen on the validation sets of the scoreboard's development problems.
_DECAY = 0.9  # of the moving average of the losses' size
_DAMPING = 3.0  # β over √(p × the sum of squared deviations so far)
_EQUAL_PART = 0.2  # of the weight, so that no task is left behind while it is not the worst


class AutoRobGrad(Method):
    """RobGrad's QP, with its scales and coefficients set from the training run itself.

    The QP is the paper's, and `RobGrad` is the paper's algorithm. The rules that set it up here are
    this project's own. With `aim="all"`, put the heads among the balancer's `params` if they start
    at or near zero.

    Args:
        aim: "all" brings every task as near as it can to what it would reach alone. The losses may
            have any units, and the direction is about as long as the plain mean's gradient.
            "worst" lowers the largest loss. The losses must share a unit, the weights sum to 1,
            and a step is one backward pass.
        priority: A positive number for each task, as a list or a dict by task name. A task left
            out of a dict has 1. Raising it lowers that task's loss where tasks compete.

    Raises:
        ValueError: If `aim` is unknown, or `priority` is not positive or does not fit the tasks.

    Examples:
        A gradient 100 times as long gets a hundredth of the weight:

        >>> weights = AutoRobGrad()(torch.diag(torch.tensor([1.0, 1e4])), [1.0, 100.0])
        >>> round(float(weights[0] / weights[1]), 6)
        100.0
        >>> AutoRobGrad("worst")(None, [3.0, 1.0]).round(decimals=3).tolist()
        [0.567, 0.433]
    """

    aim = Hyperparameter()
    priority = Hyperparameter()

    def __init__(
        self, aim: Literal["all", "worst"] = "all", *, priority: ByTask | None = None
    ) -> None:
        if aim not in ("all", "worst"):
            raise ValueError(f"aim must be 'all' or 'worst', got {aim!r}")
        self._aim = aim
        self._priority = None if priority is None else PerTask.positive("priority", priority, 1.0)
        self.needs_gram = aim == "all"

    def initial_state(self, tasks: int, device: torch.device) -> State:
        if self._priority:
            self._priority.check(tasks)
        shares = equal_shares(tasks, device)
        if self._aim == "worst":
            zero = shares.new_zeros(())
            return {"shares": shares, "loss_size": zero, "squared_deviations": zero.clone()}
        averages = shares.new_zeros(AVERAGES, tasks)
        averages[0] = 1
        return {"averages": averages, "length": shares.new_zeros(2)}

    def weigh(self, gram: Tensor, losses: Tensor, state: State, present: Tensor | slice) -> Tensor:
        if self._aim == "worst":
            return _weigh_worst(losses, self._priority_of(present, losses.device), state, present)
        solution = self._kernels(gram.device).auto_qp(gram, self._problem(losses, state, present))
        return _keep(solution, state, present)

    def _step(
        self, gradients: TaskGradients, losses: Tensor, presence: Presence, state: State
    ) -> Tensor:
        if self._aim == "worst" or not self._weighs_as(AutoRobGrad):
            return super()._step(gradients, losses, presence, state)
        problem = self._problem(presence.select(losses), state, presence.index)
        solution = gradients.auto_robgrad(problem, presence)
        return presence.expand(_keep(solution, state, presence.index))

    def _problem(self, losses: Tensor, state: State, present: Tensor | slice) -> AutoProblem:
        averages = state["averages"]
        if not isinstance(present, slice):
            averages = averages[:, present]
        priority = self._priority_of(slice(None), losses.device)
        if priority is not None:
            # It acts through both the anchor and the demand, so each gets its root.
            priority = (priority.sqrt() / priority.sqrt().mean())[present]
        return AutoProblem(losses, priority, averages, state["length"])

    def _priority_of(self, present: Tensor | slice, device: torch.device) -> Tensor | None:
        return self._in_order(self._priority).of(present, device) if self._priority else None


def _keep(solution: AutoSolution, state: State, present: Tensor | slice) -> Tensor:
    """Stores the new averages, and returns the weights."""
    if isinstance(present, slice):
        state["averages"] = solution.averages
    else:
        state["averages"][:, present] = solution.averages
    state["length"] = solution.length
    return solution.weights


def _weigh_worst(
    losses: Tensor, priority: Tensor | None, state: State, present: Tensor | slice
) -> Tensor:
    """RobGrad's QP with α = 0 is a projected step on the simplex. β grows as in AdaGrad."""
    tasks = len(losses)
    if priority is not None:
        losses = torch.where(losses > 0, losses * priority, losses / priority)
    size, known = losses.abs().mean(), state["loss_size"]
    size = state["loss_size"] = torch.where(known > 0, _DECAY * known + (1 - _DECAY) * size, size)
    # Relative to the losses' present size, so that the shares still move once the losses are small.
    deviations = ((losses - losses.mean()) / size).where(size > 0, 0)
    state["squared_deviations"] += deviations @ deviations
    beta = _DAMPING * (tasks * state["squared_deviations"]).sqrt()
    step = (deviations / (2 * beta)).where(beta > 0, 0)
    shares = _project_onto_simplex(shares_among(state["shares"], present) + step)
    redivide(state["shares"], present, shares)

    weights = (1 - _EQUAL_PART) * shares + _EQUAL_PART / tasks
    return weights if priority is None else weights * priority / (weights @ priority)


def _project_onto_simplex(point: Tensor) -> Tensor:
    """By sorting, which never waits for a device, however many tasks there are."""
    sums = point.sort(descending=True).values.cumsum(0)
    counts = torch.arange(1, len(point) + 1, device=point.device)
    return (point - ((sums - 1) / counts).max()).clamp(min=0)
