"""`fit_forest`, which either replicates the training rows on every worker or shards them."""

from functools import partial
from typing import Any

import dask
from distributed import Client, get_client

from fastneighbors.core.dask_utils import is_dask_collection
from fastneighbors.core.data.validation import MAX_ROWS
from fastneighbors.core.parameters import check_count, raise_invalid_parameter
from trees.distributed.scheduler import Worker, list_workers, reserve_worker, train_replicated
from trees.distributed.sharded_fit import ShardedTrainer
from trees.distributed.sharding import DatasetMetadata, open_partitioned_dataset
from trees.estimators.base_forest import BaseForest

_MAX_MEMORY_FRACTION = 0.6  # Above this fraction of a worker's limit, Dask starts to spill to disk.
_MIN_MEMORY_FRACTION = 0.1  # The budget on a worker whose limit barely covers `_PROCESS_BYTES`.
_PROCESS_BYTES = 300e6  # Python, Dask and the compiled kernels.
# While a worker assembles a shard, it holds the pieces that it sends, those that it receives, and the result.
_SHARD_COPIES = 3
_TRAINING_BYTES_PER_ROW = 160  # For each thread: the grower's working memory, and the tree.


def fit_forest[Forest: BaseForest](
    forest: Forest,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    groups: Any = None,
    client: Client | None = None,
    max_rows: int | None = None,
) -> Forest:
    """Fit a forest with its trees trained on the workers of a Dask cluster.

    If `X` is in memory or fits on one worker, the result is bit for bit that of `forest.fit`. Otherwise the
    rows are split at random into shards that do fit, and each tree is trained on one shard. A small holdout
    sample then gives `oob_score_`, `oob_curve_` and the calibration of intervals, and there are no per-row
    out-of-bag attributes.

    Parameters
    ----------
    forest : estimator
        A `RandomForestClassifier`, `RandomForestRegressor`, `ExtraTreesClassifier` or `ExtraTreesRegressor`.
        It is fitted in place, and is unchanged if this raises.
    X : table of shape (n_rows, n_columns)
        Training rows: anything that `forest.fit` accepts, a Dask array or a Dask data frame.
    y : array-like of shape (n_rows,) or (n_rows, n_outputs)
        Class labels or target values, in memory or as a Dask collection. Rows are matched by position.
    sample_weight : array-like of shape (n_rows,) or None, default=None
        Non-negative weight of each row, in memory or as a Dask collection.
    groups : array-like of shape (n_rows,) or None, default=None
        Label of each row's group, as for `forest.fit`, in memory or as a Dask collection. It requires rows
        that fit on one worker.
    client : distributed.Client or None, default=None
        Client of the cluster. None means the current client.
    max_rows : int or None, default=None
        Maximum number of rows of a Dask collection that one worker holds. None derives it from the workers'
        smallest memory limit.

    Returns
    -------
    estimator
        `forest`, which needs no cluster from then on.
    """
    if not isinstance(forest, BaseForest):
        raise_invalid_parameter("forest", forest, "a random forest or extra trees from this package")
    if max_rows is not None:
        max_rows = check_count("max_rows", max_rows, 2)
    client = client or get_client()
    with reserve_worker(client):
        if is_dask_collection(X):
            dataset = open_partitioned_dataset(forest, X, y, sample_weight, client)
            max_rows = max_rows or _estimate_max_rows(list_workers(client), dataset.metadata)
            if dataset.n_rows > max_rows:
                if groups is not None:
                    raise ValueError(
                        f"groups needs all {dataset.n_rows:,} rows on each worker, but max_rows is "
                        f"{max_rows:,}: shards and their holdout are drawn row by row, which would split the "
                        "groups. Use workers with more memory, raise max_rows, or sample whole groups from X."
                    )
                ShardedTrainer(forest, client, dataset, max_rows).fit_forest()
                return forest
        X, y, sample_weight, groups = (
            _compute_if_lazy(argument, client) for argument in (X, y, sample_weight, groups)
        )
        return forest._fit(X, y, sample_weight, groups, remote_executor=partial(train_replicated, client))


def _compute_if_lazy(data: Any, client: Client) -> Any:
    return dask.compute(data, scheduler=client)[0] if is_dask_collection(data) else data


def _estimate_max_rows(workers: list[Worker], metadata: DatasetMetadata) -> int:
    """Return the number of rows that every worker can train on within its memory limit."""
    n_columns = metadata.schema.n_columns
    input_bytes_per_row = n_columns * metadata.dtype.itemsize + 8 * metadata.n_outputs + 8  # X, y and weight.
    rank_bytes_per_row = 4 * n_columns
    shared_bytes_per_row = _SHARD_COPIES * input_bytes_per_row + rank_bytes_per_row
    max_rows = MAX_ROWS
    for worker in workers:
        if limit := worker.memory_limit_bytes:
            budget_bytes = max(_MAX_MEMORY_FRACTION * limit - _PROCESS_BYTES, _MIN_MEMORY_FRACTION * limit)
            bytes_per_row = shared_bytes_per_row + worker.n_threads * _TRAINING_BYTES_PER_ROW
            max_rows = min(max_rows, int(budget_bytes // bytes_per_row))
    return max(max_rows, 2)
