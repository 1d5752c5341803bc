"""The impurity of a node by each criterion, in NumPy. The split search does not use this module."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import entr, rel_entr

from fastneighbors.core.arrays import Array
from fastneighbors.core.parameters import check_option, raise_invalid_parameter
from trees.criteria import CLASSIFICATION_CRITERIA, AbsoluteError, Entropy, Gini, Poisson


def impurity(counts: ArrayLike, criterion: str = "gini") -> float | Array:
    """Compute the Gini impurity or the entropy of a node from its class counts.

    Parameters
    ----------
    counts : array-like of shape (n_classes,) or (n_nodes, n_classes)
        Count or total weight of each class. The values must be finite and non-negative, and each node must
        have a positive one.
    criterion : {"gini", "entropy", "log_loss"}, default="gini"
        Impurity measure. "entropy" and "log_loss" both give the entropy in bits.

    Returns
    -------
    impurity : float or ndarray of shape (n_nodes,)
        Impurity of the node, or of each node if `counts` has two dimensions.

    Examples
    --------
    >>> from trees import impurity
    >>> round(impurity([6, 4]), 2)
    0.48
    >>> impurity([[5, 5], [10, 0]], "entropy").tolist()
    [1.0, 0.0]
    """
    check_option("criterion", criterion, CLASSIFICATION_CRITERIA)
    weights = np.asarray(counts)
    is_valid = weights.dtype.kind in "iuf" and weights.ndim and (np.isfinite(weights) & (weights >= 0)).all()
    if not (is_valid and weights.any(axis=-1).all()):
        raise_invalid_parameter("counts", counts, "a number for each class, with none negative and not all 0")
    weights = weights.astype(np.float64) / weights.max(axis=-1, keepdims=True)  # The sum cannot overflow.
    probabilities = weights / weights.sum(axis=-1, keepdims=True)
    result = compute_class_impurity(CLASSIFICATION_CRITERIA[criterion], probabilities)
    return result if result.ndim else float(result)


def compute_class_impurity(criterion_type: type, probabilities: Array) -> Array:
    """Return the impurity of the class probabilities along the last axis."""
    terms = probabilities * (1 - probabilities) if criterion_type is Gini else entr(probabilities) / np.log(2)
    return terms.sum(axis=-1) + 0.0  # Adding zero turns -0.0 into 0.0.


def compute_loss(criterion_type: type, values: Array, predictions: Array) -> Array:
    """Return the loss of each prediction. Its mean over a node's rows is the node's impurity."""
    if criterion_type is AbsoluteError:
        return np.abs(values - predictions)
    if criterion_type is Poisson:
        return rel_entr(values, predictions) - values + predictions
    if criterion_type is Entropy:
        return rel_entr(values, predictions) / np.log(2)
    return (values - predictions) ** 2
