"""The cost of automatic backend selection, of index updates, and of the validation in `KNNClassifier.fit`."""

import numpy as np
import pytest

from bench import generated
from bench.rivals import N_THREADS
from bench.timing import measure_seconds
from fastneighbors import KNNClassifier, NeighborIndex


def make_manifold(n_rows, n_columns):
    """Return rows on a curved three-dimensional manifold."""
    projection = np.random.default_rng(1).standard_normal((3, n_columns), dtype=np.float32)
    return np.sin(generated.make_noise(n_rows, 3) @ projection)


def make_decaying_variance(n_rows, n_columns):
    """Return rows whose columns decrease in variance, as principal components do."""
    stds = np.maximum(0.8 ** np.arange(n_columns, dtype=np.float32), 1e-6)
    return generated.make_noise(n_rows, n_columns) * stds


DISTRIBUTIONS = {
    "noise": generated.make_noise,
    "clusters": generated.make_point_cloud,
    "manifold": make_manifold,
    "near duplicates": generated.make_near_duplicates,
    "decaying variance": make_decaying_variance,
    "small integers": lambda *shape: generated.make_noise(*shape).round(),
}
SHAPES = [
    (n_rows, n_columns)
    for n_rows in (1000, 30_000, 1_000_000)
    for n_columns in (2, 6, 12, 32, 512)
    if n_rows * n_columns < 10**8
]


def measure_seconds_per_query(index, queries):
    """Time as many of `queries` as the index answers in about 50 ms."""
    n_queries = int(
        np.clip(0.05 * 16 / measure_seconds(lambda: index.query(queries[:16]), 1), 16, len(queries))
    )
    if index.backend == "brute":
        n_queries = max(n_queries, 128)
    return measure_seconds(lambda: index.query(queries[:n_queries]), 2) / n_queries


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("n_rows", "n_columns"), [*SHAPES, (200_000, 128)])
def test_backend_selection(run_timed, record_row, n_rows, n_columns, distribution):
    queries, X = np.split(DISTRIBUTIONS[distribution](n_rows + 2000, n_columns), [2000])
    indexes = [NeighborIndex(X, backend=backend, n_jobs=N_THREADS) for backend in ("brute", "kdtree")]
    np.testing.assert_array_equal(*(index.query(queries[:8]) for index in indexes))
    seconds = run_timed(
        "auto", lambda: {index.backend: measure_seconds_per_query(index, queries) for index in indexes}, 1
    )
    selected = NeighborIndex(X).backend
    record_row(
        "auto",
        case=f"{distribution} {n_rows:,} x {n_columns}",
        selected=selected,
        slowdown=seconds[selected] / min(seconds.values()),
    )


@pytest.mark.parametrize(
    ("make_rows", "n_columns", "n_queries"),
    [(generated.make_point_cloud, 3, 50_000), (generated.make_noise, 32, 200)],
)
def test_index_updates(run_timed, record_row, make_rows, n_columns, n_queries):
    """Add and remove enough single rows to trigger a rebuild, and time queries after every 10,000."""
    X, X_added, queries = np.split(make_rows(1_060_000 + n_queries, n_columns), [1_000_000, 1_060_000])
    index = NeighborIndex(X, n_jobs=N_THREADS)
    ids_to_remove = np.random.default_rng(0).permutation(len(X)).tolist()
    warmup_index = NeighborIndex(X[:100], backend=index.backend)
    warmup_index.remove(0)
    warmup_index.remove(warmup_index.add(X_added[:1]))
    warmup_index.query(queries[:2])

    def measure_queries():
        batch_seconds = measure_seconds(lambda: index.query(queries))
        single_seconds = measure_seconds(lambda: [index.query(queries[i : i + 1]) for i in range(20)])
        return batch_seconds, single_seconds

    def measure_updates(rows):
        add_seconds = measure_seconds(lambda: [index.add(rows[i : i + 1]) for i in range(len(rows))], 1)
        remove_seconds = measure_seconds(
            lambda: [index.remove(ids_to_remove.pop()) for _ in range(len(rows))], 1
        )
        return add_seconds, remove_seconds

    def run_updates():
        initial_query_seconds = measure_queries()
        update_seconds = np.zeros(2)
        slowdowns = []
        for rows in np.split(X_added, 6):
            update_seconds += measure_updates(rows)
            index.remove([ids_to_remove.pop() for _ in range(30_000)])
            slowdowns.append(np.divide(measure_queries(), initial_query_seconds))
        return *(1e6 * update_seconds / len(X_added)), *np.max(slowdowns, axis=0)

    add_us, remove_us, batch_slowdown, single_slowdown = run_timed("updates", run_updates, 1)
    new_index = NeighborIndex(np.vstack([X, X_added])[index.ids])
    np.testing.assert_array_equal(index.query(queries[:50])[0], new_index.query(queries[:50])[0])
    record_row(
        "updates",
        case=f"{index.backend}, 1M x {n_columns}",
        add_us=add_us,
        remove_us=remove_us,
        batch_slowdown=batch_slowdown,
        single_slowdown=single_slowdown,
    )


def make_linear_classes(n_rows):
    X = generated.make_noise(n_rows, 8)
    return X, X.sum(axis=1) + 2 * np.random.default_rng(1).standard_normal(n_rows) > 0


KNN_DATASETS = {"table 1M x 28": generated.make_table, "noise 1M x 8": make_linear_classes}


@pytest.mark.parametrize("dataset", KNN_DATASETS)
def test_knn_default_fit(run_timed, record_row, dataset):
    X, y = KNN_DATASETS[dataset](1_030_000)
    KNNClassifier().fit(X[:20_000], y[:20_000]).predict(X[:10])  # Compile the kernels.
    model = KNNClassifier(n_jobs=N_THREADS)

    def fit_and_predict():
        fit_seconds = measure_seconds(lambda: model.fit(X[30_000:], y[30_000:]), 1)
        return fit_seconds, measure_seconds(lambda: model.predict(X[:30_000]), 1)

    fit_seconds, predict_seconds = run_timed("KNN", fit_and_predict, 1)
    assert model.score(X[:3000], y[:3000]) == pytest.approx(model.validation_score_, abs=0.03)
    record_row(
        "knn",
        case=dataset,
        selected=f"k={model.n_neighbors_}, {model.weights_}, {model.scale_}",
        fit_seconds=fit_seconds,
        predict_seconds=predict_seconds,
        score=model.validation_score_,
    )
