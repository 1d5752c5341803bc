"""Measures every backend on the user's own data."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from fastneighbors.backends.base import Neighbors
from fastneighbors.backends.registry import APPROXIMATE_BACKENDS, BACKENDS
from fastneighbors.core.algorithms.random import RandomState, resolve_fixed_seed
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import SQUARABLE_NUMBERS, Table
from fastneighbors.core.data.validation import read_matching_table, read_training_table
from fastneighbors.core.display import TableDisplayMixin, TextTable
from fastneighbors.core.jit.compile_guard import get_compile_seconds
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.parameters import check_option, raise_invalid_parameter
from fastneighbors.estimators.targets import TrainingTargets, VoteParams, infer_training_targets
from fastneighbors.index.dense_index import DenseIndex
from fastneighbors.metrics.metric import Metric, fit_metric
from fastneighbors.metrics.traits import get_traits

_MAX_HELD_OUT_ROWS = 2000
_WARM_UP_ROWS = 300
_PILOT_QUERIES = 64
_MAX_COMPILE_FRACTION = 0.02  # A measurement that spent more of its time in the compiler is repeated.
_MAX_QUERY_SECONDS = 3.0  # A backend that would take longer over the queries is timed on fewer of them.

type NeighborSearch = Callable[[Table], Neighbors]


class Result(NamedTuple):
    """The measurements of one backend at one target recall.

    Attributes
    ----------
    backend : str
        Name of the backend.
    target : float
        Target recall, which is 1 for an exact backend.
    build_seconds : float
        Time to build the index.
    queries_per_second : float
        Throughput on a batch of queries.
    recall : float
        Measured fraction of the true neighbors that were returned.
    megabytes : float
        Memory that the index holds.
    break_even_queries : float
        Number of queries after which the build and the queries have taken less time than on any exact
        backend. It is inf if that never happens, and NaN for an exact backend.
    score : float
        Accuracy or R² of a vote of the neighbors, or NaN without `y`.
    is_exact : bool
        Whether the search is exact. An approximate backend searches exactly where that is cheaper.
    """

    backend: str
    target: float
    build_seconds: float
    queries_per_second: float
    recall: float
    megabytes: float
    break_even_queries: float
    score: float
    is_exact: bool


@dataclass(frozen=True, repr=False)
class Comparison(TableDisplayMixin):
    """What `compare_backends` measured. It prints as a table.

    Attributes
    ----------
    results : list of Result
        One named tuple for each row of the table.
    title : str
        Description of the data and the queries.
    score_name : str or None
        Name of the score, or None without `y`.
    """

    results: list[Result]
    title: str
    score_name: str | None

    def to_pandas(self) -> Any:
        """Return the results as a data frame.

        Returns
        -------
        pandas.DataFrame
            One row for each of `results`.
        """
        import pandas

        return pandas.DataFrame(self.results).drop(columns=[] if self.score_name else "score")

    def plot(self, ax: Any = None) -> Any:
        """Plot throughput against measured recall.

        Parameters
        ----------
        ax : matplotlib.axes.Axes or None, default=None
            Axes to draw on. None creates a figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        from fastneighbors.core.plots import get_or_create_axes

        ax = get_or_create_axes(ax)
        for backend in dict.fromkeys(result.backend for result in self.results):
            results = [result for result in self.results if result.backend == backend]
            points = sorted((result.recall, result.queries_per_second) for result in results)
            ax.plot(*zip(*points, strict=True), marker="o", label=backend)
        ax.set(xlabel="measured recall", ylabel="queries per second", yscale="log", title=self.title)
        ax.legend()
        return ax

    def _build_tables(self) -> list[TextTable]:
        header = ["backend", "target", "build s", "queries/s", "recall", "MB", "beats exact after"]
        rows = [
            [
                result.backend,
                "exact" if result.target == 1 else f"{result.target:g}",
                f"{result.build_seconds:.2f}",
                f"{result.queries_per_second:,.0f}",
                f"{result.recall:.4f}",
                f"{result.megabytes:,.1f}",
                _format_break_even(result),
                f"{result.score:.4f}" if self.score_name else "",
            ]
            for result in self.results
        ]
        return [TextTable(self.title, [*header, self.score_name or ""], rows, "<>>>>>>>")]


