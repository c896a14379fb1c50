"""Methods that need the Gram matrix only now and then."""

import torch

from .host import zeros
from .hyperparameters import Hyperparameter, check_integer
from .method import Method
from .state import State


class PeriodicMethod(Method):
    """`weigh` gets G at steps 0, `period`, 2·`period`, …, and must add 1 to `state["step"]`."""

    _on_host = True  # the balancer must know the count of good steps before it starts one
    _may_lag = False  # G is needed again

    period = Hyperparameter()

    def __init__(self, period: int) -> None:
        self._period = check_integer("period", period)

    @property
    def needs_gram(self) -> bool:  # type: ignore[override]
        return not self._memory or self._memory.tensors["step"].item() % self._period == 0

    def initial_state(self, tasks: int, device: torch.device) -> State:
        return {"step": zeros()}
