"""Has hnswlib build or extend a graph, and converts between its state and `LayeredGraph`.

hnswlib gets only distinct, finite rows of moderate magnitude, in short batches, and never searches. The
layout of its `__getstate__` is not a public interface, so pyproject.toml bounds its version. A node's record
there is, in 32-bit words: the degree, 2 M links, the point, and a 64-bit label.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from fastneighbors.backends.graph.layered_graph import LayeredGraph
from fastneighbors.core.arrays import Array, allocate_aligned_zeros, make_chunks
from fastneighbors.core.memory import check_memory_request
from fastneighbors.core.parallel.pool import Job

_WORK_PER_BATCH = 1 << 25  # rows x columns x ef_construction for each thread: about a third of a second
_OVERHEAD_COLUMNS = 64
_MIN_BATCH_ROWS = 8
_NODES_PER_CHUNK = 1 << 14
_PEAK_GRAPH_COPIES = 2  # hnswlib's, and the one that `__getstate__` returns
_DEGREE_MASK = 0xFFFF
_LABEL_WORD = -2

type PointReader = Callable[[Array], Array]  # from row ids to the float32 points that the graph is built on


def import_hnswlib() -> ModuleType:
    try:
        import hnswlib
    except ImportError as error:
        raise ImportError(
            "The 'hnsw' backend needs hnswlib, which the extra 'hnsw' installs: pip install '.[hnsw]'. "
            "The 'ivf' backend works without it."
        ) from error
    return hnswlib


def insert_rows(
    graph: LayeredGraph | None,
    new_ids: Array,
    read_points: PointReader,
    space: str,
    M: int,
    ef_construction: int,
    seed: int,
    job: Job,
    progress: float = 1.0,
) -> LayeredGraph:
    """Return a graph of the rows of `graph`, if any, and of `new_ids`. Advance `job` by `progress`."""
    n_old_nodes = 0 if graph is None else len(graph.row_ids)
    n_nodes = n_old_nodes + len(new_ids)
    n_columns = read_points(new_ids[:1]).shape[1]
    check_memory_request(
        _PEAK_GRAPH_COPIES * n_nodes * 4 * (2 * M + n_columns),
        f"Building a graph of {n_nodes:,} x {n_columns:,} values with M={M:,}",
        "M, or use backend='ivf'",
    )
    ef_construction = min(ef_construction, n_nodes)  # A larger value has no effect, and can overflow size_t.
    index = import_hnswlib().Index(space, n_columns)
    index.init_index(n_nodes, M, ef_construction, seed + n_old_nodes)
    if graph is not None:
        index = import_hnswlib().Index(params=fill_state(index.__getstate__()[0], graph, read_points))
    rows_per_thread = max(
        _MIN_BATCH_ROWS, _WORK_PER_BATCH // ((n_columns + _OVERHEAD_COLUMNS) * ef_construction)
    )
    for chunk in make_chunks(len(new_ids), job.n_threads * rows_per_thread):
        index.add_items(read_points(new_ids[chunk]), new_ids[chunk], job.n_threads)
        job.advance_progress(progress * (chunk.stop - chunk.start) / len(new_ids))
    state = index.__getstate__()[0]
    del index  # The state is a copy.
    return _read_graph(state)


def _read_graph(state: dict[str, Any]) -> LayeredGraph:
    n_nodes = state["cur_element_count"]
    M = state["M"]
    top_layers = state["element_levels"]
    records = state["data_level0"].view(np.int32).reshape(n_nodes, -1)
    upper_lists = state["link_lists"].view(np.int32).reshape(-1, M + 1)
    list_offsets = np.cumsum(top_layers) - top_layers
    order = np.lexsort((np.arange(n_nodes) != state["enterpoint_node"], -top_layers))
    new_nodes = np.empty(n_nodes, np.int32)
    new_nodes[order] = np.arange(n_nodes)

    def renumber_links(lists: Array, first_node: int) -> Array:
        """Each of `lists` is a degree and then links, which are stale past the degree."""
        is_used = np.arange(lists.shape[1] - 1) < lists[:, :1] & _DEGREE_MASK
        nodes = np.arange(first_node, first_node + len(lists), dtype=np.int32)[:, None]
        return np.where(is_used, new_nodes.take(lists[:, 1:], mode="clip"), nodes)

    layers = [allocate_aligned_zeros((n_nodes, 2 * M), np.int32)]
    for chunk in make_chunks(n_nodes, _NODES_PER_CHUNK):
        layers[0][chunk] = renumber_links(records[order[chunk], : 1 + 2 * M], chunk.start)
    for upper_layer in range(top_layers.max()):
        members = order[: np.count_nonzero(top_layers > upper_layer)]
        layers.append(renumber_links(upper_lists[list_offsets[members] + upper_layer], 0))
    return LayeredGraph.from_layers(records[order, _LABEL_WORD], layers)


def fill_state(state: dict[str, Any], graph: LayeredGraph, read_points: PointReader) -> dict[str, Any]:
    """Return the `state` of an empty hnswlib index, with `graph` put into it."""
    n_nodes = len(graph.row_ids)
    M = state["M"]

    def prepend_degrees(links: Array, first_node: int) -> Array:
        nodes = np.arange(first_node, first_node + len(links))[:, None]
        return np.column_stack([(links != nodes).sum(axis=1), links])

    records = np.zeros((n_nodes, state["size_data_per_element"] // 4), np.int32)
    for chunk in make_chunks(n_nodes, _NODES_PER_CHUNK):
        records[chunk, : 1 + 2 * M] = prepend_degrees(graph.links[chunk], chunk.start)
        records[chunk, 1 + 2 * M : _LABEL_WORD] = read_points(graph.row_ids[chunk]).view(np.int32)
    records[:, _LABEL_WORD] = graph.row_ids
    upper_layers = graph.list_layers()[1:]
    top_layers = state["element_levels"].copy()
    for links in upper_layers:
        top_layers[: len(links)] += 1
    upper_lists = np.empty((len(graph.upper_links), M + 1), np.int32)
    list_offsets = np.cumsum(top_layers) - top_layers
    for upper_layer, links in enumerate(upper_layers):
        upper_lists[list_offsets[: len(links)] + upper_layer] = prepend_degrees(links, 0)
    return state | {
        "cur_element_count": n_nodes,
        "ep_added": True,
        "enterpoint_node": 0,
        "max_level": len(upper_layers),
        "element_levels": top_layers,
        "label_lookup_external": graph.row_ids.astype(np.uint64),
        "label_lookup_internal": np.arange(n_nodes, dtype=np.uint32),
        "data_level0": records.view(np.int8).ravel(),
        "link_lists": upper_lists.view(np.int8).ravel(),
    }
