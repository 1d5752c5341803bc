"""Sample data for the tests of the KNN estimators."""

import numpy as np
import pandas as pd


def make_mixed_table(n_rows, seed=0):
    """Return a frame of numbers, text, booleans and dates with missing values, and its boolean labels."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "size": np.where(rng.random(n_rows) < 0.1, np.nan, 1e4 * rng.random(n_rows)),
            "color": rng.choice(["red", "green", "blue", None], n_rows),
            "town": [f"town {code}" for code in rng.integers(0, 40, n_rows)],
            "is_new": pd.array(rng.choice([True, False, None], n_rows), "boolean"),
            "date": pd.Timestamp("2020", tz="UTC") + pd.to_timedelta(rng.integers(0, 900, n_rows), "D"),
        }
    )
    return X, ((X["color"] == "green") | (X["size"] > 7000)).to_numpy()
