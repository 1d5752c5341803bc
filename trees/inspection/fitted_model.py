"""The fitted state of a tree or a forest, as a value that does not depend on the estimator classes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import Schema, Table
from fastneighbors.core.data.targets import stack_outputs
from trees.inspection.tree_shap import compute_expected_values, compute_shap_values
from trees.model.ensemble import Ensemble
from trees.model.link import ProbabilityLink, apply_links
from trees.prediction.predict import select_classes


@dataclass(frozen=True, eq=False)
class FittedModel:
    """What inspection, export and permutation importance need. Refitting the estimator does not change it."""

    ensemble: Ensemble  # The trees. A decision tree is an ensemble of one.
    schema: Schema  # The labels and encodings of the training columns.
    classes: list[Array] | None  # The class labels of each output, or None for a regressor.
    n_jobs: int | None  # The number of threads for prediction.
    read_table: Callable[[Any], Table]  # Validates and encodes an `X`, as the estimator's `predict` does.
    links: list[ProbabilityLink] | None = None  # For each output of a tuned classifier.

    @property
    def is_classifier(self) -> bool:
        """Whether the model predicts classes."""
        return bool(self.classes)

    @property
    def n_outputs(self) -> int:
        """The number of target columns."""
        return len(self.ensemble.leaves)

    def compute_expected_values(self) -> list[Array]:
        """Return the baseline of `compute_shap_values` for each output."""
        return apply_links(self.links, compute_expected_values(self.ensemble))

    def compute_shap_values(self, table: Table) -> list[Array]:
        """Return float64[n_rows, n_columns, n_classes or 1] for each output."""
        outputs = compute_shap_values(self.ensemble, table, self.n_jobs)
        if not self.links:
            return outputs
        baselines = compute_expected_values(self.ensemble)
        return list(map(ProbabilityLink.rescale_contributions, self.links, outputs, baselines, strict=True))

    def select_tree(self, tree_index: int) -> FittedModel:
        """Return a model that has only the tree at `tree_index`. It shares this model's arrays."""
        return replace(self, ensemble=self.ensemble.select_tree(tree_index))


def convert_to_predictions(means: list[Array], classes: list[Array] | None) -> Array:
    """Convert the result of `predict_means` to that of `predict`. `classes` is None for a regressor."""
    if classes:
        return stack_outputs(select_classes(classes, means))
    return stack_outputs([output[:, 0] for output in means])
