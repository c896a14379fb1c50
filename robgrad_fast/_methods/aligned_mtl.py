"""Independent component alignment."""

import numpy as np

from .._types import Array
from .base.spectral import SpectralMethod, rescaled_spectrum, spectrum


class AlignedMTL(SpectralMethod):
    """Shrinks every singular value of J to the smallest, and takes the mean gradient. With
    G = V·diag(m)·Vᵀ over the eigenvalues that are not zero, and u = 1/p,

        w = V·diag(√(min(m)/m))·Vᵀu

    If G = 0 then w = u. The size of w jumps when the rank changes.

    Senushkin et al., "Independent Component Alignment for Multi-Task Learning", 2023.

    Examples:
        >>> import torch
        >>> AlignedMTL()(torch.tensor([[1.0, 0.0], [0.0, 4.0]]), [1.0, 1.0]).tolist()
        [0.5, 0.25]
    """

    _share_if_all_zero = 1.0

    def _solve(self, gram: Array, norms: Array, tasks: int) -> Array:
        values, vectors = spectrum(gram, tasks)
        if values[0] <= tasks * self._context.noise * values[-1]:
            # This may be noise, which would shrink the whole direction to its own size.
            values, vectors = rescaled_spectrum(
                *self._cosine_spectrum(gram, norms, tasks), norms, tasks
            )
        weights: Array = vectors @ (vectors.sum(0) * np.sqrt(values[0] / values)) / tasks
        return weights
