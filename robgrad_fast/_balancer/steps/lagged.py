"""Accumulation without J, for a method that needs only the losses.

A step's losses are known only after its last micro-batch. So each micro-batch takes one pass with
the weights that the previous step's losses gave. Only a trainer turns this on.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._finite import Flag
from ..._methods.base.method import Method
from ..._methods.base.shares import equal_shares
from ..._methods.base.transaction import StateUpdate
from ..._types import TaskNames
from ..inputs.micro_batch import MicroBatch
from ..jacobian.accumulator import Accumulator
from ..options import Options
from ..record import StepRecord
from .base import Step, StepKind
from .weighted import WeightedStep


class LaggedKind(StepKind):
    """`has_state` says whether it is on."""

    state_key = "lagged"

    def __init__(self, method: Method, options: Options) -> None:
        super().__init__(method, options)
        self._weights: Tensor | None = None  # for the next step; 1/p at first

    def expects_weights(self, tasks: TaskNames, device: torch.device) -> bool:
        return self.has_state

    def weights_in_advance(self, batch: MicroBatch, accumulator: Accumulator) -> Tensor | None:
        device = batch.totals.loss_sums.device
        if not self.has_state or self._method._constant_weights(batch.tasks, device) is not None:
            return None
        if self._weights is None:
            return equal_shares(len(batch.tasks), device)
        return self._weights.to(device)

    def open(self, batch: MicroBatch, accumulator: Accumulator) -> Step | None:
        weights = self.weights_in_advance(batch, accumulator)
        return None if weights is None else LaggedStep(batch, accumulator, self._options, weights)

    def commit(self, step: Step, record: StepRecord, finite: Flag) -> None:
        if isinstance(step, LaggedStep):
            is_finite = torch.as_tensor(finite, device=step.weights.device)
            self._weights = step.next_weights.where(is_finite, step.weights)

    def stored_state(self, tasks: TaskNames | None) -> object | None:
        return None if self._weights is None else self._weights.clone()

    def read_state(self, state: Mapping[str, Any], tasks: TaskNames | None) -> Tensor | None:
        if (stored := state.get("lagged")) is None:
            return None
        fits = isinstance(stored, Tensor) and stored.shape == (len(tasks or ()),)
        if not (fits and stored.isfinite().all()):
            raise ValueError(f"state['lagged'] is not the weights of the tasks {tasks}: {stored!r}")
        return stored.detach().double().clone()  # type: ignore[no-any-return]

    def load_state(self, state: Tensor | None) -> None:
        self._weights = state


class LaggedStep(WeightedStep):
    kind = "lagged"

    def __init__(
        self, batch: MicroBatch, accumulator: Accumulator, options: Options, weights: Tensor
    ) -> None:
        super().__init__(batch, accumulator, options)
        self.weights = self.next_weights = weights

    def choose_weights(self, method: Method) -> tuple[Tensor, StateUpdate]:
        chosen, state_update = super().choose_weights(method)
        weights, self.next_weights = self.weights, chosen
        if not self._presence.complete:
            # The tasks present take the whole of the sum, and the absent ones keep their shares.
            present, total = self._presence.expand(self._presence.select(weights)), weights.sum()
            share = (present.sum() / total).where(present.sum() > 0, 1.0)
            absent = (weights - present) * (chosen.sum() / total).where(total > 0, 1.0)
            weights, self.next_weights = present / share, chosen * share + absent
        return weights + 0 * chosen.sum(), state_update  # NaN if a loss is
