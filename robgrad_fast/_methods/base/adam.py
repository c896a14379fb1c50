"""Adam with torch's defaults, for methods that learn one value per task."""

import numpy as np

from ..._types import Array
from .host import Arrays, Index, zeros
from .state import State


def adam_state(tasks: int) -> State:
    """Each task counts its own steps, since it may be absent from some."""
    return {name: zeros(tasks) for name in ("first_moment", "second_moment", "steps")}


def adam_step(state: Arrays, tasks: Index, gradient: Array, rate: float) -> Array:
    """Advances the moments of `tasks`, and returns what to subtract from their values."""
    steps = state["steps"][tasks] = state["steps"][tasks] + 1
    first = 0.9 * state["first_moment"][tasks] + 0.1 * gradient
    second = 0.999 * state["second_moment"][tasks] + 0.001 * gradient * gradient
    state["first_moment"][tasks], state["second_moment"][tasks] = first, second
    step: Array = rate * first / (1 - 0.9**steps) / (np.sqrt(second / (1 - 0.999**steps)) + 1e-8)
    return step
