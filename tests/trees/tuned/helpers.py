"""Data and smaller forests for the tests of tuned forests."""

import numpy as np
import pandas as pd

from trees.tuned import budget, intervals, pilots


def reduce_tree_counts(monkeypatch):
    """Make a fit about ten times faster, for tests that do not depend on its accuracy."""
    monkeypatch.setattr(pilots, "PILOT_TREE_COUNT", 2)
    monkeypatch.setattr(intervals, "SPREAD_CHAIN_TREES", 1)
    monkeypatch.setattr(budget, "MAX_STAGE_COUNT", 2)
    monkeypatch.setattr(budget, "MAX_CHAIN_COUNT", 2)
    monkeypatch.setattr(budget, "FIRST_STAGE_CHAIN_TREES", 4)
    monkeypatch.setattr(budget, "LATER_STAGE_CHAIN_TREES", 4)


def make_additive_rows(row_count, seed, noise_std=0.5):
    """Return X and a sum of its first six columns, which one forest underfits. Column 6 is noise."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, 7))
    return X, X[:, :6].sum(axis=1) + noise_std * rng.standard_normal(row_count)


def make_mixed_frame(row_count, seed):
    """Return a frame with both types of categories, missing values and unique ids, and a target."""
    X, y = make_additive_rows(row_count, seed)
    rng = np.random.default_rng(seed + 1)
    stores, colors = rng.integers(0, [[40], [3]], (2, row_count))
    frame = pd.DataFrame(X[:, :6], columns=list("abcdef")).assign(
        store=[f"store {store}" for store in stores],
        color=np.array(["red", "green", "blue"])[colors],
        email=[f"user{seed}-{row}@example.com" for row in range(row_count)],
    )
    frame.loc[::10, ["a", "color"]] = None
    return frame, y + 2 * (stores % 2) + colors - 2
