"""The graph backend that this package builds in bulk."""

from dataclasses import dataclass
from typing import ClassVar

from fastneighbors.backends.graph.backend import GraphBackend
from fastneighbors.backends.graph.bulk_build import GraphBuilder
from fastneighbors.backends.graph.layered_graph import LayeredGraph
from fastneighbors.backends.graph.searcher import LinkRequest
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.parameters import check_count, raise_invalid_parameter

_MIN_DEGREE = 4
_MAX_DEGREE = 256
_MAX_FANOUT = 32


@dataclass(frozen=True)
class Graph(GraphBackend):
    """Settings of the graph backend that is built in bulk, with no other library.

    The build divides the rows into small overlapping partitions, takes the near pairs within each as
    candidate links, and prunes them. The graph does not depend on the number of threads.

    Parameters
    ----------
    degree : int, default=32
        Largest number of links of a node in the bottom layer, from 4 to 256. The upper layers have half as
        many.
    fanout : int, default=6
        Number of top-level partitions that each row joins, from 1 to 32. More give a better graph, and the
        build takes proportionally longer.
    ef : int or None, default=None
        Number of candidates that every query keeps. None lets the index choose it for each query, so as to
        reach the target recall.

    Attributes
    ----------
    degree : int
        The parameter.
    fanout : int
        The parameter.
    ef : int or None
        The parameter.

    References
    ----------
    .. [1] PiPNN, arXiv:2602.21247.

    Examples
    --------
    >>> import numpy as np
    >>> from fastneighbors import Graph, NeighborIndex
    >>> X = np.random.default_rng(0).random((1000, 8))
    >>> NeighborIndex(X, backend=Graph(degree=16, ef=50)).query(X[:2], k=1)[1].tolist()
    [[0], [1]]
    """

    name: ClassVar[str] = "graph"
    linking_progress: ClassVar[float] = 0.6
    degree: int = 32
    fanout: int = 6
    ef: int | None = None

    def __post_init__(self) -> None:
        if check_count("degree", self.degree, _MIN_DEGREE) > _MAX_DEGREE:
            raise_invalid_parameter("degree", self.degree, f"at most {_MAX_DEGREE}")
        if check_count("fanout", self.fanout) > _MAX_FANOUT:
            raise_invalid_parameter("fanout", self.fanout, f"at most {_MAX_FANOUT}")
        if self.ef is not None:
            check_count("ef", self.ef)

    @property
    def max_degree(self) -> int:
        """The number of links of a node in the bottom layer."""
        return int(self.degree)

    def link_rows(self, request: LinkRequest, job: Job) -> LayeredGraph:
        """Link rows into a graph. This is for `NeighborIndex`, and is not public."""
        return GraphBuilder(request, self.max_degree, int(self.fanout), job).build_graph()
