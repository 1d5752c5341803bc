"""k-nearest-neighbor search and estimators for millions of rows: exact, or at a requested recall."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastneighbors.backends.registry import HNSW, IVF, Brute, Graph, KDTree
    from fastneighbors.comparison import compare_backends
    from fastneighbors.contrast import neighbor_contrast
    from fastneighbors.estimators.knn.estimators import KNNClassifier, KNNRegressor
    from fastneighbors.estimators.sklearn_compat.supervised import KNeighborsClassifier, KNeighborsRegressor
    from fastneighbors.estimators.sklearn_compat.unsupervised import KNeighborsTransformer, NearestNeighbors
    from fastneighbors.index.neighbor_index import NeighborIndex

__all__ = [
    "HNSW",
    "IVF",
    "Brute",
    "Graph",
    "KDTree",
    "KNNClassifier",
    "KNNRegressor",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "NearestNeighbors",
    "NeighborIndex",
    "compare_backends",
    "neighbor_contrast",
]

# Each name is imported on first use, so that `trees` can import `core` without the search backends.
_NAMES_BY_MODULE = {
    "backends.registry": ("HNSW", "IVF", "Brute", "Graph", "KDTree"),
    "comparison": ("compare_backends",),
    "contrast": ("neighbor_contrast",),
    "estimators.knn.estimators": ("KNNClassifier", "KNNRegressor"),
    "estimators.sklearn_compat.supervised": ("KNeighborsClassifier", "KNeighborsRegressor"),
    "estimators.sklearn_compat.unsupervised": ("KNeighborsTransformer", "NearestNeighbors"),
    "index.neighbor_index": ("NeighborIndex",),
}

if not TYPE_CHECKING:  # A type checker would accept any name of a module that has `__getattr__`.

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