def compare_backends(
    X: Any,
    Q: Any = None,
    k: int = 10,
    y: Any = None,
    *,
    metric: str = "euclidean",
    recalls: Sequence[float] | float = (0.9, 0.95, 0.99),
    backends: Sequence[str] | str | None = None,
    n_jobs: int | None = None,
    random_state: RandomState = None,
    p: float | None = None,
) -> Comparison:
    """Build each backend on `X`, and measure its speed and its recall.

    Parameters
    ----------
    X : array-like or data frame of shape (n_rows, n_columns)
        Rows to index.
    Q : array-like or data frame of shape (n_queries, n_columns), default=None
        Queries. None holds out a tenth of the rows of `X`, up to 2,000.
    k : int, default=10
        Number of neighbors.
    y : array-like of shape (n_rows,), default=None
        Targets of `X`. They add the accuracy or R² of a uniform vote of `k` neighbors, on held-out rows.
    metric : str, default="euclidean"
        Any metric of `NeighborIndex`.
    recalls : float or sequence of float, default=(0.9, 0.95, 0.99)
        Target recalls, each between 0 and 1. An approximate index is built once, and measured at each.
    backends : str, sequence of str or None, default=None
        Names of the backends. None means all that are installed and support `metric`.
    n_jobs : int or None, default=None
        Number of threads. None means every available core.
    random_state : int, RandomState, Generator or None, default=None
        Seed of the held-out rows and of the builds. None means a fixed seed.
    p : float or None, default=None
        Power of the Minkowski distance.

    Returns
    -------
    Comparison
        The measurements.

    Examples
    --------
    >>> import numpy as np
    >>> from fastneighbors import compare_backends
    >>> X = np.random.default_rng(0).random((1000, 8))
    >>> [result.recall for result in compare_backends(X, backends=["brute", "kdtree"]).results]
    [1.0, 1.0]
    """
    table = read_training_table(X, SQUARABLE_NUMBERS)
    seed = resolve_fixed_seed(random_state)
    fitted_metric = fit_metric(metric, table, Job(n_jobs), p)
    target_recalls = sorted(np.ravel(recalls).tolist())
    if not target_recalls or not all(
        isinstance(recall, float) and 0 < recall < 1 for recall in target_recalls
    ):
        raise_invalid_parameter("recalls", recalls, "one or more numbers between 0 and 1")
    backend_names = _resolve_backend_names(backends, fitted_metric)
    targets = None if y is None else infer_training_targets(y, len(table))

    order = np.random.default_rng(seed).permutation(len(table))
    n_held_out = 0 if y is None and Q is not None else min(_MAX_HELD_OUT_ROWS, max(len(table) // 10, 1))
    held_out_rows = order[:n_held_out]
    indexed_rows = np.sort(order[n_held_out:])
    if Q is None:
        queries = table.copy_rows(held_out_rows)
    else:
        queries = read_matching_table(Q, SQUARABLE_NUMBERS, table.schema, "the index", "Q")
    if not len(queries) or not len(indexed_rows):
        raise ValueError("compare_backends needs at least one query, and one more row to index.")
    indexed_table = table.copy_rows(indexed_rows) if n_held_out else table

    build_index = partial(DenseIndex.from_table, metric=fitted_metric, n_jobs=n_jobs, seed=seed)
    search_exactly = partial(build_index(indexed_table).find_neighbors, k=k, n_jobs=n_jobs)
    true_distances = search_exactly(queries).distances[:, -1:]
    warm_up_table = indexed_table.copy_rows(np.arange(min(len(indexed_table), _WARM_UP_ROWS)))
    results = []
    for name in backend_names:
        # This compiles most kernels, so that a measurement seldom has to be repeated.
        build_index(warm_up_table, backend=name).find_neighbors(warm_up_table, 1, 1)
        index, build_seconds = _time_without_compilation(partial(build_index, indexed_table, backend=name))
        for recall in target_recalls if name in APPROXIMATE_BACKENDS else [1.0]:
            search = partial(index.find_neighbors, k=k, n_jobs=n_jobs, recall=recall)
            neighbors, queries_per_second = _time_queries(search, queries)
            score = np.nan
            if targets:
                # Exact backends agree, and a KD-tree may be very slow.
                scored_search = search_exactly if recall == 1 else search
                score = _score_vote(
                    scored_search(table.copy_rows(held_out_rows)), targets, held_out_rows, indexed_rows
                )
            results.append(
                Result(
                    backend=name,
                    target=recall,
                    build_seconds=build_seconds,
                    queries_per_second=queries_per_second,
                    recall=float((neighbors.distances <= true_distances[: len(neighbors.ids)]).mean()),
                    megabytes=index.nbytes / 1e6,
                    break_even_queries=np.nan,
                    score=score,
                    is_exact=not index.main_searcher.is_approximate(k, recall),
                )
            )
    results = [result._replace(break_even_queries=_compute_break_even(result, results)) for result in results]
    title = f"{len(indexed_table):,} x {table.n_columns:,} rows, {len(queries):,} queries, k={k}, {metric}"
    return Comparison(results, title, targets.score_name if targets else None)


def _resolve_backend_names(backends: Sequence[str] | str | None, metric: Metric) -> list[str]:
    names = [backends] if isinstance(backends, str) else list(backends or ())
    for name in names:
        check_option("backends", name, BACKENDS)
    if names:
        return names
    if not get_traits(metric.distance_kernel).supports_approximate_search:
        return ["brute", "kdtree"]
    return ["brute", "kdtree", "ivf", "graph", *(["hnsw"] if find_spec("hnswlib") else [])]


def _time_without_compilation[Output](function: Callable[[], Output]) -> tuple[Output, float]:
    """Return the output and duration of `function`, repeating it if it compiled or loaded kernels.

    The kernels that a call needs depend on the size of its input, so no small warm-up covers them all.
    """
    while True:
        compile_start = get_compile_seconds()
        start = time.perf_counter()
        output = function()
        seconds = time.perf_counter() - start
        if get_compile_seconds() - compile_start <= _MAX_COMPILE_FRACTION * seconds:
            return output, seconds
        del output  # Two indexes need not be in memory at once.


def _time_queries(search: NeighborSearch, queries: Table) -> tuple[Neighbors, float]:
    """Return the neighbors of as many leading queries as there is time for, and the queries per second."""

    def time_batch(n_queries: int) -> tuple[Neighbors, float]:
        batch = queries.copy_rows(np.arange(min(n_queries, len(queries))))
        neighbors, seconds = _time_without_compilation(lambda: search(batch))
        return neighbors, len(batch) / seconds

    time_batch(_PILOT_QUERIES)
    n_queries = max(_PILOT_QUERIES, int(time_batch(_PILOT_QUERIES)[1] * _MAX_QUERY_SECONDS))
    return max(time_batch(n_queries), time_batch(n_queries), key=lambda measurement: measurement[1])


def _score_vote(
    neighbors: Neighbors, targets: TrainingTargets, query_rows: Array, indexed_rows: Array
) -> float:
    neighbor_targets = targets.gather_neighbor_targets(neighbors._replace(ids=indexed_rows[neighbors.ids]))
    return targets.score(query_rows, neighbor_targets.predict_targets(VoteParams(neighbors.k, "uniform")))


def _format_break_even(result: Result) -> str:
    if np.isnan(result.break_even_queries):
        return ""
    if result.is_exact:
        return "searches exactly"
    return "never" if np.isinf(result.break_even_queries) else f"{result.break_even_queries:,.0f} queries"


def _compute_break_even(result: Result, results: list[Result]) -> float:
    if result.is_exact:
        return np.inf if result.target < 1 else np.nan
    query_counts = []
    for exact in (other for other in results if other.target == 1):
        seconds_saved = 1 / exact.queries_per_second - 1 / result.queries_per_second
        extra_build_seconds = max(result.build_seconds - exact.build_seconds, 0)
        query_counts.append(extra_build_seconds / seconds_saved if seconds_saved > 0 else np.inf)
    return float(np.ceil(max(query_counts))) if query_counts else np.nan
