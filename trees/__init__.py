"""Exact decision trees and random forests for million-row data."""

from trees.criteria.impurity import impurity
from trees.estimators.forest import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from trees.estimators.tree import DecisionTreeClassifier, DecisionTreeRegressor
from trees.permutation.importance import permutation_importance
from trees.tuned.estimators import TunedForestClassifier, TunedForestRegressor

__all__ = [
    "DecisionTreeClassifier",
    "DecisionTreeRegressor",
    "ExtraTreesClassifier",
    "ExtraTreesRegressor",
    "RandomForestClassifier",
    "RandomForestRegressor",
    "TunedForestClassifier",
    "TunedForestRegressor",
    "impurity",
    "permutation_importance",
]
