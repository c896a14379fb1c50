"""Uncertainty weighting."""

import numpy as np
import torch

from .._types import Array
from .base.adam import adam_state, adam_step
from .base.floors import refuse_negative
from .base.host import Arrays, HostMethod, Index, zeros
from .base.hyperparameters import Hyperparameter, check_number
from .base.state import State


class UW(HostMethod):
    """Minimises Σ (exp(−rᵢ)·fᵢ + rᵢ)/2 over the model and the log-variances r, so

        w = exp(−r)/2

    r starts at 0, and the method trains it with Adam at the rate `lr`. No loss may be negative.
    IMTL-L (Liu et al., 2021) is the same rule with twice these weights.

    Kendall, Gal and Cipolla, "Multi-Task Learning Using Uncertainty to Weigh Losses", 2018.

    Examples:
        >>> UW()(None, [3.0, 1.0]).tolist()
        [0.5, 0.5]
    """

    needs_gram = False

    lr = Hyperparameter()

    def __init__(self, *, lr: float = 0.025) -> None:
        self._lr = check_number("lr", lr)

    def initial_state(self, tasks: int, device: torch.device) -> State:
        return {"log_variances": zeros(tasks), **adam_state(tasks)}

    def _weigh(self, losses: Array, state: Arrays, present: Index) -> Array:
        log_variances = state["log_variances"]
        refuse_negative(self, losses, present)
        weights: Array = np.exp(-log_variances[present]) / 2
        step = adam_step(state, present, 0.5 - weights * losses, self._lr)
        # At a loss of exactly 0 the objective has no minimum, and the weight would overflow.
        log_variances[present] -= np.where(losses > 0, step, 0.0)
        return weights
