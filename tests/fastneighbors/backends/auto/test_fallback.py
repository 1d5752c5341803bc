"""`FallbackSearcher` moves slow batches from the tree to brute force, and no result changes."""

import pickle
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fastneighbors import NeighborIndex
from fastneighbors.backends.auto import fallback
from tests import naive
from tests.samples import DISTRIBUTIONS, distribution_names, generators

_rng = np.random.default_rng(0)
CLUSTERS = _rng.standard_normal((300, 40))[_rng.integers(300, size=9000)]
CLUSTERS += 0.01 * _rng.standard_normal((9000, 40))
NOISE = _rng.standard_normal((9000, 40))


def spy_on_brute_force(monkeypatch):
    """Return a mock that is called whenever a batch falls back to brute force."""
    brute = Mock(wraps=fallback.Brute)
    monkeypatch.setattr(fallback, "Brute", brute)
    return brute


@pytest.mark.parametrize(
    ("backend", "Q", "k", "expects_fallback"),
    [
        ("auto", CLUSTERS[:300], 5, False),
        ("auto", CLUSTERS[:300], 60, True),
        ("auto", NOISE[:300], 5, True),
        ("auto", NOISE[:3], 5, False),
        ("kdtree", NOISE[:300], 5, False),
    ],
)
def test_only_slow_batches_fall_back_to_brute_force(monkeypatch, backend, Q, k, expects_fallback):
    brute = spy_on_brute_force(monkeypatch)
    index = NeighborIndex(CLUSTERS, backend=backend)
    assert_array_equal(index.query(Q, k)[1], naive.find_neighbors(CLUSTERS, Q, k)[1])
    assert (index.backend, brute.called) == ("kdtree", expects_fallback)


def test_single_outlier_query_does_not_trigger_brute_force_fallback(monkeypatch):
    brute = spy_on_brute_force(monkeypatch)
    rng = np.random.default_rng(1)
    outliers, centers = np.split(NOISE.reshape(-1, 120), [60])
    X = centers[rng.integers(1500, size=45_000)] + 0.01 * rng.standard_normal((45_000, 120))
    index = NeighborIndex(X)
    index.query(np.r_[outliers[:1], X[:30]], 5)
    assert (index.backend, brute.called) == ("kdtree", False)
    index.query(outliers, 5)
    assert brute.called


@pytest.mark.parametrize(("backend", "expects_fallback"), [("auto", True), ("kdtree", False)])
def test_fallback_is_restored_after_compaction_and_loading(monkeypatch, tmp_path, backend, expects_fallback):
    index = NeighborIndex(CLUSTERS, backend=backend)
    index.remove(0)
    index.save(tmp_path / "index")
    expected = index.query(NOISE[:300], 5)
    brute = spy_on_brute_force(monkeypatch)
    for restored in (NeighborIndex.load(tmp_path / "index"), pickle.loads(pickle.dumps(index))):
        brute.reset_mock()
        assert_array_equal(restored.query(NOISE[:300], 5), expected)
        assert (restored.backend, brute.called) == ("kdtree", expects_fallback)


@settings(max_examples=40)
@given(
    rng=generators,
    distribution=distribution_names,
    chunk_rows=st.sampled_from([40, 300, 10_000]),
    n_added=st.sampled_from([0, 5, 60]),
    n_removed=st.sampled_from([0, 50]),
    allowed_fraction=st.sampled_from([1, 0.7, 0.05]),
    has_queries=st.booleans(),
)
def test_fallback_matches_naive_search(
    rng, distribution, chunk_rows, n_added, n_removed, allowed_fraction, has_queries
):
    X, queries = np.split(DISTRIBUTIONS[distribution](rng, (740 + n_added, 5)), [-40])
    is_allowed = rng.random(len(X)) < allowed_fraction
    removed_ids = rng.choice(len(X), n_removed, replace=False)
    is_allowed[removed_ids] = False
    index = NeighborIndex(X[:700])
    index.add(X[700:])
    index.remove(removed_ids)

    Q = queries if has_queries else None
    k = min(45, is_allowed.sum() - 1)
    allowed = None if allowed_fraction == 1 else is_allowed
    distances, ids = naive.find_neighbors(X, Q, len(X), is_allowed=is_allowed)
    if not has_queries:
        distances = distances[index.ids]
        ids = ids[index.ids]
    radii = distances[:, k - 1]
    is_inside = distances <= radii[:, None]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fallback, "_CHUNK_BYTES", chunk_rows * X[0].nbytes)
        patch.setattr(fallback, "is_low_dimensional", lambda *_: False)
        patch.setattr(fallback, "estimate_brute_cost", lambda *_: -np.inf)
        brute = spy_on_brute_force(patch)
        assert_array_equal(index.query(Q, k, allowed=allowed), [distances[:, :k], ids[:, :k]])
        assert_array_equal(index.query_radius(Q, radii, allowed=allowed)[1], ids[is_inside])
        assert_array_equal(index.count_radius(Q, radii, allowed=allowed), is_inside.sum(axis=1))
    assert brute.called
