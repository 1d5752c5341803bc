"""Smooth class probabilities by mixing the vote with a uniform distribution.

A vote of k neighbors gives probability 0 to every class that none of them has. The uniform distribution
adds the same amount to each class, so unlike the class frequencies it never changes the predicted class.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import kernel

_CANDIDATE_FRACTIONS = np.geomspace(1e-6, 0.9, 64)


class Smoothing(NamedTuple):
    """The smoothing of one output."""

    fraction: float  # Weight of the uniform distribution in the mixture.
    offsets: Array  # float64[n_classes]: the probability that each class gains.


def make_smoothing(fraction: float, class_codes: Array, n_classes: int) -> Smoothing:
    """Divide `fraction` evenly among the classes that occur in the training targets `class_codes`."""
    has_rows = np.zeros(n_classes, bool)
    has_rows[class_codes] = True
    return Smoothing(fraction, has_rows * (fraction / np.count_nonzero(has_rows)))


def choose_smoothing_fraction(true_class_votes: Array, row_weights: Array, n_classes: int) -> float:
    """Return the fraction with the lowest log loss on the validation rows.

    `true_class_votes` is the unsmoothed probability of each row's true class. `row_weights` has mean 1.
    """
    fractions = _CANDIDATE_FRACTIONS[:, None]
    log_likelihoods = np.log((1 - fractions) * true_class_votes + fractions / n_classes) @ row_weights
    # One pseudo-observation whose class got no vote: a sample without such a row does not rule one out.
    return float(_CANDIDATE_FRACTIONS[np.argmax(log_likelihoods + np.log(_CANDIDATE_FRACTIONS))])


@kernel
def smooth_probabilities(probabilities: Array, fraction: float, offsets: Array) -> None:
    """Smooth `probabilities` in place, preserving the argmax of each row.

    `probabilities` is float64[n_queries, n_classes] and `offsets` is float64[n_classes].
    """
    for query in range(len(probabilities)):
        row = probabilities[query]
        predicted_class = np.argmax(row)
        for class_code in range(len(row)):
            row[class_code] = (1 - fraction) * row[class_code] + offsets[class_code]
        # Rounding can merge two nearly equal votes into a tie, which the earlier class would win.
        for class_code in range(predicted_class):
            if row[class_code] >= row[predicted_class]:
                row[class_code] = np.nextafter(row[predicted_class], 0.0)
