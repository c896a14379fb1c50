"""Impartial multi-task learning, by gradients."""

import numpy as np

from .._types import Array
from .base.spectral import SpectralMethod, rescaled_spectrum


class IMTLG(SpectralMethod):
    """The direction has the same projection on every unit gradient. With the norms s,

        w = G⁺s / Σ(G⁺s)

    If that sum vanishes, as for opposite gradients, w = 0.

    Liu et al., "Towards Impartial Multi-Task Learning", 2021.

    Examples:
        >>> import torch
        >>> IMTLG()(torch.tensor([[1.0, 0.0], [0.0, 9.0]]), [1.0, 1.0]).round(decimals=6).tolist()
        [0.75, 0.25]
    """

    def _solve(self, gram: Array, norms: Array, preference: Array, tasks: int) -> Array:
        values, vectors = self._cosine_spectrum(gram, norms, tasks)
        if len(values) == len(gram):
            weights: Array = vectors @ (vectors.sum(0) / values) / norms
        else:  # the cosines give G's inverse, but not its pseudo-inverse
            values, vectors = rescaled_spectrum(values, vectors, norms, tasks)
            weights = vectors @ (norms @ vectors / values)
        total = float(weights.sum())
        return weights / total if abs(total) * norms.max() >= 1e-12 else np.zeros(len(gram))
