"""The choice of k and the weighting by leave-one-out validation."""

import matplotlib.figure
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import get_scorer

from fastneighbors import KNNClassifier, KNNRegressor
from fastneighbors.estimators.knn.tuning.tuner import make_k_candidates
from tests import naive
from tests.fastneighbors.estimators.references import predict_naively


@pytest.mark.parametrize("seed", range(5))
def test_default_settings_minimize_the_leave_one_out_squared_error(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((150, 2))
    values = X[:, 0] + 0.3 * seed * rng.standard_normal(150)
    labels = np.digitize(values, [-0.5, 0.5])
    cases = [(KNNClassifier, labels, np.eye(3)[labels]), (KNNRegressor, values, values)]
    for estimator_class, y, targets in cases:
        predictions = {
            (k, weights): predict_naively(X, None, targets, k, weights)
            for weights in ("uniform", "distance")
            for k in make_k_candidates(150)
        }
        best = min(predictions, key=lambda candidate: ((predictions[candidate] - targets) ** 2).sum())
        model = estimator_class(scale=None).fit(X, y)
        assert (model.n_neighbors_, model.weights_) == best
        if estimator_class is KNNClassifier:
            assert model.validation_score_ == np.mean(predictions[best].round(12).argmax(axis=1) == y)


def test_random_labels_score_near_chance():
    rng = np.random.default_rng(0)
    assert KNNClassifier().fit(rng.random((6000, 3)), rng.integers(0, 2, 6000)).validation_score_ < 0.54


@pytest.mark.filterwarnings("ignore:Neighbor contrast")
def test_random_labels_on_wide_data_score_near_chance_and_warn():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((200, 2000))
    y = rng.permutation(200) % 2
    with pytest.warns(UserWarning, match="contrast is lost.*Try"):
        assert KNNClassifier().fit(X, y).validation_score_ < 0.62
    assert KNNClassifier(scale="relevance").fit(X, y).validation_score_ < 0.62


@pytest.mark.parametrize(
    ("params", "min_recall"), [({}, 0.25), ({"scoring": "recall"}, 0.35), ({"class_weight": "balanced"}, 0.8)]
)
def test_rare_class_is_still_predicted(params, min_recall):
    rng = np.random.default_rng(0)
    y = rng.random(4000) < 0.03
    X = rng.standard_normal((4000, 2)) + 2 * y[:, None]
    model = KNNClassifier(**params).fit(X[:2000], y[:2000])
    assert model.predict(X[2000:][y[2000:]]).mean() > min_recall


@pytest.mark.parametrize("scoring", ["balanced_accuracy", "roc_auc"])
def test_validation_curve_holds_the_leave_one_out_values_of_the_scorer(scoring):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((120, 2))
    y = X[:, 0] + rng.standard_normal(120) > 0.5
    model = KNNClassifier(weights="uniform", scale=None, scoring=scoring).fit(X, y)
    curve = model.validation_curve_
    for k, score in zip(curve.n_neighbors, curve.scores["uniform"], strict=True):
        probabilities = y[naive.find_neighbors(X, None, k)[1]].mean(axis=1)
        y_pred = probabilities if scoring == "roc_auc" else probabilities > 0.5
        assert score == pytest.approx(get_scorer(scoring)._score_func(y, y_pred))
    assert model.n_neighbors_ == curve.n_neighbors[curve.scores["uniform"].argmax()]
    ax = matplotlib.figure.Figure().subplots()
    assert model.plot_validation_curve(ax) is ax
    assert_array_equal(ax.lines[0].get_ydata(), curve.scores["uniform"])


@pytest.mark.parametrize(
    "scoring",
    ["neg_log_loss", "roc_auc_ovr", "precision_macro", lambda model, X, y: (model.predict(X) == y).mean()],
)
def test_scorer_accepts_a_class_with_one_row_and_sample_weights(scoring):
    X = np.random.default_rng(0).standard_normal((150, 2))
    y = np.r_[2, X[1:, 0] > 0]
    assert KNNClassifier(scoring=scoring).fit(X, y, 1 + np.arange(150) % 2).validation_score_ > 0.85
