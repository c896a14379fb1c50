"""What happened in a step."""

from typing import NamedTuple

from torch import Tensor

from .._types import TaskNames


class StepRecord(NamedTuple):
    """Logging and diagnostics read only this. Its tensors are float64, unscaled, and the same on
    every rank."""

    kind: str  # such as "exact"
    tasks: TaskNames
    present: list[bool]
    losses: Tensor  # 0 for an absent task
    weights: Tensor
    gram: Tensor | None = None
    error_bound: Tensor | None = None
    fallback: str | None = None  # why the step was not of the kind that the user asked for
