"""Chooses the shortest 4-bit codes that preserve the order of near neighbors, if there are any."""

import numpy as np

from fastneighbors.backends.graph.int4_quantizer import (
    CODE_LENGTHS,
    Int4Quantizer,
    count_axes,
    estimate_int4_distance,
)
from fastneighbors.backends.partitioning.projection import fit_axes, pack_axes
from fastneighbors.core.arrays import Array, sample_evenly
from fastneighbors.core.jit.decorators import kernel
from fastneighbors.core.parallel.pool import Job

N_SAMPLE_QUERIES = 200
N_SAMPLE_NEIGHBORS = 48

_MIN_NODES = 4096  # The byte codes of fewer nodes stay in the CPU cache.
_MIN_BYTE_LENGTH = 160  # Up to two cache lines, a node's cost hardly depends on its code.
_MAX_LENGTH_RATIO = 0.65  # to the byte codes
_SAMPLE_ROWS = 4096

# Codes suffice if, on average, they rank _MIN_RECALL of the first _TRUE_RANKS among the first _BEAM_RANKS.
_TRUE_RANKS = 10
_BEAM_RANKS = 14
_MIN_RECALL = 0.95


def is_compressible(byte_codes: Array) -> bool:
    """Return whether int8[node, byte code length] is large enough to gain from compression."""
    return len(byte_codes) >= _MIN_NODES and byte_codes.shape[1] >= _MIN_BYTE_LENGTH


def fit_int4_quantizer(
    byte_codes: Array, is_euclidean: bool, query_codes: Array, neighbor_nodes: Array, job: Job
) -> Int4Quantizer | None:
    """Return None if all 4-bit codes are too inaccurate, as for tight clusters or very many dimensions.

    `query_codes` is int16[query, byte code length], and `neighbor_nodes` is int32[query, N_SAMPLE_NEIGHBORS],
    in order of distance.
    """
    n_nodes, byte_length = byte_codes.shape
    points = byte_codes[sample_evenly(n_nodes, _SAMPLE_ROWS)]
    mean = np.rint(points.mean(axis=0)).astype(np.int16)
    neighbor_codes = byte_codes[neighbor_nodes.ravel()]
    for code_length in CODE_LENGTHS:
        if code_length > _MAX_LENGTH_RATIO * byte_length:
            break
        panels = pack_axes(fit_axes(points - mean, count_axes(code_length), job))
        quantizer = Int4Quantizer(mean=mean, panels=panels, is_euclidean=is_euclidean)
        if _measure_recall(quantizer, query_codes, neighbor_codes, job) >= _MIN_RECALL:
            return quantizer
    return None


def _measure_recall(quantizer: Int4Quantizer, query_codes: Array, neighbor_codes: Array, job: Job) -> float:
    int4_queries = quantizer.allocate_query_codes(len(query_codes))
    quantizer.encode_queries(query_codes, int4_queries)
    distances = np.empty((len(query_codes), N_SAMPLE_NEIGHBORS), np.int64)
    estimate_distances(quantizer.encode_rows(neighbor_codes, job), int4_queries, distances)
    # A tie counts against the codes.
    ranks = (distances[:, None, :] <= distances[:, :_TRUE_RANKS, None]).sum(axis=2)
    return float((ranks <= _BEAM_RANKS).mean())


@kernel
def estimate_distances(codes: Array, query_codes: Array, distances: Array) -> None:
    """Fill int64[query, n]. `codes` has n consecutive rows for each query."""
    for query in range(len(distances)):
        for rank in range(distances.shape[1]):
            row = query * distances.shape[1] + rank
            distances[query, rank] = estimate_int4_distance(codes, row, query_codes[query])
