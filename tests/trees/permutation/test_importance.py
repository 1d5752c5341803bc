"""`permutation_importance`: scorers, groups and out-of-bag matching."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import get_scorer, r2_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.validation import check_is_fitted

from tests.checks import predict_outputs
from tests.samples import generators, make_mixed_rows
from tests.trees import references
from tests.trees.permutation.helpers import fit_on_mixed_table, make_signal_and_noise
from trees import RandomForestClassifier, RandomForestRegressor, permutation_importance

CLASSIFICATION_SCORERS = ["accuracy", "balanced_accuracy", "f1_macro", "f1_weighted", "neg_log_loss"]


BINARY_SCORERS = ["precision", "recall", "f1", "roc_auc", "average_precision"]


REGRESSION_SCORERS = [
    "r2",
    "neg_mean_squared_error",
    "neg_root_mean_squared_error",
    "neg_mean_absolute_error",
]


parametrize_forest_class = pytest.mark.parametrize(
    "forest_class", [RandomForestClassifier, RandomForestRegressor]
)


@parametrize_forest_class
@pytest.mark.parametrize("oob", [True, False])
@settings(max_examples=10)
@given(
    rng=generators,
    has_categories=st.booleans(),
    min_samples_leaf=st.sampled_from([1, 5]),
    n_repeats=st.sampled_from([1, 3, 18]),
)
def test_proxy_returns_the_predictions_of_the_permuted_rows(
    forest_class, oob, rng, has_categories, min_samples_leaf, n_repeats
):
    model, X, y = fit_on_mixed_table(
        forest_class, rng, has_categories, n_estimators=3, min_samples_leaf=min_samples_leaf
    )
    tree_mask = references.get_oob_mask(model, 120) if oob else np.ones((3, 120), bool)
    is_scored = tree_mask.any(axis=0)
    permuted_columns = []

    def check_predictions(proxy, X_permuted, y_true):
        predictions = predict_outputs(proxy, X_permuted)
        assert_allclose(
            predictions,
            references.average_tree_predictions(model, X_permuted, tree_mask[:, is_scored]),
            atol=1e-11,
        )
        assert_array_equal(y_true, y[is_scored])
        permuted_columns.append(
            tuple(np.flatnonzero((np.nan_to_num(X_permuted - X[is_scored]) != 0).any(axis=0)))
        )
        return 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trees.permutation.predictor._MAX_BLOCK_ELEMENTS", int(rng.choice([1000, 10**6])))
        patch.setattr("trees.permutation.predictor._MAX_PASS_ELEMENTS", int(rng.choice([1000, 10**6])))
        permutation_importance(
            model,
            X,
            y,
            groups=[[0, 3], [1], [3], [2]],
            scoring=check_predictions,
            n_repeats=n_repeats,
            oob=oob,
        )
    assert sorted(permuted_columns) == sorted([()] + [(0, 3), (1,), (3,), (2,)] * n_repeats)


@pytest.mark.parametrize("name", [None, "roc_auc", "neg_log_loss", "f1_macro"])
@pytest.mark.parametrize(
    "convert_table",
    [
        np.asarray,
        scipy.sparse.csr_array,
        lambda table: table.set_axis(table.index % 7),
        pl.from_pandas,
        pa.table,
    ],
)
def test_incremental_predictions_give_the_scores_of_full_predictions(name, convert_table):
    X, y = make_signal_and_noise(0, 200)
    X = convert_table(pd.DataFrame(X, columns=["a", "b"]))
    y = np.where(y, "yes", "no")
    model = RandomForestClassifier(8, random_state=0).fit(X, y)
    weights = None if name != "f1_macro" else np.arange(200)
    incremental, full = (
        permutation_importance(
            item, X, y, scoring=name, n_repeats=2, oob=False, sample_weight=weights, random_state=1
        )
        for item in (model, make_pipeline(model))
    )
    assert_allclose(incremental.importances, full.importances, atol=1e-9)
    assert incremental.baseline_score == pytest.approx(
        get_scorer(name or "accuracy")(model, X, y, sample_weight=weights)
    )
    assert_array_equal(incremental["importances_std"], incremental.importances.std(axis=1))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("labels", [(0, 1), (1, 2), ("a", "b", "c"), None])
def test_scorer_names_match_scorer_objects(labels, is_weighted):
    rng = np.random.default_rng(0)
    X, y, _ = make_mixed_rows(rng, 150, False)
    y = y if labels is None else np.take(labels, y.argsort().argsort() * len(labels) // 150)
    model = (RandomForestClassifier if labels else RandomForestRegressor)(4, random_state=0).fit(X, y)
    names = CLASSIFICATION_SCORERS if labels else REGRESSION_SCORERS
    if labels and len(labels) == 2:
        names = names + BINARY_SCORERS
    options = {"n_repeats": 2, "sample_weight": rng.integers(0, 3, 150) if is_weighted else None}
    for name in [*names, "precision_macro" if labels else "explained_variance"]:
        by_name, by_object = (
            permutation_importance(model, X, y, scoring=item, random_state=0, **options).importances
            for item in (name, get_scorer(name))
        )
        assert_allclose(by_name, by_object, atol=1e-12, err_msg=name)


def test_scorers_handle_missing_classes_as_in_scikit_learn():
    X, y = make_signal_and_noise(0, 200)
    model = RandomForestClassifier(4, random_state=0).fit(X, np.where(np.arange(200) < 2, 2, y))
    for labels in (y * 1, np.where(np.arange(200) < 9, np.arange(200) % 4, y)):
        by_name, by_object = (
            permutation_importance(model, X, labels, scoring=item, random_state=0).importances
            for item in ("f1_macro", get_scorer("f1_macro"))
        )
        assert_allclose(by_name, by_object)
    with pytest.raises(ValueError, match="multi_class"):
        permutation_importance(model, X, np.arange(200) % 3, scoring="roc_auc")


def test_training_rows_are_matched_in_any_order_subset_or_container():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"size": rng.random(400), "age": rng.integers(0, 90, 400)})
    y = np.column_stack([table["size"], table.age > 40]) + rng.random((400, 2))
    model = RandomForestRegressor(20, random_state=0).fit(table[:300], y[:300])
    for rows in (np.arange(300), rng.permutation(300)[:77]):
        result = permutation_importance(model, pl.from_pandas(table.iloc[rows]), y[rows])
        assert result.oob
        assert result.baseline_score == pytest.approx(r2_score(y[rows], model.oob_prediction_[rows]))
    all_rows_result = permutation_importance(
        model, table.assign(extra=range(400))[["extra", "age", "size"]], y
    )
    assert all_rows_result.names == ["extra", "age", "size"]
    assert all_rows_result.importances[0].tolist() == [0] * 5
    assert all_rows_result.baseline_score == pytest.approx(
        r2_score(y, np.vstack([model.oob_prediction_, model.predict(table[300:])]))
    )
    with pytest.raises(ValueError, match="only call predict"):  # Other rows would need all trees.
        permutation_importance(model, table, y, scoring=lambda model, X, y: model.score(X[:9], y[:9]))
    assert not permutation_importance(model, table[290:], y[290:]).oob
    assert not permutation_importance(model, table[:300], y[:300] + 1).oob


def test_groups_reveal_duplicate_columns_for_any_thread_count():
    X, y = make_signal_and_noise(0)
    table = pd.DataFrame(X[:, [0, 0, 0, 0, 1]], columns=list("abcde"))
    model = RandomForestRegressor(30, random_state=0).fit(table, y)
    single_threaded, multithreaded = (
        permutation_importance(
            model, table, y, groups={"twins": list("abcd"), "one": "a"}, n_jobs=n_jobs, random_state=0
        )
        for n_jobs in (1, 3)
    )
    assert single_threaded.names == ["twins", "one"]
    assert single_threaded.importances_mean[0] > 5 * single_threaded.importances_mean[1]
    assert_array_equal(single_threaded.importances, multithreaded.importances)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"oob": True}, "only its training rows"),
        ({"oob": "yes"}, "oob must be"),
        ({"n_repeats": 0}, "n_repeats must be"),
        ({"groups": [[0, 2]]}, "groups lists 2, which is none of the 2 columns"),
        ({"groups": "x0"}, "groups must be"),
        ({"scoring": ["accuracy"]}, "scoring must be"),
        ({"y": ["a"] * 50}, "labels such as 'a'"),
        ({"y": [True] * 49}, "50 rows but y has 49"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    model = RandomForestClassifier(2).fit(*make_signal_and_noise(0))
    X, y = make_signal_and_noise(1, 50)
    with pytest.raises(ValueError, match=message):
        permutation_importance(model, X, **{"y": y} | arguments)


@pytest.mark.parametrize("scoring", [None, lambda model, X, y: model.score(X, y)])
@pytest.mark.parametrize("table_type", ["record batch", "numbered columns"])
def test_importances_follow_reordered_columns(table_type, scoring):
    X = np.random.default_rng(0).random((200, 3))
    table = pa.record_batch(list(X.T), list("abc")) if table_type == "record batch" else pd.DataFrame(X)
    reordered = table.select([2, 0, 1]) if table_type == "record batch" else table[[2, 0, 1]]
    model = RandomForestRegressor(10, random_state=0).fit(table, X[:, 0])
    expected, actual = (
        permutation_importance(model, rows, X[:, 0], scoring=scoring, random_state=0).importances_mean
        for rows in (table, reordered)
    )
    assert expected.argmax() == 0
    assert_allclose(actual, expected[[2, 0, 1]], atol=1e-12)


@pytest.mark.parametrize("oob", [True, False])
def test_proxy_delegates_other_members_to_the_model(oob):
    X, y = make_signal_and_noise(0, 100)
    model = RandomForestClassifier(30, random_state=0).fit(X, y)

    def check_proxy(proxy, X_permuted, y_true):
        check_is_fitted(proxy)
        assert_array_equal(proxy.feature_importances_, model.feature_importances_)
        assert_allclose(np.exp(proxy.predict_log_proba(X_permuted)), proxy.predict_proba(X_permuted))
        if oob:
            with pytest.raises(ValueError, match="only call predict"):
                proxy.apply(X_permuted)
        else:
            assert_array_equal(proxy.apply(X_permuted), model.apply(X_permuted))
            assert_array_equal(proxy.predict(X[:9]), model.predict(X[:9]))
        return 0

    permutation_importance(model, X, y, scoring=check_proxy, n_repeats=1, oob=oob)
