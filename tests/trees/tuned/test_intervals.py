"""The quantiles and intervals of tuned regressors."""

import numpy as np
import pytest

from tests.trees.tuned.helpers import make_additive_rows
from trees import TunedForestRegressor


def make_heteroscedastic_rows(row_count, seed):
    """Return rows whose noise is 20 times larger if the last column is 1, as it is in a tenth of them."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.random((row_count, 2)), rng.random(row_count) < 0.1])
    return X, 10 * X[:, :2].sum(axis=1) + np.where(X[:, 2], 2.0, 0.1) * rng.standard_normal(row_count)


def test_intervals_cover_noisy_and_clean_rows():
    model = TunedForestRegressor(random_state=0).fit(*make_heteroscedastic_rows(2000, 0))
    X, y = make_heteroscedastic_rows(4000, 1)
    lower, upper = model.predict_interval(X, coverage=0.9)
    is_covered = (lower <= y) & (y <= upper)
    is_noisy = X[:, 2] == 1
    assert is_covered.mean() == pytest.approx(0.9, abs=0.03)
    assert is_covered[is_noisy].mean() > 0.8
    assert (upper - lower)[is_noisy].mean() > 5 * (upper - lower)[~is_noisy].mean()


@pytest.mark.usefixtures("few_trees")
def test_quantiles_are_ordered_and_have_the_documented_shapes():
    X, y = make_additive_rows(200, 0)
    model = TunedForestRegressor(random_state=0).fit(X, np.column_stack([y, np.full(200, 3.0)]))
    values = model.predict_quantiles(X, [0, 0.2, 0.9, 1])
    assert values.shape == (200, 2, 4)
    assert (np.diff(values) >= 0).all()
    assert y.min() <= values[:, 0].min() < values[:, 0].max() <= y.max()
    assert (values[:, 1] == 3).all()
    assert model.fit(X, y).predict_quantiles(X, 0.5).shape == (200,)
    with pytest.raises(ValueError, match="coverage"):
        model.predict_interval(X, coverage=90)
