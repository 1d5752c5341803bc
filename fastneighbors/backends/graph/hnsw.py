"""The graph backend that hnswlib builds: a hierarchical navigable small world (HNSW) graph."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastneighbors.backends.graph.backend import GraphBackend
from fastneighbors.backends.graph.hnswlib_adapter import insert_rows
from fastneighbors.backends.graph.layered_graph import LayeredGraph
from fastneighbors.backends.graph.searcher import LinkRequest
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.parameters import check_count, raise_invalid_parameter
from fastneighbors.metrics.traits import get_traits

_MAX_M = 1000


@dataclass(frozen=True)
class HNSW(GraphBackend):
    """Settings of the graph backend that hnswlib builds.

    Parameters
    ----------
    M : int, default=16
        Number of links of a node in the upper layers, from 2 to 1000. The bottom layer has twice as many.
    ef_construction : int, default=200
        Number of candidates that the build keeps while it links a row. More give a better graph, slowly.
    ef : int or None, default=None
        Number of candidates that every query keeps. None lets the index choose it for each query, so as to
        reach the target recall.

    Attributes
    ----------
    M : int
        The parameter.
    ef_construction : int
        The parameter.
    ef : int or None
        The parameter.

    References
    ----------
    .. [1] Y. Malkov and D. Yashunin, "Efficient and robust approximate nearest neighbor search using
       hierarchical navigable small world graphs", 2018.

    Examples
    --------
    >>> import numpy as np
    >>> from fastneighbors import HNSW, NeighborIndex
    >>> X = np.random.default_rng(0).random((1000, 8))
    >>> NeighborIndex(X, backend=HNSW(M=8, ef=50)).query(X[:2], k=1)[1].tolist()
    [[0], [1]]
    """

    name: ClassVar[str] = "hnsw"
    linking_progress: ClassVar[float] = 0.95
    M: int = 16
    ef_construction: int = 200
    ef: int | None = None

    def __post_init__(self) -> None:
        if check_count("M", self.M, 2) > _MAX_M:
            raise_invalid_parameter("M", self.M, f"at most {_MAX_M}")
        check_count("ef_construction", self.ef_construction)
        if self.ef is not None:
            check_count("ef", self.ef)

    @property
    def max_degree(self) -> int:
        """The number of links of a node in the bottom layer."""
        return 2 * int(self.M)

    def link_rows(self, request: LinkRequest, job: Job) -> LayeredGraph:
        """Link rows into a graph. This is for `NeighborIndex`, and is not public."""
        # hnswlib's inner product graph is much better connected than one of MIPS-transformed rows.
        is_euclidean = get_traits(request.distance_kernel).is_translation_invariant
        # A calibration row that is linked last leaves no hole in the graph when it is hidden.
        order = np.argsort(np.isin(request.new_ids, request.calibration_rows), kind="stable")
        return insert_rows(
            request.graph,
            request.new_ids[order],
            lambda ids: request.quantizer.scale_rows(request.rows[ids], is_centered=is_euclidean),
            "l2" if is_euclidean else "ip",
            int(self.M),
            int(self.ef_construction),
            request.seed,
            job,
            request.progress,
        )
