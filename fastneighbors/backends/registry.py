"""The available backends: resolving the `backend` parameter, and saving and loading backends by name."""

from dataclasses import dataclass
from typing import Any

from fastneighbors.backends.approximate.base import ApproximateSearcher
from fastneighbors.backends.auto.fallback import FallbackSearcher, KDTreeWithFallback
from fastneighbors.backends.auto.selection import AutoBackend
from fastneighbors.backends.base import Backend, Searcher
from fastneighbors.backends.brute.searcher import Brute, BruteSearcher
from fastneighbors.backends.common.stored_rows import StoredRows
from fastneighbors.backends.graph.hnsw import HNSW
from fastneighbors.backends.graph.settings import Graph
from fastneighbors.backends.ivf.searcher import IVF
from fastneighbors.backends.kdtree.searcher import KDTree, KDTreeSearcher
from fastneighbors.core.data.table import Table
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.parameters import is_float, is_integer, raise_invalid_parameter
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.transforms import RowLayout

__all__ = [
    "APPROXIMATE_BACKENDS",
    "BACKENDS",
    "HNSW",
    "IVF",
    "BackendChoice",
    "Brute",
    "Graph",
    "KDTree",
    "deserialize_backend",
    "deserialize_brute_searcher",
    "deserialize_tree_searcher",
    "get_stored_rows",
    "rebuild_exact_searcher",
    "resolve_backend",
    "resolve_query_recall",
    "serialize_backend",
]

type BackendChoice = str | Brute | KDTree | Graph | HNSW | IVF

# The classes by the name that users pass and that files store.
EXACT_BACKENDS: dict[str, type[Brute | KDTree]] = {"brute": Brute, "kdtree": KDTree}
APPROXIMATE_BACKENDS: dict[str, type[Graph | HNSW | IVF]] = {"graph": Graph, "hnsw": HNSW, "ivf": IVF}
BACKENDS: dict[str, type[Brute | KDTree | Graph | HNSW | IVF]] = {**EXACT_BACKENDS, **APPROXIMATE_BACKENDS}

_DEFAULT_RECALL = 0.95
_MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class RecallTargetBackend:
    """Adapts an approximate backend to the `Backend` protocol, by supplying its recall target and seed."""

    settings: Graph | HNSW | IVF
    recall: float
    seed: int

    def build_searcher(self, table: Table, distance_kernel: DistanceKernel, job: Job) -> Searcher:
        return self.settings.build_searcher(table, distance_kernel, job, self.recall, self.seed)


def resolve_backend(backend: BackendChoice, recall: float | None, seed: int) -> Backend:
    """Validate the user's `backend` and `recall`, and return the `Backend` that they describe."""
    _check_recall(recall)
    if isinstance(backend, str) and backend == "auto":
        return AutoBackend(seed=seed, recall=float(recall or 1))
    settings = BACKENDS[backend]() if isinstance(backend, str) and backend in BACKENDS else backend
    if isinstance(settings, Brute | KDTree):
        return settings
    if not isinstance(settings, Graph | HNSW | IVF):
        raise_invalid_parameter(
            "backend",
            backend,
            "'auto', 'brute', 'kdtree', 'graph', 'hnsw', 'ivf', Brute(), KDTree(), Graph(), HNSW() or IVF()",
        )
    _check_width_is_free(settings, recall)
    return RecallTargetBackend(settings=settings, recall=float(recall or _DEFAULT_RECALL), seed=seed)


def resolve_query_recall(backend: Backend, recall: float | None) -> float:
    """Validate the `recall` of one query call, and return it in the form of `SearchRequest.recall`."""
    if recall is None:
        return 0.0
    _check_recall(recall)
    if isinstance(backend, RecallTargetBackend):
        _check_width_is_free(backend.settings, recall)
    return float(recall)


def _check_recall(recall: float | None) -> None:
    if recall is not None and not ((is_float(recall) or is_integer(recall)) and 0 < recall <= 1):
        raise_invalid_parameter("recall", recall, "None, or a number above 0 and at most 1")


def _check_width_is_free(settings: Graph | HNSW | IVF, recall: float | None) -> None:
    if settings.search_width and recall is not None:
        raise ValueError(
            f"backend={settings} fixes the search width (ef or n_probes), so it cannot be calibrated for "
            f"recall={recall}. Give only one of them."
        )


def serialize_backend(backend: Backend) -> dict[str, Any]:
    if isinstance(backend, AutoBackend):
        return {"settings": None, "recall": backend.recall, "seed": backend.seed}
    if isinstance(backend, RecallTargetBackend):
        return {"settings": backend.settings, "recall": backend.recall, "seed": backend.seed}
    return {"settings": backend}


def deserialize_backend(reader: FieldReader) -> Backend:
    settings = reader["settings"].read_value(Brute | KDTree | Graph | HNSW | IVF | None)
    if isinstance(settings, Brute | KDTree):
        return settings
    recall = reader["recall"].read_float(0, 1)
    seed = reader["seed"].read_int(0, _MAX_SEED)
    if settings is None:
        return AutoBackend(seed=seed, recall=recall)
    return RecallTargetBackend(settings=settings, recall=recall, seed=seed)


def get_stored_rows(searcher: Searcher) -> StoredRows | None:
    """Return the rows of a searcher, or None for a KD-tree, whose rows are part of its structure."""
    return searcher.rows if isinstance(searcher, BruteSearcher | ApproximateSearcher) else None


def deserialize_brute_searcher(
    reader: FieldReader, distance_kernel: DistanceKernel, rows: StoredRows
) -> Searcher:
    """Read the result of a brute-force searcher's `serialize_structure`."""
    return BruteSearcher.deserialize_structure(reader, distance_kernel, rows)


def deserialize_tree_searcher(
    reader: FieldReader, backend: Backend, distance_kernel: DistanceKernel, n_rows: int, layout: RowLayout
) -> Searcher:
    """Read the result of `serialize_structure` for a KD-tree that `backend` had built."""
    tree = KDTreeSearcher.deserialize_structure(reader, distance_kernel, n_rows, layout)
    return tree if isinstance(backend, KDTree) else FallbackSearcher.wrap_tree(tree)


def rebuild_exact_searcher(
    name: str, backend: Backend, distance_kernel: DistanceKernel, table: Table, job: Job
) -> Searcher:
    """Build the exact searcher called `name` that `backend` had built, without selecting one again."""
    if isinstance(backend, AutoBackend) and name == "kdtree":
        backend = KDTreeWithFallback()
    elif not isinstance(backend, KDTree):  # A KDTree is kept for its leaf_size.
        backend = EXACT_BACKENDS[name]()
    return backend.build_searcher(table, distance_kernel, job)
