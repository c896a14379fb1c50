"""The geometric loss strategy."""

import math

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
        # In Python floats: after a forward pass has emptied the cache, NumPy takes twice as long.
        if min(values := losses.tolist()) < 0:
            refuse_negative(self, losses, present)
        values = [loss or 1e-8 for loss in values]
        mean = math.exp(sum(map(math.log, values)) / len(values))  # the product would underflow
        return np.array([mean / loss / len(values) for loss in values])
