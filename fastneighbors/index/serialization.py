"""Conversion of a dense index's metric and snapshot to and from file state.

Exact results do not depend on how the rows are arranged, so an exact index needs only its live rows, from
which it is rebuilt on loading. An approximate searcher also stores its own state, so that its results stay
the same. A mappable file adds the main searcher's *structure*: the arrays that loading would compute.
"""

from dataclasses import asdict
from typing import Any

import numpy as np

from fastneighbors.backends.base import EMPTY_INDICES, Searcher
from fastneighbors.backends.common.stored_rows import StoredRows, read_stored_values, store_rows
from fastneighbors.backends.registry import (
    APPROXIMATE_BACKENDS,
    BACKENDS,
    deserialize_backend,
    deserialize_brute_searcher,
    deserialize_tree_searcher,
    get_stored_rows,
    rebuild_exact_searcher,
    serialize_backend,
)
from fastneighbors.core.arrays import Array, make_chunks
from fastneighbors.core.data.gathered_rows import GatheredRows
from fastneighbors.core.data.table import MAX_SQUARABLE, Table, wrap_rows
from fastneighbors.core.data.validation import MAX_ROWS
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.serialization.json_codec import Codec
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.index.ids.serialization import deserialize_ids, serialize_ids
from fastneighbors.index.snapshot import Snapshot, make_empty_snapshot, restore_snapshot
from fastneighbors.metrics.metric import DISTANCE_KERNELS, Metric, make_metric
from fastneighbors.metrics.transforms import (
    ColumnScaling,
    RowLayout,
    RowTransforms,
    detach_transforms,
    get_scaling,
    is_decodable,
)
from fastneighbors.metrics.whitening import MAX_WHITENING_COLUMNS, Whitening, make_padded_whitening

_VALUES_PER_CHUNK = 1 << 17
_MAX_SCALE_EXPONENT = 1074  # The smallest positive float64 is 2**-1074.


def _make_codec(backend_class: type) -> Codec:
    """Return a codec that stores the fields of a backend. They are public, so their names are stable."""
    return Codec(lambda backend: [asdict(backend)], lambda fields: backend_class(**fields))


# For `save_model` and `load_model`, wherever a file can hold a backend's settings.
BACKEND_CODECS = {f"fastneighbors.{cls.__name__}": _make_codec(cls) for cls in BACKENDS.values()}


def serialize_metric(metric: Metric) -> dict[str, Any]:
    return {
        "name": metric.name,
        "p": metric.p,
        "whitening": serialize_whitening(metric.whitening),
        "doublings": metric.scale_exponent,
    }


def deserialize_metric(reader: FieldReader, n_columns: int) -> Metric:
    """Read the metric of rows of `n_columns`."""
    name = reader["name"].read_choice(DISTANCE_KERNELS)
    whitening = reader["whitening"].read_optional(deserialize_whitening, n_columns)
    reader.check_condition(name != "haversine" or n_columns == 2, "have two columns")
    p = reader["p"].read_optional(FieldReader.read_float, 0, np.inf)
    scale_exponent = reader["doublings"].read_int(0, _MAX_SCALE_EXPONENT)
    return make_metric(name, p, whitening, scale_exponent)


def serialize_whitening(whitening: Whitening | None) -> dict[str, Any] | None:
    if whitening is None:
        return None
    return {"centre": whitening.center, "axes": whitening.matrix[:, : whitening.n_columns]}


def deserialize_whitening(reader: FieldReader, n_columns: int) -> Whitening:
    axes = reader["axes"].read_floats((n_columns, None))
    reader["axes"].check_condition(
        0 < axes.shape[1] <= n_columns <= MAX_WHITENING_COLUMNS, "have at most one axis per column"
    )
    return make_padded_whitening(reader["centre"].read_floats((n_columns,)), axes)


