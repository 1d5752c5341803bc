"""Prediction of Dask collections."""

import dask
import dask.array as da
import numpy as np
import pytest

from fastneighbors import KNNRegressor
from tests.serialization.models import make_class_labels, make_numeric_rows, make_regression_targets
from trees import RandomForestClassifier, RandomForestRegressor


@pytest.mark.parametrize("model", [RandomForestRegressor(3), KNNRegressor(3)], ids=type)
def test_prediction_is_lazy_and_stays_partitioned(model):
    X = make_numeric_rows(90)
    loaded_starts = []
    parts = [
        dask.delayed(lambda start: loaded_starts.append(start) or X[start : start + 30])(index)
        for index in (0, 30, 60)
    ]
    lazy_X = da.concatenate([da.from_delayed(part, (30, 3), float) for part in parts])
    lazy = model.fit(X, make_regression_targets(90)).predict(lazy_X)
    expected = model.predict(X)
    model.fit(X, -make_regression_targets(90))
    assert (lazy.chunks, loaded_starts) == (((30, 30, 30),), [])
    np.testing.assert_array_equal(lazy[30:60].compute(scheduler="sync"), expected[30:60])
    assert loaded_starts == [30]
    with pytest.raises(ValueError, match="2 features"):
        model.predict(lazy_X[:, :2])


def test_several_outputs_give_a_lazy_array_each():
    X = make_numeric_rows(90)
    y = np.c_[make_class_labels(90), np.arange(90) % 2]
    forest = RandomForestClassifier(3).fit(X, y)
    lazy = forest.predict_proba(da.from_array(X, 40)), forest.predict(da.from_array(X, 40))
    np.testing.assert_equal(
        dask.compute(*lazy, scheduler="sync"), (forest.predict_proba(X), forest.predict(X))
    )
