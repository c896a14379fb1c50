"""All of J on every rank, for a method that keeps a state for each of its entries."""

from collections.abc import Mapping

from torch import Tensor

from ..._methods.base.gradients import WholeJacobian
from ..._torch_private import gradient_dtype
from ..inputs.micro_batch import MicroBatch
from ..parallel.placement import Placement
from .columns import Columns


def whole_jacobian(jacobian: Columns, batch: MicroBatch) -> WholeJacobian:
    """Across ranks, an all-gather of each row. With a scaler, a host–device synchronisation."""
    params, rows = _by_key(batch.placement), jacobian.whole_rows()
    columns = {
        key: [row[param].to_dense() if param in row else None for row in rows]
        for key, param in params.items()
    }
    return WholeJacobian(params, columns, float(batch.loss_scale.scale(1.0)))


def direction_columns(direction: Mapping[str, Tensor], placement: Placement) -> Columns:
    """With the direction as their one row, in the dtype that each `.grad` must have."""
    row = {
        param: direction[key].to(gradient_dtype(param))
        for key, param in _by_key(placement).items()
        if key in direction
    }
    return Columns(placement.params, [row])


def _by_key(placement: Placement) -> dict[str, Tensor]:
    keys = placement.param_keys()
    return {keys[param]: param for param in placement.params}
