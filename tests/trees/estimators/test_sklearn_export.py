"""Conversion to scikit-learn's estimators with `to_sklearn`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.tree import export_text

import trees
from tests.checks import predict_outputs
from tests.samples import make_mixed_rows

MODELS = [name for name in trees.__all__ if hasattr(getattr(trees, name), "to_sklearn")]


@pytest.mark.parametrize("name", MODELS)
def test_exported_model_gives_the_same_predictions(name):
    X, y, _ = make_mixed_rows(np.random.default_rng(0), 400, False)
    X = pd.DataFrame(X.astype(np.float32), columns=list("abcd"), dtype=np.float64)
    y = np.array(["low", "mid", "high"])[np.digitize(y, [-1, 1])] if "Classifier" in name else y
    model = getattr(trees, name)(**{} if "Decision" in name else {"n_estimators": 4}, random_state=0).fit(
        X[:300], y[:300]
    )
    exported = pickle.loads(pickle.dumps(model.to_sklearn()))
    assert (type(exported).__name__, type(exported).__module__.split(".")[0]) == (name, "sklearn")
    assert_array_equal(exported.apply(X), model.apply(X))
    assert_allclose(predict_outputs(exported, X), predict_outputs(model, X), atol=1e-12)
    assert exported.score(X, y) == pytest.approx(model.score(X, y))
    assert_allclose(exported.feature_importances_, model.mdi_importances_)
    assert "feature_0" in export_text(getattr(exported, "estimators_", [exported])[0])
    clone(exported).fit(X, y)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["a", "b"] * 10, "set of categories"),
        (1.7e9 + np.arange(20), "float32 cannot tell apart"),
        (pd.date_range("2024-01-01", periods=20, freq="s"), "holds dates"),
    ],
)
def test_export_rejects_splits_that_scikit_learn_cannot_represent(name, column, message):
    model = getattr(trees, name)(random_state=0).fit(
        pd.DataFrame({"fine": 0, "odd": column}), np.arange(20) % 2
    )
    with pytest.raises(ValueError, match=f"column 'odd' .*{message}"):
        model.to_sklearn()


@pytest.mark.parametrize(
    ("values", "contents"),
    [(["1.5", "?", "2.5"], "numbers"), ([1.5, "N/A", 2], "numbers"), (["true", "false", "true"], "booleans")],
)
def test_export_rejects_text_that_scikit_learn_cannot_parse(values, contents, tmp_path):
    X = pd.DataFrame({"odd": values * 5})
    model = trees.DecisionTreeRegressor().fit(X, [0, 1, 2] * 5)
    model.save(tmp_path / "model")
    for candidate in (model, type(model).load(tmp_path / "model")):
        with pytest.raises(ValueError, match=f"column 'odd' holds {contents} written as text"):
            candidate.to_sklearn()


def test_export_accepts_text_that_scikit_learn_parses():
    X = pd.DataFrame({"text": ["1.5", "nan", "2.5"], "flag": [True, False, None]})
    model = trees.DecisionTreeRegressor().fit(X, [0, 1, 2])
    assert_array_equal(model.to_sklearn().predict(X), [0, 1, 2])
