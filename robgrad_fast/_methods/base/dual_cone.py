"""Projections onto the cone of directions that conflict with no task."""

from ..._extension import _C
from ..._types import Array
from .host import Arrays, HostMethod, Index
from .hyperparameters import ByTask, Hyperparameter, check_number
from .preference import PreferenceMethod


class DualConeMethod(HostMethod, PreferenceMethod):
    """What DualProj and UPGrad share."""

    _separately: bool  # whether each gradient is projected alone

    ridge = Hyperparameter()

    def __init__(self, *, preference: ByTask | None = None, ridge: float = 1e-4) -> None:
        self._prefer(preference)
        self._ridge = check_number("ridge", ridge, 1e-12)

    def _weigh(self, gram: Array, state: Arrays, present: Index) -> Array:
        preference = self._preference_of(present, len(gram))
        return _C.dual_cone(gram, preference, self._ridge, self._separately)
