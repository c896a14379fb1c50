"""The matrix-free step's refusals, and what it keeps from step to step."""

from collections.abc import Mapping
from typing import Any

from ...._finite import Flag
from ...._methods.base.method import Method
from ...._methods.robgrad import RobGrad
from ...._types import TaskNames
from ...inputs.micro_batch import MicroBatch
from ...inputs.reader import LocalInput
from ...jacobian.accumulator import Accumulator
from ...options import Options
from ...record import StepRecord
from ..base import Step, StepKind
from .backoff import Backoff, check_backoff
from .gram_operator import ProbeCache
from .settings import MatrixFree
from .step import MatrixFreeStep


class MatrixFreeKind(StepKind):
    state_key = "backoff"  # format 1 has it even without `matrix_free`

    def __init__(self, method: Method, options: Options, settings: bool | MatrixFree) -> None:
        super().__init__(method, options)
        if not isinstance(settings, (bool, MatrixFree)):
            raise TypeError(f"matrix_free must be a bool or an rf.MatrixFree, got {settings!r}")
        self._settings = MatrixFree() if settings is True else settings or None
        if self._settings:
            _check_method(method)
        self.has_state = self._settings is not None
        self._backoff, self._cache = Backoff(), ProbeCache()

    def set_up(self) -> dict[str, object]:
        return {"matrix_free": repr(self._settings)}

    def check(self, local: LocalInput) -> None:
        if self._settings and local.features is not None:
            raise ValueError("features and matrix_free are two different steps: choose one")

    def open(self, batch: MicroBatch, accumulator: Accumulator) -> Step | None:
        if self._settings is None:
            return None
        backoff = self._backoff if self._settings.products is None else None
        return MatrixFreeStep(
            batch, accumulator, self._options, self._settings, self._cache, backoff
        )

    def commit(self, step: Step, record: StepRecord, finite: Flag) -> None:
        if isinstance(step, MatrixFreeStep) and step.backoff is not None and finite:
            self._backoff = step.backoff

    def stored_state(self, tasks: TaskNames | None) -> list[int]:
        return list(self._backoff)

    def read_state(self, state: Mapping[str, Any], tasks: TaskNames | None) -> Backoff:
        return check_backoff(state.get("backoff"))

    def load_state(self, state: Backoff) -> None:
        self._backoff = state


def _check_method(method: Method) -> None:
    name = type(method).__name__
    if not isinstance(method, RobGrad):
        raise ValueError(f"matrix_free works only with RobGrad, got {name}: {_remedy(method)}")
    if not method._weighs_as(RobGrad):
        raise ValueError(
            f"matrix_free forms no Gram matrix to give to {name}'s own weigh(): {_remedy(method)}"
        )


def _remedy(method: Method) -> str:
    """It names only the cheaper steps that this method can take."""
    cheaper = []
    if method._has_weights:
        cheaper.append("use every=")
    if method._takes_features() and not method._independent_batches:  # those need `accumulate`
        cheaper.append("pass features= to backward()")
    if not (cheaper and method.needs_gram):
        return "leave it out"
    return f"leave it out, and for a cheaper step {' or '.join(cheaper)}"
