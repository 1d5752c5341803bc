"""Quantiles of a tuned regressor's targets, by normalized conformal prediction.

A small forest predicts the *spread*, which is the mean absolute residual of similar rows. A quantile is the
prediction plus the spread times that quantile of the validation rows' residuals over their spreads (J. Lei
et al., "Distribution-Free Predictive Inference for Regression", 2018).
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from trees.model.ensemble import Ensemble
from trees.model.fitted_tree import FittedTree
from trees.model.leaves import ValueLeaves
from trees.tuned.growth import ForestParams
from trees.tuned.stages import Chains, StagedFit
from trees.tuned.targets import ValueVectors

SPREAD_CHAIN_TREES = 8
_MIN_LEAF_SIZE = 15
_MAX_LEAF_COUNT = 1000  # In one tree, roughly.
_MIN_RELATIVE_SPREAD = 0.02  # This fraction of the mean spread is added, so that no ratio is infinite.
_MIN_SPREAD = 1e-100  # The same if there is no residual at all.


class QuantileModel(NamedTuple):
    """What converts predictions to quantiles."""

    spread_trees: Ensemble  # Their mean is the spread of each output.
    ratios: Array  # float64[n_validation_rows, n_outputs]: residuals over spreads.
    bounds: Array  # float64[2, n_outputs]: the minimum and the maximum of the training targets.

    def compute_quantiles(self, means: list[Array], spreads: list[Array], quantiles: Array) -> Array:
        """Return float64[row, output, quantile] from the results of `predict_means` for both ensembles."""
        # With "weibull", a new ratio is below the q-quantile with probability q, for any number of ratios.
        multiples = np.quantile(self.ratios, quantiles, axis=0, method="weibull").T
        values = np.stack(means, axis=1) + np.stack(spreads, axis=1) * multiples
        return np.clip(values, *self.bounds[..., None])


def fit_spread_trees(
    chains: Chains, vectors: ValueVectors, params: ForestParams, fit: StagedFit
) -> tuple[list[FittedTree], Array]:
    """Return the trees that predict the spread in the units of the targets, and `QuantileModel.ratios`."""
    assert fit.residuals is not None
    leaf_size = max(_MIN_LEAF_SIZE, int(params.max_samples * chains.row_count) // _MAX_LEAF_COUNT)
    params = params._replace(min_samples_leaf=leaf_size)
    errors = vectors.encode_rows(chains.validation_rows) - fit.predictions
    # One chain's residuals include the variance of its few trees, which the whole model does not have.
    residuals = fit.residuals.mean(axis=0)
    residuals[chains.validation_rows] = errors
    forest = chains.grow_forest(params, SPREAD_CHAIN_TREES, [np.abs(residuals)] * len(chains))
    min_spreads = _MIN_RELATIVE_SPREAD * np.abs(errors).mean(axis=0) + _MIN_SPREAD
    trees = []
    for tree in forest.trees:
        spreads = (tree.leaves[0].get_values() + min_spreads) * vectors.scales
        trees.append(tree._replace(leaves=[ValueLeaves(values) for values in spreads.T.copy()]))
    return trees, errors / (chains.predict_out_of_bag(forest) + min_spreads)
