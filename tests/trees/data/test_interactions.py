"""A high-cardinality column is found if it matters only with another column, and ignored if it is an id."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from trees import ExtraTreesClassifier, RandomForestClassifier, RandomForestRegressor
from trees.data.interactions import _FoldSums

TEST_ROW_COUNT = 1000


def make_table(row_count, store_count):
    """Return a table with TEST_ROW_COUNT extra rows, the index of each row's store, and a generator."""
    rng = np.random.default_rng(0)
    size = row_count + TEST_ROW_COUNT
    stores = rng.integers(store_count, size=size)
    table = pd.DataFrame(
        {
            "store": [f"store {store}" for store in stores],
            "promotion": rng.integers(2, size=size),
            "day": rng.choice(list("abc"), size),
            "price": rng.standard_normal(size),
            "id": [f"row {row}" for row in range(size)],
        }
    )
    return table, stores, rng


def fit_and_score(forest, table, y):
    forest.fit(table[:-TEST_ROW_COUNT], y[:-TEST_ROW_COUNT])
    return forest.score(table[-TEST_ROW_COUNT:], y[-TEST_ROW_COUNT:])


@pytest.mark.parametrize("forest_class", [RandomForestClassifier, ExtraTreesClassifier])
@pytest.mark.parametrize(("row_count", "store_count"), [(5000, 64), (900, 20), (5000, 400)])
def test_xor_with_a_store_bit_is_learned(forest_class, row_count, store_count):
    table, stores, rng = make_table(row_count, store_count)
    y = rng.integers(2, size=store_count)[stores] ^ table.promotion
    forest = forest_class(15, random_state=0)
    assert fit_and_score(forest, table, y) > 0.9
    assert forest.mdi_importances_[-1] == 0


def test_interactions_with_categories_and_several_classes_are_learned():
    table, stores, rng = make_table(5000, 80)
    y = rng.integers(3, size=(80, 3))[stores, table.day.factorize()[0]]
    assert fit_and_score(RandomForestClassifier(20, random_state=0), table, y) > 0.9


def test_interaction_as_strong_as_the_main_effect_is_learned():
    table, stores, rng = make_table(5000, 80)
    y = rng.integers(2, size=(80, 2))[stores, table.promotion]
    assert fit_and_score(RandomForestClassifier(20, random_state=0), table, y) > 0.9


def test_slope_of_each_store_is_learned():
    table, stores, rng = make_table(5000, 80)
    y = rng.standard_normal(80)[stores] * table.price
    assert fit_and_score(RandomForestRegressor(20, random_state=0), table, y) > 0.8


def test_irrelevant_store_is_ignored_by_most_trees():
    table, _, rng = make_table(2000, 100)
    y = table.promotion ^ (rng.random(len(table)) < 0.2)
    forest = RandomForestClassifier(30, random_state=0).fit(table, y)
    assert np.mean([tree.mdi_importances_[0] > 0 for tree in forest]) < 0.3


def test_encodings_do_not_leak_within_a_group():
    table, stores, rng = make_table(1000, 300)
    y = rng.integers(2, size=300)[stores]
    forest = RandomForestClassifier(10, random_state=0)
    assert forest.fit(table, y).mdi_importances_[0] > 0.3
    assert forest.fit(table, y, groups=stores).mdi_importances_[0] == 0


def test_contrast_variance_equals_a_sum_over_pairs_of_rows():
    rng = np.random.default_rng(0)
    categories = rng.integers(30, size=600)
    folds = rng.integers(5, size=600)
    indicator = rng.random(600) < 0.4
    response = rng.standard_normal(30)[categories] * (indicator - 0.4) + indicator
    response -= response.mean()
    is_same_category = (categories[:, None] == categories) & (categories > 0)
    sizes = np.bincount(categories)[categories]
    residuals = response - np.where(indicator, response[indicator].mean(), response[~indicator].mean())
    contrasts = residuals * (indicator - is_same_category @ (1.0 * indicator) / sizes)
    pair_weights = (is_same_category & (folds[:, None] != folds)) / sizes
    expected = contrasts @ pair_weights @ contrasts / pair_weights.sum() / indicator.var()
    indicators = np.array([indicator, rng.random(600) < 0.4])
    assert_allclose(
        _FoldSums(categories, folds).estimate_contrast_variances(response, indicators), [expected, 0]
    )
