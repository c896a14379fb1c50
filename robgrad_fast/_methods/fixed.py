"""Weights that do not change."""

import torch
from torch import Tensor

from .method import Method
from .settings import ByTask, PerTask
from .state import State


class Uniform(Method):
    """The mean of the losses that are present: w = 1/p. Their plain sum is p times this.

    Examples:
        >>> Uniform()(None, [3.0, 1.0]).tolist()
        [0.5, 0.5]
    """

    needs_gram = False
    _infallible = True

    def weigh(self, gram: Tensor, losses: Tensor, state: State, present: Tensor | slice) -> Tensor:
        return torch.full_like(losses, 1 / losses.numel())


class Constant(Method):
    """The given weights, by position or by name. A single 1 among zeros trains that task alone.

    Examples:
        >>> Constant([0.0, 1.0])(None, [3.0, 1.0]).tolist()
        [0.0, 1.0]
    """

    needs_gram = False
    _infallible = True

    def __init__(self, weights: ByTask) -> None:
        self._weights = PerTask("weights", weights, signed=True)
        self.signed_weights = self._weights.has_negative

    def initial_state(self, tasks: int, device: torch.device) -> State:
        self._weights.check(tasks)
        return {}

    def weigh(self, gram: Tensor, losses: Tensor, state: State, present: Tensor | slice) -> Tensor:
        weights = self._in_order(self._weights)
        if losses.is_cpu and isinstance(present, slice):
            return torch.from_numpy(weights.array.copy())  # quicker than clone()
        return weights.of(present, losses.device).clone()
