"""Fits the `ProbabilityLink` of one output to validation predictions, by penalized log loss."""

import math

import numpy as np
from scipy.special import log_softmax

from fastneighbors.core.arrays import Array
from trees.model.link import ProbabilityLink

# The parameters are the log of the slope, the log of the scale, and an offset for each class. Their normal
# priors are centered near the identity, which matters if there are few rows.
_LOG_SCALE_MEAN = math.log(0.03)
_LOG_SLOPE_STD = 1.5
_LOG_SCALE_STD = 1.5
_OFFSET_STD = 0.5
_MAX_DEVIATION = 6.0  # In standard deviations of the priors. The bound keeps the exponentials finite.
# With many classes, a subsample bounds the time of an iteration.
_MAX_VALUES = 200_000
_MIN_ROW_LIMIT = 500
_MAX_ITERATIONS = 50
_RELATIVE_TOLERANCE = 1e-6
_MIN_FREQUENCY = 1e-12  # For a class whose rows all have zero weight.


def fit_link(means: Array, labels: Array, weights: Array, frequencies: Array) -> ProbabilityLink:
    """Fit the link to `means`, float64[n_rows, n_classes]. `frequencies` are those of the training classes.

    The logits are relative to those of `frequencies`, so a slope of 0 predicts the frequencies.
    """
    from scipy.optimize import minimize  # It would slow down `import trees`.

    max_rows = max(_MAX_VALUES // len(frequencies), _MIN_ROW_LIMIT)
    if len(labels) > max_rows:
        rows = np.random.default_rng(0).choice(len(labels), max_rows, replace=False)
        means, labels, weights = means[rows], labels[rows], weights[rows]
    means = np.asfortranarray(means)  # NumPy is slow to reduce along a short contiguous axis.
    entries = np.arange(len(labels)), labels
    if len(weights):  # The weights then sum to the effective number of rows.
        weights = weights / weights.max()
        weights = weights * (weights.sum() / (weights**2).sum())
    stds = np.r_[_LOG_SLOPE_STD, _LOG_SCALE_STD, np.full(len(frequencies), _OFFSET_STD)]
    log_frequencies = np.log(np.maximum(frequencies, _MIN_FREQUENCY))

    def build_link(deviations: Array) -> ProbabilityLink:
        parameters = deviations * stds
        slope = math.exp(parameters[0])
        scale = math.exp(parameters[1] + _LOG_SCALE_MEAN)
        intercepts = log_frequencies - slope * np.arcsinh(frequencies / scale) + parameters[2:]
        return ProbabilityLink(slope=slope, scale=scale, intercepts=intercepts)

    def compute_loss_and_gradient(deviations: Array) -> tuple[float, Array]:
        link = build_link(deviations)
        logits = link.compute_logits(means)
        log_probabilities = log_softmax(logits, axis=1)
        logit_gradients = np.exp(log_probabilities)
        logit_gradients[entries] -= 1
        logit_gradients *= weights[:, None]
        slope_terms = logits - (log_frequencies + deviations[2:] * _OFFSET_STD)
        scale_terms = frequencies / np.hypot(frequencies, link.scale) - means / np.hypot(means, link.scale)
        gradient = np.r_[
            (logit_gradients * slope_terms).sum(),
            (logit_gradients * scale_terms).sum() * link.slope,
            logit_gradients.sum(axis=0),
        ]
        loss = (deviations**2).sum() / 2 - (weights * log_probabilities[entries]).sum()
        return loss, gradient * stds + deviations

    result = minimize(
        compute_loss_and_gradient,
        np.zeros(len(stds)),
        jac=True,
        method="L-BFGS-B",
        bounds=[(-_MAX_DEVIATION, _MAX_DEVIATION)] * len(stds),
        options={"maxiter": _MAX_ITERATIONS, "ftol": _RELATIVE_TOLERANCE},
    )
    return build_link(result.x)
