"""`every=k`: between two solves, a step is one backward pass with the last weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._arguments import CPU
from ..._finite import Flag
from ..._methods.base.hyperparameters import check_integer
from ..._methods.base.method import Method
from ..._methods.base.shares import equal_shares
from ..._methods.base.transaction import StateUpdate
from ..._transfer import is_capturing
from ..._types import TaskNames
from ..inputs.micro_batch import MicroBatch
from ..jacobian.accumulator import Accumulator
from ..options import Options
from ..record import StepRecord
from .base import Step, StepKind
from .weighted import WeightedStep


class Held(NamedTuple):
    steps: int  # the finite ones so far
    weights: Tensor  # each task's last weight, or 1/p if it has had none
    covered: list[bool]  # the tasks of the last solve; none if the next step must solve

    @staticmethod
    def initial(tasks: int) -> "Held":
        return Held(0, equal_shares(tasks, CPU), [False] * tasks)

    def covers(self, present: list[bool]) -> bool:
        return all(covered or not needed for covered, needed in zip(self.covered, present))  # noqa: B905


class HeldKind(StepKind):
    """Steps 1, k + 1, 2k + 1, … solve, and so does one with a task that the last solve lacked."""

    state_key = "held"

    def __init__(self, method: Method, options: Options, every: int) -> None:
        super().__init__(method, options)
        self._every = check_integer("every", every)
        self.has_state = self._every > 1
        if self.has_state and not method._has_weights:
            raise ValueError(
                f"every={every} reuses the last weights, but {type(method).__name__}'s direction "
                "is not a weighted sum of the task gradients: leave it out"
            )
        self._held: Held | None = None

    def set_up(self) -> dict[str, object]:
        return {"every": self._every}

    def expects_no_gram(self) -> bool:
        return self._held is not None and self._held.steps % self._every != 0

    def weights_in_advance(self, batch: MicroBatch, accumulator: Accumulator) -> Tensor | None:
        if self._held is None or not self.expects_no_gram():
            return None
        # Once a micro-batch is summed with these weights, it is too late to solve.
        if accumulator.summed_weights is None and not self._held.covers(batch.totals.present()):
            return None
        device = batch.totals.loss_sums.device
        if self._method._weights_in_advance(batch.tasks, device) is not None:
            return None  # such a method takes one pass anyway, with the right weights
        return self._held.weights.to(device)

    def open(self, batch: MicroBatch, accumulator: Accumulator) -> Step | None:
        if not self.has_state:
            return None
        if is_capturing(batch.placement.device):
            raise RuntimeError("every= chooses each step on the host, so no CUDA graph can hold it")
        weights = self.weights_in_advance(batch, accumulator)
        return None if weights is None else HeldStep(batch, accumulator, self._options, weights)

    def commit(self, step: Step, record: StepRecord, finite: Flag) -> None:
        # The host must know the count of steps, which takes one host–device synchronisation.
        if not (self.has_state and step.counts_as_step and finite):
            return
        tasks = len(record.tasks)
        held = self._held or Held.initial(tasks)
        if not isinstance(step, HeldStep):
            present = torch.tensor(record.present, device=record.weights.device)
            weights = record.weights.where(present, held.weights.to(present.device))
            held = held._replace(weights=weights, covered=record.present)
        elif not held.covers(record.present):
            held = held._replace(covered=[False] * tasks)
        self._held = held._replace(steps=held.steps + 1)

    def stored_state(self, tasks: TaskNames | None) -> object | None:
        if not (self.has_state and tasks):
            return None
        steps, weights, covered = self._held or Held.initial(len(tasks))
        return {"steps": steps, "weights": weights.clone(), "covered": list(covered)}

    def read_state(self, state: Mapping[str, Any], tasks: TaskNames | None) -> Held | None:
        """Without an entry, as from a run with `every=1`, the next step solves."""
        match stored := state.get("held"):
            case None:
                return None
            case {"steps": int(steps), "weights": Tensor() as weights, "covered": [*covered]} if (
                weights.shape == (len(covered),) == (len(tasks or ()),) and weights.isfinite().all()
            ):
                return Held(steps, weights.detach().double().clone(), list(map(bool, covered)))
        raise ValueError(f"state['held'] is not the held weights of the tasks {tasks}: {stored!r}")

    def load_state(self, state: Held | None) -> None:
        self._held = state if self.has_state else None


class HeldStep(WeightedStep):
    kind = "held"

    def __init__(
        self, batch: MicroBatch, accumulator: Accumulator, options: Options, weights: Tensor
    ) -> None:
        super().__init__(batch, accumulator, options)
        self._weights = weights

    def choose_weights(self, method: Method) -> tuple[Tensor, StateUpdate]:
        """The method is not asked. A loss that is not finite gives NaN, as it would there."""
        method._context = self._context()  # `FAMO.update` needs the tasks' names
        weights = self._presence.expand(self._presence.select(self._weights))
        return weights + 0 * self._losses.sum(), StateUpdate()
