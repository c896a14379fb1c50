"""The geometric loss strategy."""

import numpy as np

from .._types import Array
from .base.floors import refuse_negative
from .base.host import Arrays, HostMethod, Index


class GLS(HostMethod):
    """Lowers the geometric mean m of the losses, whose gradient gives

        w = m / (p·f)

    Rescaling a loss changes only the direction's length. No loss may be negative, and a loss of 0
    counts as 1e-8.

    Chennupati, Sistu, Yogamani and Rawashdeh, "MultiNet++", 2019.

    Examples:
        >>> GLS()(None, [4.0, 1.0]).round(decimals=6).tolist()
        [0.25, 1.0]
    """

    needs_gram = False

    def _weigh(self, losses: Array, state: Arrays, present: Index) -> Array:
        refuse_negative(self, losses, present)
        logs = np.log(np.where(losses > 0, losses, 1e-8))  # the product itself would underflow
        weights: Array = np.exp(logs.sum() / len(logs) - logs) / len(logs)
        return weights
