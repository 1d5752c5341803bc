"""What the graph backends share: building a searcher from linked rows, and reading one from a file."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from fastneighbors.backends.approximate.base import check_distance_kernel
from fastneighbors.backends.approximate.calibration import draw_calibration_rows
from fastneighbors.backends.common.duplicates import read_deduplicated_rows
from fastneighbors.backends.common.stored_rows import StoredRows
from fastneighbors.backends.graph.int4_quantizer import Int4Quantizer
from fastneighbors.backends.graph.layered_graph import LayeredGraph, deserialize_graph
from fastneighbors.backends.graph.scalar_quantizer import (
    MAX_GRAPH_COLUMNS,
    MAX_ROW_CODE,
    ScalarQuantizer,
    fit_scalar_quantizer,
)
from fastneighbors.backends.graph.searcher import GraphSearcher, LinkRequest
from fastneighbors.core.data.table import MAX_SQUARABLE, Table
from fastneighbors.core.data.validation import MAX_ROWS
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.traits import get_traits


class GraphBackend(ABC):
    """The base class of the graph backends' settings. They differ only in how they link rows."""

    name: ClassVar[str]
    linking_progress: ClassVar[float]  # the typical fraction of the build time that `link_rows` takes
    ef: int | None

    @property
    @abstractmethod
    def max_degree(self) -> int:
        """The number of links of a node in the bottom layer. The upper layers have half as many."""

    @abstractmethod
    def link_rows(self, request: LinkRequest, job: Job) -> LayeredGraph:
        """Return a new graph of the old and the new rows, and advance `job` by `request.progress`."""

    @property
    def search_width(self) -> int:
        """The fixed `ef`, or 0 if the index chooses it."""
        return min(int(self.ef or 0), MAX_ROWS)

    def build_searcher(
        self, table: Table, distance_kernel: DistanceKernel, job: Job, recall: float, seed: int
    ) -> GraphSearcher:
        """Build a searcher of `table`. This is for `NeighborIndex`, and is not public."""
        check_distance_kernel(distance_kernel, self.name)
        if table.n_columns > MAX_GRAPH_COLUMNS:
            raise ValueError(
                f"backend={self.name!r} takes at most {MAX_GRAPH_COLUMNS:,} columns, "
                f"but X has {table.n_columns:,}."
            )
        rows, distinct_ids, next_duplicate = read_deduplicated_rows(table, job)
        quantizer = fit_scalar_quantizer(distance_kernel, rows, distinct_ids)
        calibration_rows = draw_calibration_rows(distinct_ids, seed)
        request = LinkRequest(
            distance_kernel,
            quantizer,
            None,
            rows,
            distinct_ids,
            calibration_rows,
            seed,
            self.linking_progress,
        )
        graph = self.link_rows(request, job)
        return GraphSearcher(
            distance_kernel=distance_kernel,
            n_rows=len(rows),
            rows=rows,
            next_duplicate=next_duplicate,
            n_fitted=len(rows),
            seed=seed,
            recall=recall,
            fixed_width=self.search_width,
            calibration_rows=calibration_rows,
            settings=self,
            quantizer=quantizer,
            graph=graph,
            codes=quantizer.encode_rows(rows, graph.row_ids, job),
        ).with_calibration(job)

    @classmethod
    def deserialize_searcher(
        cls,
        reader: FieldReader,
        structure_reader: FieldReader | None,
        distance_kernel: DistanceKernel,
        rows: StoredRows,
        job: Job,
    ) -> GraphSearcher:
        """Read a searcher from a file. This is for `NeighborIndex.load`, and is not public."""
        check_distance_kernel(distance_kernel, cls.name)
        fields, row_ids = GraphSearcher.deserialize_shared_fields(reader, distance_kernel, rows)
        settings = reader["backend"].read_value(cls)
        quantizer = _deserialize_quantizer(reader["grid"], rows.shape[1])
        int4_quantizer = None
        if "int4" in reader.raw:
            int4_quantizer = Int4Quantizer.deserialize_state(
                reader["int4"],
                quantizer.code_length,
                get_traits(distance_kernel).is_translation_invariant,
            )
        graph = deserialize_graph(reader["layers"], row_ids, settings.max_degree)
        int4_codes = None
        if structure_reader is None:
            codes = quantizer.encode_rows(rows, row_ids, job)
            if int4_quantizer:
                int4_codes = int4_quantizer.encode_rows(codes, job)
        else:
            codes = structure_reader["codes"].read_array((len(row_ids), quantizer.code_length), np.int8)
            structure_reader["codes"].check_range(codes, -MAX_ROW_CODE, MAX_ROW_CODE)
            if int4_quantizer:  # Their distances are clipped, so any bytes are safe.
                int4_shape = len(row_ids), int4_quantizer.code_length
                int4_codes = structure_reader["int4_codes"].read_array(int4_shape, np.int8)
        return GraphSearcher(
            **fields,
            settings=settings,
            quantizer=quantizer,
            graph=graph,
            codes=codes,
            int4_quantizer=int4_quantizer,
            int4_codes=int4_codes,
        ).deserialize_profiles(reader, job)


def _deserialize_quantizer(reader: FieldReader, n_columns: int) -> ScalarQuantizer:
    columns = reader["columns"].read_increasing_ints(0, n_columns - 1)
    reader["columns"].check_condition(
        0 < len(columns) <= MAX_GRAPH_COLUMNS, f"list 1 to {MAX_GRAPH_COLUMNS} columns"
    )
    return ScalarQuantizer(
        columns=columns,
        center=reader["centre"].read_floats(columns.shape, -MAX_SQUARABLE, MAX_SQUARABLE),
        scale=reader["scale"].read_float(0),
    )
