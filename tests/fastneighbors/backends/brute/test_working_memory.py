"""The working memory of a brute-force search is bounded, whatever the number of threads."""

from unittest.mock import Mock

import numpy as np

from fastneighbors import NeighborIndex
from fastneighbors.backends.brute.scan import QuantizedScan, estimate_bytes_per_query


def test_many_threads_share_the_working_memory(monkeypatch):
    scan = Mock(wraps=QuantizedScan)
    monkeypatch.setattr("fastneighbors.backends.brute.searcher.QuantizedScan", scan)
    X, Q = np.split(np.random.default_rng(0).standard_normal((10_200, 40)), [9000])
    NeighborIndex(X, backend="brute", n_jobs=32).query(Q, 2000)
    query_chunks = [call.args[4] for call in scan.call_args_list]
    max_chunk_size = max(chunk.stop - chunk.start for chunk in query_chunks)
    assert 32 * max_chunk_size * estimate_bytes_per_query(40, 2000) < 120e6