def serialize_snapshot(
    snapshot: Snapshot, metric: Metric, is_mappable: bool, job: Job, source: Table | None = None
) -> dict[str, Any]:
    """See `DenseIndex.serialize_state`."""
    if is_mappable or snapshot.backend_name in APPROXIMATE_BACKENDS:
        snapshot = snapshot.compact(job)
    positions = snapshot.get_live_positions()
    approximate_state = snapshot.main_searcher.serialize_state() if len(positions) else None
    structure = snapshot.main_searcher.serialize_structure() if len(positions) and is_mappable else None
    rows: StoredRows | None
    if (main_state := approximate_state or structure) is None:
        rows = store_rows(snapshot.gather_input_rows(positions), job)
    else:
        rows = get_stored_rows(snapshot.main_searcher)
        later_rows = snapshot.gather_input_rows(positions[snapshot.main_searcher.n_rows :])
        main_state["later_rows"] = store_rows(later_rows, job).values
        main_state["n_unindexed"] = snapshot.write_buffer.n_rows
    if rows is not None and structure is not None:
        structure["transformed_rows"] = rows.transformed
    if rows is not None and source is not None:
        input_table = snapshot.layout.get_input_table(metric.transform_table(source))
        chunks = make_chunks(len(rows), _VALUES_PER_CHUNK // input_table.n_columns)
        if all(np.array_equal(input_table.read_rows(chunk), rows.values[chunk]) for chunk in chunks):
            rows = None
    return {
        "backend": serialize_backend(snapshot.backend),
        "in_use": snapshot.backend_name,
        "n_rows": len(positions),
        "rows": None if rows is None else rows.values,
        **_serialize_layout(snapshot.layout, metric),
        **serialize_ids(snapshot.ids.select_positions(positions)),
        "approximate": approximate_state,
        "structure": structure,
    }


def deserialize_snapshot(
    reader: FieldReader, metric: Metric, n_columns: int, job: Job, source: Table | None = None
) -> Snapshot:
    """`n_columns` is the width of the metric's input. `source` is as for `DenseIndex.serialize_state`."""
    backend = deserialize_backend(reader["backend"])
    backend_name = reader["in_use"].read_choice(BACKENDS)
    distance_kernel = metric.distance_kernel
    layout = _deserialize_layout(reader, metric, n_columns)
    structure = reader["structure"] if reader.version > 1 and reader["structure"].raw is not None else None
    values = None if reader["rows"].raw is None else _read_rows(reader["rows"], layout)
    if values is not None and not len(values):
        return make_empty_snapshot(backend, distance_kernel, backend_name, layout, deserialize_ids(reader, 0))

    is_approximate = backend_name in APPROXIMATE_BACKENDS
    later_rows = np.empty((0, layout.n_input_columns), np.float32)
    n_buffered = 0
    if (main_reader := reader["approximate"] if is_approximate else structure) is not None:
        later_rows = _read_rows(main_reader["later_rows"], layout)
        n_buffered = main_reader["n_unindexed"].read_int(0, len(later_rows))
    if values is None:
        n_main_rows = reader["n_rows"].read_int(len(later_rows) + 1, MAX_ROWS) - len(later_rows)
        if source is not None:
            values = _compute_rows(reader, metric.transform_table(source), layout, job)[:n_main_rows]
    elif reader.version == 1:
        layout = layout._replace(input_dtype=np.result_type(values, later_rows, np.float32))

    main: Searcher
    if values is None:
        reader.check_condition(structure is not None and backend_name == "kdtree", "have rows")
        main = deserialize_tree_searcher(reader["structure"], backend, distance_kernel, n_main_rows, layout)
    elif is_approximate:
        rows = _restore_rows(values, layout, structure, job)
        backend_class = APPROXIMATE_BACKENDS[backend_name]
        main = backend_class.deserialize_searcher(
            reader["approximate"], structure, distance_kernel, rows, job
        )
    elif structure is not None:
        rows = _restore_rows(values, layout, structure, job)
        main = deserialize_brute_searcher(structure, distance_kernel, rows)
    else:
        main = rebuild_exact_searcher(backend_name, backend, distance_kernel, layout.wrap_rows(values), job)

    n_rows = main.n_rows + len(later_rows)
    removed_positions: Array = EMPTY_INDICES
    if reader.version > 1:
        reader["n_rows"].read_int(n_rows, n_rows)
    elif is_approximate:  # Later versions store no removed rows.
        removed_reader = reader["approximate"]["removed"]
        removed_positions = removed_reader.read_increasing_ints(0, n_rows - 1)
        removed_reader.check_condition(len(removed_positions) < n_rows, "leave at least one row")
    return restore_snapshot(
        main,
        backend,
        layout=layout,
        later_rows=later_rows,
        n_buffered=n_buffered,
        removed_positions=removed_positions,
        ids=deserialize_ids(reader, n_rows),
        job=job.without_progress(),
    )


def _serialize_layout(layout: RowLayout, metric: Metric) -> dict[str, Any]:
    return {
        "dtype": layout.input_dtype.name,
        "scaling": get_scaling(layout.transforms),
        "is_transformed": not metric.has_input_rows(layout),
    }


def _deserialize_layout(reader: FieldReader, metric: Metric, n_columns: int) -> RowLayout:
    """For a version 1 file, the caller must replace the input dtype by that of the rows."""
    layout = RowLayout(n_columns, np.dtype(np.float64), metric.make_transforms(n_columns))
    if reader.version == 1 or reader["is_transformed"].read_bool():
        layout = layout._replace(n_input_columns=layout.n_columns, transforms=())
    if reader.version == 1:
        return layout
    scaling = reader["scaling"].read_optional(FieldReader.read_floats, (layout.n_input_columns, 2))
    transforms: RowTransforms = () if scaling is None else (ColumnScaling(len(scaling), scaling),)
    return layout._replace(
        input_dtype=np.dtype(reader["dtype"].read_choice(["float32", "float64"])),
        transforms=transforms + layout.transforms,
    )


def _read_rows(reader: FieldReader, layout: RowLayout) -> Array:
    return read_stored_values(reader, (None, layout.n_input_columns), layout.input_dtype)


def _compute_rows(reader: FieldReader, table: Table, layout: RowLayout, job: Job) -> Array:
    """Return the input rows that a file omits, because they are those of `table`."""
    input_table, transforms = detach_transforms(table, len(layout.transforms))
    reader.check_condition(len(transforms) == len(layout.transforms), "match the model's preprocessing")
    # The wrapper hides any remaining transform, which `store_rows` would detach, and rejects NaN.
    rows = GatheredRows(
        starts=[0],
        read=lambda _, row_indices: input_table.read_rows(row_indices),
        positions=np.arange(len(table)),
        n_columns=layout.n_input_columns,
        dtype=layout.input_dtype,
    )
    return store_rows(wrap_rows(rows), job).values


def _restore_rows(values: Array, layout: RowLayout, structure: FieldReader | None, job: Job) -> StoredRows:
    if is_decodable(layout.transforms):
        return StoredRows(values, layout)
    if structure is None:
        return StoredRows(values, layout, layout.wrap_rows(values).copy_matrix(job))
    shape = len(values), layout.n_columns
    return StoredRows(
        values, layout, structure["transformed_rows"].read_floats(shape, -MAX_SQUARABLE, MAX_SQUARABLE)
    )
