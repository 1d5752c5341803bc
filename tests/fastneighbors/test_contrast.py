"""`neighbor_contrast`, checked against a full distance matrix."""

import numpy as np
import pytest

from fastneighbors import neighbor_contrast
from tests import naive


def test_contrast_matches_numpy():
    X = np.random.default_rng(0).random((200, 100))
    distances = naive.compute_eligible_distances(X, None)
    min_distances = np.nanmin(distances, axis=1)
    contrast = neighbor_contrast(X)
    assert contrast.ratio == pytest.approx(np.mean(min_distances / np.nanmax(distances, axis=1)))
    assert contrast.mean_ratio == pytest.approx(np.mean(min_distances / np.nanmean(distances, axis=1)))
    assert "lost" in repr(contrast)


def test_ratio_is_small_in_two_dimensions():
    assert neighbor_contrast(np.random.default_rng(0).random((5000, 2))).ratio < 0.02
