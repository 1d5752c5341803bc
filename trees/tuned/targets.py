"""Conversion of the targets to one vector for each row, and of such vectors to the leaves of each output."""

import numpy as np
from scipy.special import log_softmax

from fastneighbors.core.arrays import Array
from fastneighbors.core.scoring import compute_default_score
from trees.data.targets import Targets
from trees.model.leaves import ClassLeaves, Leaves, ValueLeaves
from trees.model.link import ProbabilityLink
from trees.tuned.calibration import fit_link

_MAX_EXCESS_FRACTION = 0.5  # Of the squared error. It bounds the effect of an outlier on the estimate.


class ClassVectors:
    """A classifier's targets as the concatenated class indicators of all outputs."""

    initial_residuals = None  # The first stage has classification trees, which read the labels.

    def __init__(self, targets: Targets) -> None:
        self.labels = targets.values
        self.width = sum(targets.n_classes)
        self._starts = np.cumsum([0, *targets.n_classes[:-1]])
        class_weights = [
            np.bincount(labels, targets.weights, class_count)
            for labels, class_count in zip(targets.values, targets.n_classes, strict=True)
        ]
        self._frequencies = [weights / weights.sum() for weights in class_weights]

    def encode_rows(self, rows: Array) -> Array:
        """Return float64[len(rows), width]."""
        vectors = np.zeros((len(rows), self.width))
        vectors[np.arange(len(rows)), self.labels[:, rows] + self._starts[:, None]] = 1.0
        return vectors

    def decode_leaves(self, leaves: Leaves, factor: float) -> list[Leaves]:
        """Return the leaves of each output for the vectors in `leaves` times `factor`."""
        if factor == 1 and len(self.labels) == 1:
            return [leaves]
        return [
            ClassLeaves.from_values(factor * values) for values in self._split_outputs(leaves.get_values())
        ]

    def fit_links(self, vectors: Array, rows: Array, weights: Array) -> list[ProbabilityLink]:
        """Return the link of each output that best calibrates `vectors` as predictions of `rows`."""
        outputs = zip(self._split_outputs(vectors), self.labels[:, rows], self._frequencies, strict=True)
        return [fit_link(means, labels, weights, frequencies) for means, labels, frequencies in outputs]

    def compute_losses(self, vectors: Array, rows: Array, weights: Array) -> Array:
        """Return each row's weighted log loss after calibration, which a sharper vote alone cannot lower."""
        outputs = self._compute_logits(vectors, self.fit_links(vectors, rows, weights))
        losses = np.zeros(len(rows))
        for logits, labels in zip(outputs, self.labels, strict=True):
            losses -= log_softmax(logits, axis=1)[np.arange(len(rows)), labels[rows]]
        return weights * losses

    def compute_score(
        self, vectors: Array, rows: Array, weights: Array, links: list[ProbabilityLink]
    ) -> float:
        """Return the accuracy of `vectors` as predictions of `rows`, after applying `links`."""
        y_pred = [logits.argmax(axis=1) for logits in self._compute_logits(vectors, links)]
        return compute_default_score(self.labels[:, rows], y_pred, True, weights) if len(rows) else np.nan

    def _compute_logits(self, vectors: Array, links: list[ProbabilityLink]) -> list[Array]:
        return list(map(ProbabilityLink.compute_logits, links, self._split_outputs(vectors), strict=True))

    def _split_outputs(self, vectors: Array) -> list[Array]:
        """Return float64[:, n_classes] for each output."""
        return np.split(vectors, self._starts[1:], axis=1)


class ValueVectors:
    """A regressor's targets, standardized so that every output has the same importance in the loss."""

    def __init__(self, targets: Targets) -> None:
        rows = slice(None) if targets.weights is None else targets.weights > 0
        weights = None if targets.weights is None else targets.weights[rows]
        values = targets.values[:, rows].T
        # Offsets keep the mean of a constant exact, and units of the range keep the squares representable.
        ranges = np.ptp(values, axis=0)
        offsets = (values - values[0]) / np.where(ranges > 0, ranges, 1.0)
        mean_offsets = np.average(offsets, axis=0, weights=weights)
        offsets -= mean_offsets
        stds = np.sqrt(np.average(offsets**2, axis=0, weights=weights))
        self.values = targets.values
        self.width = len(targets.values)
        self.centers = values[0] + mean_offsets * ranges
        self.scales = stds * ranges
        self.bounds = np.array([values.min(axis=0), values.max(axis=0)])
        self.initial_residuals = np.zeros(targets.values.shape[::-1])
        self.initial_residuals[rows] = offsets / np.where(stds > 0, stds, 1.0)

    def encode_rows(self, rows: Array) -> Array:
        """Return float64[len(rows), width]."""
        return self.initial_residuals[rows]

    def decode_leaves(self, leaves: Leaves, factor: float) -> list[Leaves]:
        """Return the leaves of each output for the vectors in `leaves` times `factor`."""
        outputs = self._decode_vectors(factor * leaves.get_values())
        return [ValueLeaves(np.ascontiguousarray(values)) for values in outputs]

    def compute_losses(self, vectors: Array, rows: Array, weights: Array) -> Array:
        """Return the weighted squared error of `vectors` as the prediction of each of `rows`."""
        return weights * ((vectors - self.encode_rows(rows)) ** 2).sum(axis=1)

    def compute_score(self, vectors: Array, rows: Array, weights: Array, excess_variances: Array) -> float:
        """Return the mean R² of `vectors` as predictions of `rows`, or NaN for fewer than two rows.

        `excess_variances`, which has the shape of `vectors`, is subtracted from the squared errors.
        """
        errors = vectors - self.encode_rows(rows)
        losses = np.einsum("i,ij->j", weights, errors**2)
        fractions = np.einsum("i,ij->j", weights, excess_variances) / np.where(losses > 0, losses, np.inf)
        vectors = vectors - errors * (1 - np.sqrt(1 - np.minimum(fractions, _MAX_EXCESS_FRACTION)))
        return compute_default_score(self.values[:, rows], self._decode_vectors(vectors), False, weights)

    def _decode_vectors(self, vectors: Array) -> Array:
        return (self.centers + vectors * self.scales).T


type TargetVectors = ClassVectors | ValueVectors
