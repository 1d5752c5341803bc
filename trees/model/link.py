"""The function that converts a tuned classifier's mean leaf values to probabilities."""

from typing import NamedTuple

import numpy as np
from scipy.special import exprel, log_softmax, softmax

from fastneighbors.core.arrays import Array


class ProbabilityLink(NamedTuple):
    """The probabilities of one output are `softmax(slope * asinh(means / scale) + intercepts)`.

    The inverse hyperbolic sine is a logarithm for means far above `scale`, and is linear near 0. The family
    therefore ranges from temperature scaling to Platt scaling, and accepts a negative mean.
    """

    slope: float  # Non-negative, so that a class's probability increases with its mean.
    scale: float  # Positive.
    intercepts: Array  # float64[n_classes]

    def compute_logits(self, means: Array) -> Array:
        """Return the logits for `means`, whose last axis is the classes."""
        return self.slope * np.arcsinh(means / self.scale) + self.intercepts

    def compute_probabilities(self, means: Array) -> Array:
        """Return the probabilities for `means`, whose last axis is the classes."""
        return softmax(self.compute_logits(means), axis=-1)

    def rescale_contributions(self, contributions: Array, baseline: Array) -> Array:
        """Convert contributions to the means, float64[row, column, class], to those to the probabilities.

        Each step of the link is replaced by its secant between `baseline`, float64[n_classes], and the row's
        means. That map is linear, and the results add up exactly to the change in the probabilities.
        """
        endpoints = np.stack(np.broadcast_arrays(baseline, baseline + contributions.sum(axis=1)))
        # The secant of asinh is the inverse of that of sinh, which is a mean of two exponentials.
        angles = np.arcsinh(endpoints / self.scale)
        sinh_secants = (_compute_exp_secants(angles) + _compute_exp_secants(-angles)) / 2
        logit_changes = contributions * (self.slope / self.scale / sinh_secants)[:, None]
        # A probability changes by its secant times the change in its logit minus that in the log of the
        # softmax's denominator. The changes of all classes sum to 0, which determines the latter.
        secants = _compute_exp_secants(log_softmax(self.compute_logits(endpoints), axis=-1))
        fractions = secants / secants.sum(axis=1, keepdims=True)
        logit_changes -= np.einsum("ijk,ik->ij", logit_changes, fractions)[..., None]
        return logit_changes * secants[:, None]


def apply_links(links: list[ProbabilityLink] | None, means: list[Array]) -> list[Array]:
    """Convert each output's means to probabilities. Without `links`, the means are the predictions."""
    return list(map(ProbabilityLink.compute_probabilities, links, means, strict=True)) if links else means


def _compute_exp_secants(endpoints: Array) -> Array:
    """Return (exp(b) - exp(a)) / (b - a) for `a, b = endpoints`, without overflow or cancellation."""
    return np.exp(endpoints.max(axis=0)) * exprel(-np.ptp(endpoints, axis=0))
