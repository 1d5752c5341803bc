"""The report that `compare_backends` returns."""

import matplotlib.figure
import numpy as np

from fastneighbors import compare_backends


def test_comparison_reports_every_backend():
    X = np.random.default_rng(0).standard_normal((3000, 8))
    report = compare_backends(X, y=X[:, 0] > 0, recalls=[0.8, 0.99])
    frame = report.to_pandas()
    assert frame["backend"].tolist() == ["brute", "kdtree", "ivf", "ivf", "graph", "graph", "hnsw", "hnsw"]
    assert (frame["recall"] >= frame["target"] - 0.01).all()
    assert frame["score"].between(0.85, 1).all()
    assert (frame["megabytes"] > 0.9 * 2700 * 8 * 8 / 1e6).all()
    assert frame["break_even_queries"].isna().tolist() == [True] * 2 + [False] * 6
    assert "accuracy" in str(report)
    assert len(report.plot(matplotlib.figure.Figure().subplots()).lines) == 5
    assert "score" not in compare_backends(X, X[:9], metric="manhattan").to_pandas()
