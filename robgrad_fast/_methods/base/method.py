"""The base class of all methods."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._arguments import (
    CPU,
    Values,
    check_floating,
    check_gram,
    check_task_count,
    check_vector,
    float64_device,
)
from ..._backends import Backend, select
from ..._extension import _C
from ..._transfer import is_capturing
from .context import Context
from .gradients import TaskGradients
from .hyperparameters import PerTask
from .presence import Mask, Presence
from .state import FORMAT, Memory, State, check_format, restore

_ALL = slice(None)
_NO_GRAM = torch.empty(0, 0, dtype=torch.float64, device=CPU)
# A replay writes to these states, so they must outlive reset() and their methods.
_captured: dict[int, Memory] = {}


class Method:
    """A rule that turns the Gram matrix and the losses into task weights.

    A subclass defines `weigh`, and `initial_state` if it remembers anything. This class then
    handles absent tasks, non-finite input and `state_dict`.

    Examples:
        >>> class InverseNorm(Method):
        ...     def weigh(self, gram, losses, state, present):
        ...         return gram.diagonal().rsqrt()
        >>> InverseNorm()(4 * torch.eye(2), [1.0, 1.0]).tolist()
        [0.5, 0.5]
    """

    needs_gram: bool = True
    """False if the weights need only the losses. A step then costs one backward pass."""
    signed_weights: bool = False
    """True if a weight can be negative. `Balancer` then leaves the heads unweighted by default."""

    _memory: Memory | None = None
    _context = Context()
    _backend: Backend | None = None  # the balancer's, during a step
    _independent_batches = False  # whether each micro-batch must keep its own task gradients
    _on_host = False  # whether G and f are brought to the CPU, where the state then lives
    _lean = False  # whether `weigh` returns a tensor that nothing else holds, and may be run again
    _infallible = False  # also: given finite input, it raises before any change or else succeeds

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not cls.__module__.startswith("robgrad_fast."):
            cls._lean = cls._infallible = False  # a user's subclass has made neither promise

    def initial_state(self, tasks: int, device: torch.device) -> State:
        """The named tensors that the method starts from."""
        return {}

    def weigh(self, gram: Tensor, losses: Tensor, state: State, present: Tensor | slice) -> Tensor:
        """The float64 weights of the tasks present, to which `gram` and `losses` are already cut.

        `state` may be changed freely: it is kept only if the step turns out finite. It covers all
        tasks, and `present` indexes it. `gram` is empty if `needs_gram` is false.
        """
        raise NotImplementedError(f"{type(self).__name__} must define weigh()")

    def __call__(
        self, gram: Tensor | None, losses: Values, *, present: Mask | None = None
    ) -> Tensor:
        """Returns the (p,) float64 weights and advances the state.

        `present` is p booleans. An absent task gets weight 0, and its loss and its row of `gram`
        are ignored. Non-finite input gives NaN weights, and leaves the state as it was.
        """
        tasks = _C.plain_vector(losses)
        if not self.needs_gram:
            gram = _NO_GRAM
        elif _C.plain_matrix(gram) != tasks:
            tasks = 0
        if not tasks:
            return self._convert_and_call(gram, losses, present)
        return self._call(gram, losses, present, tasks)  # type: ignore[arg-type]

    def _convert_and_call(
        self, gram: Tensor | None, losses: Values, present: Mask | None
    ) -> Tensor:
        matrix, vector = _checked(gram, losses, self.needs_gram)
        context, device = self._context, float64_device(vector.device)
        if matrix.dtype != torch.float64:
            self._context = context._replace(rough=True)
        home = CPU if self._on_host else device
        vector = vector.to(home).double()
        matrix = matrix.to(home).double() if len(matrix) else matrix
        try:
            plain = home == CPU and (not len(matrix) or _C.plain_matrix(matrix))
            tasks = _C.plain_vector(vector) if plain else 0
            return self._call(matrix, vector, present, tasks).to(device)
        finally:
            self._context = context

    def _call(self, gram: Tensor, losses: Tensor, present: Mask | None, tasks: int) -> Tensor:
        """Takes a short cut for the usual step on a CPU, where a method may need less time than
        the general checks do. `tasks` is 0 unless the input is there, and known to be finite."""
        memory = self._memory
        if present is None and memory and memory.tasks == tasks and memory.device == CPU:
            if self._infallible:
                return self.weigh(gram, losses, memory.tensors, _ALL)
            if self._lean:
                state = memory.tensors and {name: x.clone() for name, x in memory.tensors.items()}
                weights = self.weigh(gram, losses, state, _ALL)
                if _C.plain_vector(weights) == tasks:
                    memory.tensors.update(state)
                    return weights
        return self._guarded_call(gram, losses, present)

    def _guarded_call(self, matrix: Tensor, vector: Tensor, present: Mask | None) -> Tensor:
        device = vector.device
        presence = Presence(present, len(vector), device)
        vector = presence.select(vector)
        matrix = presence.submatrix(matrix) if len(matrix) else vector.new_empty(0, 0)

        def weigh(state: State) -> tuple[Tensor, Tensor]:
            finite = matrix.isfinite().all() & vector.isfinite().all()
            if finite.is_cpu and not finite:
                return vector.new_empty(presence.count), finite
            # On a device the verdict is not awaited, so `weigh` runs on harmless stand-ins.
            # Either way it gets copies, which it may overwrite.
            inputs = (x.clone() if x.is_cpu else x.where(finite, 1.0) for x in (matrix, vector))
            weights = self.weigh(next(inputs), next(inputs), state, presence.index)
            weights = _checked_weights(type(self).__name__, weights, len(vector))
            return presence.expand(weights), finite & weights.isfinite().all()

        weights, good = self._attempt(presence.count, device, weigh)
        return weights.where(good, torch.nan)

    def _step(
        self, gradients: TaskGradients, losses: Tensor, presence: Presence, state: State
    ) -> Tensor:
        """Forms the direction from J and returns the p weights. Runs within `_attempt`."""
        gram = gradients.gram() if self.needs_gram else None
        self._backend = gradients.backend
        try:
            weights = self(gram, losses, present=presence.argument).detach().double()
        finally:
            self._backend = None
        gradients.combine(weights)
        return weights

    def _weighs_as(self, kind: type["Method"]) -> bool:
        """False for a subclass with weights of its own, which `kind._step` would bypass."""
        return type(self).weigh is kind.weigh and type(self).__call__ is kind.__call__

    def _in_order(self, values: PerTask) -> PerTask:
        """A per-task hyper-parameter in the order of the current step's tasks."""
        if values.keys is None:
            return values
        assert self._memory is not None
        return values.ordered(self._context.task_names(self._memory.tasks))

    def _kernels(self, device: torch.device) -> Backend:
        return self._backend or select("auto", device)

    def _attempt(
        self, tasks: int, device: torch.device, step: Callable[[State], tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        """Runs `step` on a copy of the state. It returns (weights, good), and the copy is kept
        only if `good` is true and nothing was raised."""
        before, device = self._memory, CPU if self._on_host else device
        if before is not None and before.tasks != tasks and before.tensors:
            raise ValueError(
                f"losses has {tasks} tasks, but {type(self).__name__} has state for "
                f"{before.tasks}: call reset() to start again"
            )
        if before is not None and before[:2] == (tasks, device):
            kept = before
        else:
            kept = self._build_memory(tasks, device, before and before.tensors)
        if is_capturing(device):
            _captured[id(kept)] = kept
        self._memory = kept.copy()
        try:
            weights, good = step(self._memory.tensors)
        except BaseException:
            self._memory = before
            raise
        if not (good.is_cpu or self._on_host):
            kept.overwrite_if(good, self._memory)
            self._memory = kept
        elif not good:
            self._memory = before
        return weights, good

    def _build_memory(
        self, tasks: int, device: torch.device, saved: Mapping[str, Any] | None
    ) -> Memory:
        fresh = self.initial_state(tasks, device)
        if fresh and is_capturing(device):
            raise RuntimeError(
                f"{type(self).__name__} has no state on {device} yet, so every replay of this CUDA "
                "graph would start it anew: take a step before the capture"
            )
        return Memory(tasks, device, fresh if saved is None else restore(saved, fresh))

    def reset(self) -> None:
        """Forgets the state and the number of tasks."""
        self._memory = None

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, as tensors and plain values. Hyper-parameters are not in it."""
        memory = self._memory
        return {
            "format": FORMAT,
            "method": type(self).__name__,
            "tasks": memory and memory.tasks,
            "state": memory.copy().tensors if memory else {},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes over a state of the same method and task count. Refuses any other, unchanged."""
        name = type(self).__name__
        state = check_format(state, {"method", "tasks", "state"}, "a method")
        if state["method"] != name:
            raise ValueError(f"state is for the method {state['method']!r}, not {name!r}")
        tasks = state["tasks"]
        if tasks is None:
            return self.reset()
        if not isinstance(tasks, int):
            raise TypeError(f"state['tasks'] must be an integer, got {type(tasks).__name__}")
        if self._memory is not None and self._memory.tasks != tasks:
            raise ValueError(f"state is for {tasks} tasks, but {name} has {self._memory.tasks}")
        if self._memory is None or self._memory.device == CPU:
            self._memory = self._build_memory(check_task_count("state", tasks), CPU, state["state"])
        else:  # in place, since a CUDA graph may be using it
            restore(state["state"], self._memory.tensors)


def _checked(gram: Tensor | None, losses: Values, needs_gram: bool) -> tuple[Tensor, Tensor]:
    if needs_gram:
        gram = check_gram(gram)
        return gram, check_vector("losses", losses, gram.shape[0], gram.device)
    losses = check_vector("losses", losses, None, None)
    check_task_count("losses", losses.shape[0])
    return _NO_GRAM, losses


def _checked_weights(method: str, weights: object, tasks: int) -> Tensor:
    """One value too few would otherwise be broadcast over the tasks present."""
    name = f"the result of {method}.weigh()"
    weights = check_floating(name, weights)
    if weights.shape != (tasks,):
        raise ValueError(
            f"{name} must have shape ({tasks},), one weight for each task present, "
            f"got {tuple(weights.shape)}"
        )
    return weights.double()
