"""Methods that minimise one loss while the others keep to their bounds."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from ..._arguments import CPU, Values
from ..._transfer import upload
from ..._types import TaskNames
from .hyperparameters import Hyperparameter, PerTask
from .method import Method
from .state import State

Bounds = float | Values | Mapping[str, float]


class ConstrainedMethod(Method):
    """The objective is the first task, or with bounds by name the one task that has none."""

    bounds = Hyperparameter(lambda self: self._given_bounds())

    def __init__(self, bounds: Bounds) -> None:
        self._names = tuple(bounds) if isinstance(bounds, Mapping) else None
        if isinstance(bounds, Mapping):
            bounds = list(bounds.values())
        elif isinstance(bounds, (int, float)):
            bounds = [bounds]
        self._bounds = PerTask("bounds", bounds, signed=True)

    def _given_bounds(self) -> list[float] | dict[str, float] | None:
        values: list[float] = self._bounds.array.tolist()
        return values if self._names is None else dict(zip(self._names, values, strict=True))

    def initial_state(self, tasks: int, device: torch.device) -> State:
        if self._names is None and tasks != self._bounds.count + 1:
            raise ValueError(
                f"losses must be the objective and one for each of the {self._bounds.count} "
                f"bounds, got {tasks} tasks"
            )
        return {}

    def _check_arguments(self, tasks: TaskNames, device: torch.device) -> None:
        super()._check_arguments(tasks, device)
        self._places(tasks, CPU)

    def _places(self, tasks: TaskNames | None, device: torch.device) -> Tensor:
        """Each task's place in the order (objective, constraints)."""
        if self._names is None:
            return torch.arange(self._bounds.count + 1, device=device)
        if tasks is None:
            raise ValueError("bounds by name need a Balancer with named tasks: give a list instead")
        if unknown := set(self._names).difference(tasks):
            raise ValueError(f"bounds names {unknown.pop()!r}, but the tasks are {tasks}")
        if len(free := [task for task in tasks if task not in self._names]) != 1:
            raise ValueError(
                f"exactly one task, the objective, must have no bound, but these have none: {free}"
            )
        return _places_on(device, tasks, (*free, *self._names))


@functools.cache  # so that a step copies nothing to the device
def _places_on(device: torch.device, tasks: TaskNames, order: TaskNames) -> Tensor:
    places = torch.tensor([order.index(task) for task in tasks], device="cpu")
    return upload(places, device)
