"""What a balancer tells its method about the training run."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Context(NamedTuple):
    names: tuple[str | int, ...] | None = None
    #: Whether G, though held in float64, is only good to float32's digits.
    rough: bool = False
    #: Adds up a CPU tensor over the processes, all of which must call it.
    total: Callable[[Tensor], Tensor] | None = None

    def __reduce__(self) -> tuple[type["Context"], tuple[object, ...]]:
        return Context, (self.names, self.rough)  # a process group cannot be copied or pickled

    @property
    def noise(self) -> float:
        """How far a cosine from G may be off. The largest error seen between proportional float32
        gradients is 1.9e-7."""
        return 2.0**-22 if self.rough else 2.0**-48

    def task_names(self, tasks: int) -> tuple[str | int, ...]:
        """The tasks' names, or their positions if they have none."""
        return self.names if self.names and len(self.names) == tasks else tuple(range(tasks))

    def label(self, task: int, tasks: int) -> str:
        """A task as an error message shows it."""
        return repr(self.task_names(tasks)[task])
