"""The parameters with which a KNN estimator builds each of its indexes."""

from typing import NamedTuple

from fastneighbors.backends.registry import BackendChoice
from fastneighbors.core.data.table import Table
from fastneighbors.estimators.knn.preprocessing import FeatureTransformer
from fastneighbors.index.dense_index import DenseIndex


class IndexSettings(NamedTuple):
    """The estimator's index parameters at the time of the fit."""

    metric: str  # Name of the metric.
    p: float | None  # Power of the Minkowski metric.
    backend: BackendChoice  # Name or settings of the backend.
    recall: float | None  # Target recall of an approximate search.
    seed: int  # For the index, and for sampling the validation rows.

    def build_index(self, transformer: FeatureTransformer, table: Table, n_jobs: int | None) -> DenseIndex:
        """Index the transformed rows of `table`."""
        rows = transformer.transform_table(table, is_training=True)
        return DenseIndex.from_table(
            rows, self.metric, self.backend, self.recall, n_jobs, self.seed, p=self.p
        )
