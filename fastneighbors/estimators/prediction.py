"""The `predict` and `predict_proba` methods that all supervised neighbor estimators share."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.utils import Tags

from fastneighbors.backends.base import Neighbors
from fastneighbors.core.arrays import Array, make_chunks
from fastneighbors.core.dask_utils import map_over_dask_partitions
from fastneighbors.core.data.table import Table
from fastneighbors.core.memory import check_memory_request
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.score_mixins import AccuracyScoreMixin, R2ScoreMixin
from fastneighbors.estimators.targets import NeighborTargets, TrainingTargets, VoteParams
from fastneighbors.index.interface import SearchIndex

_NEIGHBORS_PER_TASK = 1 << 16


class PredictionTask(NamedTuple):
    """The inputs of one prediction call."""

    search_index: SearchIndex  # Of the training rows.
    queries: Table | None  # None means the training rows, each excluded from its own neighbors.
    targets: TrainingTargets  # By id in `search_index`.
    vote_params: VoteParams  # The k, weighting and smoothing to predict with.
    n_jobs: int | None  # The estimator's parameter.

    @property
    def n_queries(self) -> int:
        return len(self.search_index if self.queries is None else self.queries)

    def find_neighbors(self) -> Neighbors:
        """Return the neighbors of all queries at once."""
        k = self.vote_params.k
        return self.search_index.find_neighbors(self.queries, k, self.n_jobs, k_name="n_neighbors")

    def process_chunks(self, process_chunk: Callable[[slice, NeighborTargets], None]) -> None:
        """Call `process_chunk` with each slice of the queries and the targets of their neighbors.

        Queries are searched in batches, which bounds the memory. The calls may be concurrent.
        """

        def gather_and_process(neighbors: Neighbors, batch_start: int, chunk: slice) -> None:
            queries = slice(batch_start + chunk.start, batch_start + chunk.stop)
            process_chunk(queries, self.targets.gather_neighbor_targets(neighbors.select_queries(chunk)))

        with Job(self.n_jobs, "Predicting", self.n_queries) as job:
            # The user's `weights` function need not be thread-safe.
            vote_job = Job(1) if callable(self.vote_params.weights) else job
            for batch, neighbors in self._search_batches(job):
                chunks = make_chunks(len(neighbors.ids), _NEIGHBORS_PER_TASK // neighbors.k)
                vote_job.run(partial(gather_and_process, neighbors, batch.start), chunks)

    def _search_batches(self, job: Job) -> Iterable[tuple[slice, Neighbors]]:
        if self.queries is None:
            return [(slice(0, self.n_queries), self.find_neighbors())]
        k = self.vote_params.k
        return self.search_index.iter_neighbor_batches(self.queries, k, job, k_name="n_neighbors")


class VoteMixin(MultiOutputMixin):
    """Adds `predict` to an estimator that implements `_make_prediction_task`."""

    _is_classifier: bool

    def _make_prediction_task(self, X: Any) -> PredictionTask:
        """Validate `X`, and return everything that is needed to predict its rows."""
        raise NotImplementedError

    @map_over_dask_partitions
    def predict(self, X: Any) -> Array:
        """Predict the target of each row from its nearest training rows.

        A classifier returns the class with the largest weighted vote, and the first in `classes_` wins a tie.
        A regressor returns the weighted mean of the neighbors' targets.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_queries, n_features)
            Rows to predict. A Dask collection gives a lazy Dask array. `KNeighborsClassifier` and
            `KNeighborsRegressor` also accept None, which predicts each training row from the other rows.

        Returns
        -------
        ndarray of shape (n_queries,) or (n_queries, n_outputs)
            Predicted class labels or values.
        """
        task = self._make_prediction_task(X)
        y_pred = np.empty((task.targets.n_outputs, task.n_queries), task.targets.values.dtype)

        def predict_chunk(chunk: slice, neighbor_targets: NeighborTargets) -> None:
            y_pred[:, chunk] = neighbor_targets.predict_targets(task.vote_params)

        task.process_chunks(predict_chunk)
        return task.targets.decode_targets(y_pred)


class RegressorVoteMixin(R2ScoreMixin, VoteMixin):
    """Adds `predict` and `score` to a regressor."""

    _is_classifier = False


class ClassifierVoteMixin(AccuracyScoreMixin, VoteMixin):
    """Adds `predict`, `predict_proba` and `score` to a classifier."""

    _is_classifier = True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @map_over_dask_partitions
    def predict_proba(self, X: Any) -> Array | list[Array]:
        """Predict the probability of each class, as its fraction of the neighbors' weighted vote.

        `KNNClassifier` also mixes in a uniform distribution with the weight `smoothing_`.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_queries, n_features)
            Rows to predict. A Dask collection gives a lazy Dask array. `KNeighborsClassifier` also accepts
            None, which predicts each training row from the other rows.

        Returns
        -------
        ndarray of shape (n_queries, n_classes), or a list with one such array per output
            Probabilities, with columns in the order of `classes_`.
        """
        task = self._make_prediction_task(X)
        class_counts = [len(labels) for labels in task.targets.classes or ()]
        check_memory_request(
            8 * task.n_queries * sum(class_counts),
            f"The probabilities of {sum(class_counts):,} classes for {task.n_queries:,} rows",
            "the number of rows in X, or call predict",
        )
        probabilities = [np.zeros((task.n_queries, n_classes)) for n_classes in class_counts]

        def predict_chunk(chunk: slice, neighbor_targets: NeighborTargets) -> None:
            neighbor_targets.fill_probabilities(task.vote_params, [out[chunk] for out in probabilities])

        task.process_chunks(predict_chunk)
        return probabilities[0] if task.targets.is_1d else probabilities


def get_class_attributes(targets: TrainingTargets) -> dict[str, Any]:
    """Return the fitted attributes that only a classifier has."""
    if not targets.classes:
        return {}
    return {
        "classes_": targets.classes[0] if targets.is_1d else targets.classes,
        "outputs_2d_": not targets.is_1d,
    }
