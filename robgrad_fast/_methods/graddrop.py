"""Gradient sign dropout."""

import numpy as np
import torch
from torch import Tensor

from .._extension import _C
from .._types import Array
from .base.gradients import TaskGradients
from .base.host import Arrays, Index, RandomMethod
from .base.presence import Presence
from .base.state import State


class GradDrop(RandomMethod):
    """For each parameter, keeps either the sum P of the tasks' positive gradients or the sum N of
    their negative ones. It is P with probability P / (P − N).

    No weights give that direction, so it needs `Balancer`, without `features=`, and the weights
    returned are ones.

    Chen et al., "Just Pick a Sign: Optimizing Deep Multitask Models with Gradient Sign Dropout",
    2020.

    Examples:
        >>> GradDrop()(torch.eye(2), [3.0, 1.0]).tolist()
        [1.0, 1.0]
    """

    _has_weights, _needs_jacobian = False, True

    def _weigh(self, gram: Array, state: Arrays, present: Index) -> Array:
        return np.ones(len(gram))

    def _step(
        self, gradients: TaskGradients, losses: Tensor, presence: Presence, state: State
    ) -> Tensor:
        if not self._weighs_as(GradDrop):
            raise TypeError(
                f"{type(self).__name__} has weights of its own, but GradDrop's direction uses no "
                "weights: subclass rf.Method instead"
            )
        seed = _C.random_seed(state["random"].numpy())
        weights = self._weights_in_step(gradients.gram(), losses, presence, state)
        if weights.isnan().any():
            gradients.combine(weights)
            return weights
        generator: torch.Generator | None = None

        def keep_one_sign(block: Tensor) -> Tensor:
            nonlocal generator
            generator = generator or torch.Generator(block.device).manual_seed(seed)
            positive, negative = block.clamp(min=0).sum(0), block.clamp(max=0).sum(0)
            draws = torch.empty_like(positive, dtype=torch.float32).uniform_(generator=generator)
            return positive.where(draws * (positive - negative) < positive, negative)

        gradients.reduce_columns(keep_one_sign)
        return weights
