"""A pytest plugin that runs scikit-learn's own forest tests on our classes:

python -m pytest -o filterwarnings= -p tests.swap_forests --pyargs sklearn.ensemble.tests.test_forest
"""

import pytest
import sklearn.ensemble

import trees

# These must fail, and nothing else may.
EXPECTED_FAILURES = {
    "test_backend_respected": "deliberate: work runs on this package's thread pool, not on joblib's",
    "test_categorical_absolute_error_unsupported": "expects an error for input that is supported here",
    "test_categorical_from_dtype_propagated_to_trees": "private name: _preprocessor",
    "test_class_weights_forest": "private name: _sample_weight",
    "test_extratrees_high_cardinality_categorical": "expects an error for input that is supported here",
    "test_fit_categorical_missing_and_unknown_values[RandomForestRegressor]": (
        "different random draws: one of five bootstrap samples lacks the category that it predicts"
    ),
    "test_fit_categorical_raw_labels_are_reencoded": "private name: _categorical_encoder",
    "test_forest_multioutput_integral_regression_target": "private name: _generate_unsampled_indices",
    "test_invalid_categorical": "expects scikit-learn's wording of the ValueError",
    "test_max_samples_geq_one": "private name: _n_samples_bootstrap",
    "test_mse_criterion_object_segfault_smoke_test": "private name: sklearn.tree._criterion.MSE",
    "test_no_sparse_with_categorical": "expects an error for input that is supported here",
    "test_oob_not_computed_twice": "private name: _set_oob_score_and_attributes",
    "test_validate_y_class_weight": "private name: _validate_y_class_weight",
    "test_warm_start_with_categorical_features_raises": "expects an error for input that is supported here",
}
# These expect scores that assume scikit-learn's default for max_features, so they are given it.
TESTS_ASSUMING_ALL_FEATURES = {"test_forest_regressor_oob", "test_regression_criterion"}

for name in (
    "RandomForestClassifier",
    "RandomForestRegressor",
    "ExtraTreesClassifier",
    "ExtraTreesRegressor",
):
    setattr(sklearn.ensemble, name, getattr(trees, name))


@pytest.fixture(autouse=True)
def _use_sklearn_max_features(request, monkeypatch):
    if request.node.originalname in TESTS_ASSUMING_ALL_FEATURES:
        for forest_class in (trees.RandomForestRegressor, trees.ExtraTreesRegressor):
            monkeypatch.setitem(forest_class.__init__.__kwdefaults__, "max_features", 1.0)


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := EXPECTED_FAILURES.get(item.name) or EXPECTED_FAILURES.get(item.originalname):
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
