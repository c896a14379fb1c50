"""What the balancer asks of one step's gradients, beyond what a method asks."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._backends import Backend, select
from ..._methods.base.gradients import TaskGradients
from ..autograd.rows import Row
from ..jacobian.columns import Columns
from ..jacobian.linear_head import Slices
from ..parallel.placement import Placement
from .matrix_free.backoff import Backoff


class Options(NamedTuple):
    backend: str
    placement: Placement
    scale: Tensor | None  # the GradScaler's factor: in the gradients, and not in G or f
    weigh_heads: bool
    retain_graph: bool
    error_if_nonfinite: bool
    batched: bool


class Outcome(NamedTuple):
    gradients: Row  # what to add to each leaf's `.grad`
    gram: Tensor | None
    finite: Tensor  # whether each task's gradients were finite; 0-d where they cannot be told apart
    error_bound: Tensor | None = None
    backoff: Backoff | None = None  # for the next step, if this one is good


class StepGradients(TaskGradients):
    """One way to obtain the task gradients. Nothing here touches `.grad`."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._device = options.placement.params[0].device
        self.backend = select(options.backend, self._device)

    @abstractmethod
    def finish(self, weights: Tensor) -> Outcome:
        """Called once the method has formed the direction, with the weights that it returned."""

    def _unscale(self, gram: Tensor) -> Tensor:
        scale = self._options.scale
        return gram if scale is None else gram / scale.square()

    def _head_weights(self, weights: Tensor) -> Tensor:
        # A bad step reaches unweighted heads as well, since 0 × NaN is NaN.
        return weights if self._options.weigh_heads else weights * 0 + 1

    def _backend_for(self, columns: Columns) -> Backend:
        device = columns.leaves[0].device
        return self.backend if device == self._device else select("auto", device)

    def _nonfinite_rows(
        self, groups: list[Columns], like: Tensor, slices: Sequence[Slices] = ()
    ) -> Tensor:
        """For each entry of `like`, whether that row holds NaN or infinity on any rank."""
        bad = torch.zeros_like(like, dtype=torch.bool)
        for part in slices:
            bad |= part.nonfinite(like)
        for columns in groups:
            gram = self._backend_for(columns).gram(columns.rows)
            bad |= ~gram.diagonal().isfinite().to(bad.device)
        return self._options.placement.ranks.any(bad)


def symmetric(matrix: Tensor) -> Tensor:
    """An all-reduce may add up an entry and its mirror image in different orders."""
    return torch.triu(matrix) + torch.triu(matrix, 1).T


def unreached_params() -> ValueError:
    return ValueError("losses do not depend on any of params: are they frozen, or detached?")
