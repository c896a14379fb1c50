"""Projections onto the cone of directions that conflict with no task."""

import numpy as np
import torch

from ..._extension import _C
from ..._types import Array
from .host import Arrays, HostMethod, Index
from .hyperparameters import ByTask, Hyperparameter, PerTask, check_number
from .state import State


class DualConeMethod(HostMethod):
    """What DualProj and UPGrad share."""

    _separately: bool  # whether each gradient is projected alone

    preference = Hyperparameter()
    ridge = Hyperparameter()

    def __init__(self, *, preference: ByTask | None = None, ridge: float = 1e-4) -> None:
        self._preference = (
            None if preference is None else PerTask("preference", preference, signed=False)
        )
        self._ridge = check_number("ridge", ridge, 1e-12)

    def initial_state(self, tasks: int, device: torch.device) -> State:
        if self._preference:
            self._preference.check(tasks)
        return {}

    def _weigh(self, gram: Array, state: Arrays, present: Index) -> Array:
        if self._preference:
            preference = self._in_order(self._preference).array[present]
        else:
            preference = np.empty(len(gram))
            preference.fill(1 / len(gram))
        return _C.dual_cone(gram, preference, self._ridge, self._separately)
