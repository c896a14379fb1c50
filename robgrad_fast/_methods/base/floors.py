"""Refuses a loss that is lower than a method's formula allows."""

import numpy as np
from torch import Tensor

from ..._types import Array
from .state import Stateful


def refuse_below(
    method: Stateful, floors: Array | float, losses: Array, present: Array | slice, remedy: str
) -> None:
    if np.count_nonzero(low := losses < floors):
        assert method._memory is not None
        first, tasks = int(low.argmax()), method._memory.tasks
        task = method._context.label(int(np.arange(tasks)[present][first]), tasks)
        raise ValueError(
            f"the loss of task {task} is {losses[first]:g}, but {type(method).__name__} needs at "
            f"least {np.broadcast_to(floors, losses.shape)[first]:g}: {remedy}"
        )


def refuse_negative(
    method: Stateful, losses: Array | Tensor, present: Array | Tensor | slice
) -> None:
    """For losses on a device, it is a host–device synchronisation."""
    values = losses.numpy(force=True) if isinstance(losses, Tensor) else losses
    index = present.numpy(force=True) if isinstance(present, Tensor) else present
    remedy = "add a constant to that loss, or use a method such as rf.AutoRobGrad()"
    refuse_below(method, 0.0, values, index, remedy)
