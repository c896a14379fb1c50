"""Weights that the user gives."""

import torch
from torch import Tensor

from .._types import TaskNames
from .base.hyperparameters import ByTask, Hyperparameter, PerTask
from .base.method import Method
from .base.state import State


class Constant(Method):
    """The given weights, by position or by name. A single 1 among zeros trains that task alone.

    Examples:
        >>> Constant([0.0, 1.0])(None, [3.0, 1.0]).tolist()
        [0.0, 1.0]
    """

    needs_gram = False

    weights = Hyperparameter()

    def __init__(self, weights: ByTask) -> None:
        self._weights = PerTask("weights", weights, signed=True)
        self.signed_weights = self._weights.has_negative

    def initial_state(self, tasks: int, device: torch.device) -> State:
        self._weights.check(tasks)
        return {}

    def weigh(self, gram: Tensor, losses: Tensor, state: State, present: Tensor | slice) -> Tensor:
        return self._in_order(self._weights).of(present, losses.device).clone()

    def _constant_weights(self, tasks: TaskNames, device: torch.device) -> Tensor | None:
        if not self._is_exactly(Constant):
            return None
        self._weights.check(len(tasks))
        return self._weights.ordered(tasks).of(slice(None), device)
