"""Conversion of trees and out-of-bag results to and from the file format in docs/saving.md.

A file contains no child offsets. It lists the splits of a tree from left to right with their depths, and the
offsets are rebuilt from those, so that no file can make a traversal leave its tree or enter a cycle.

The string keys are part of the file format. Some of them differ from the names of the fields that they store.
"""

from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array, downcast_integers
from fastneighbors.core.data.table import MAX_FINITE, MAX_SQUARABLE, Schema
from fastneighbors.core.data.validation import MAX_ROWS
from fastneighbors.core.jit.decorators import kernel
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.core.serialization.schema import deserialize_schema, serialize_schema
from trees.criteria import CLASSIFICATION_CRITERIA, REGRESSION_CRITERIA
from trees.data.categorical import MAX_CATEGORY_ENCODING
from trees.data.targets import count_classes
from trees.model.bootstrap import IN_BAG, RowSampler
from trees.model.ensemble import Ensemble, EnsembleBuilder
from trees.model.fitted_tree import FittedTree, TreeStats
from trees.model.leaves import ClassLeaves, Leaves, ValueLeaves
from trees.model.nodes import (
    ENCODING_OFFSET_SHIFT,
    FLAG_BITS,
    FLAG_MASK,
    MISSING_GOES_RIGHT,
    SPLIT_BY_CATEGORY_ENCODING,
    SPLIT_BY_CATEGORY_SET,
    allocate_nodes,
    count_child_offset_bits,
    get_split_column,
    link_child,
)
from trees.model.topology import build_topology, find_split_nodes
from trees.prediction.quantiles import Calibration, NoiseModel, QuantileModel

# A criterion that has several names is saved under the first.
_CRITERION_NAMES: dict[Any, str] = {
    criterion: name for name, criterion in reversed((CLASSIFICATION_CRITERIA | REGRESSION_CRITERIA).items())
}
_UNSIGNED_DTYPES = (np.uint8, np.uint16, np.uint32, np.uint64)
_MAX_LEAF_VALUE = 2 * MAX_SQUARABLE  # Rounding can make a mean exceed the largest of its values.
_MAX_PROBABILITY = 1 + 1e-6  # The excess allows for rounding.
_MAX_CORRECTION = 1000 * MAX_SQUARABLE  # A tuned forest's leaf is a small multiple of a residual.
_MAX_TOTAL_LOG_FACTOR = 100  # Over the trees of a noise model, so that their product cannot overflow.
_INVALID_ROOT = -1


class OobState(NamedTuple):
    """The out-of-bag results that a forest stores. A field is None if the forest does not have it."""

    score: Any = None  # `oob_score_`: a float, or whatever the user's scoring function returned.
    curve: Array | None = None  # `oob_curve_`
    scorer_name: str | None = None  # The scikit-learn scorer of `curve`; None for accuracy or R².
    predictions: Array | None = None  # `oob_prediction_`
    probabilities: Array | None = None  # `oob_decision_function_`, if there are few classes.
    leaf_indices: Array | None = None  # [tree, row], which replaces `probabilities` for many classes.


def serialize_ensemble(ensemble: Ensemble) -> dict[str, Any]:
    """Return the file entries of `ensemble`. A sampler that several trees share is stored once."""
    samplers = list(dict.fromkeys(stats.sampler for stats in ensemble.tree_stats))
    return {
        "n_outputs": len(ensemble.leaves),
        "has_gaps": ensemble.has_missing,
        "samplings": [_serialize_sampler(sampler) for sampler in samplers],
        "trees": [
            _serialize_tree(tree, ensemble.child_offset_bits, samplers)
            for tree in map(ensemble.get_tree, range(len(ensemble)))
        ],
    }


def deserialize_ensemble(
    reader: FieldReader, schema: Schema, classes: list[Array] | None, has_corrections: bool = False
) -> Ensemble:
    """Validate and read what `serialize_ensemble` wrote. `classes` is None for a regressor.

    With `has_corrections`, as in a tuned forest, a leaf need not be a mean of targets or of class indicators.
    """
    value_range = (0, _MAX_PROBABILITY) if classes else (-_MAX_LEAF_VALUE, _MAX_LEAF_VALUE)
    if has_corrections:
        value_range = (-_MAX_CORRECTION, _MAX_CORRECTION)
    has_missing = reader["has_gaps"].read_array((schema.n_columns,), np.bool_) != 0
    tree_readers = reader["trees"].read_list(None, 1)
    n_categories = schema.count_categories()
    n_outputs = len(classes) if classes else reader["n_outputs"].read_int(1)
    tree_readers[0]["leaves"].read_list(n_outputs)  # Validates `n_outputs` before it sizes a list.
    n_classes = count_classes(classes, n_outputs)
    samplers = [_deserialize_sampler(item) for item in reader["samplings"].read_list()]
    # The list is reversed so that `pop` releases each tree once the builder has copied it.
    pending = [
        _deserialize_tree(item, n_categories, n_classes, samplers, value_range)
        for item in reversed(tree_readers)
    ]
    table_sizes = {len(tree.category_encodings) for tree in pending if tree.category_encodings is not None}
    reader["trees"].check_condition(len(table_sizes) <= 1, "have category encoding tables of equal size")
    # Without the total, a large first tree would make the builder allocate far more than the file contains.
    n_leaves = sum(len(tree.nodes) for tree in pending)
    builder = EnsembleBuilder(len(pending), count_child_offset_bits(1, schema.n_columns), n_leaves)
    while pending:
        builder.append_tree(pending.pop())
    return builder.build_ensemble(has_missing)


def serialize_oob_state(state: OobState) -> dict[str, Any]:
    """Return the file entries of a forest's out-of-bag results."""
    return {
        "oob_curve": state.curve,
        "oob_prediction": state.predictions,
        "oob_decision_function": state.probabilities,
        "oob_score": state.score,
        "oob_scorer": state.scorer_name,
        "oob_leaf_indices": state.leaf_indices,
    }


def deserialize_oob_state(reader: FieldReader, ensemble: Ensemble) -> OobState:
    """Validate and read what `serialize_oob_state` wrote."""
    leaf_indices: Array | None = None
    scorer_name = None
    if reader.version > 1:
        scorer_name = reader["oob_scorer"].read_optional(FieldReader.read_string)
        leaf_indices = reader["oob_leaf_indices"].read_optional(_deserialize_oob_leaf_indices, ensemble)
    return OobState(
        score=reader["oob_score"].read_value(),
        curve=reader["oob_curve"].read_optional(FieldReader.read_value, np.ndarray),
        scorer_name=scorer_name,
        predictions=reader["oob_prediction"].read_optional(FieldReader.read_value, np.ndarray),
        probabilities=reader["oob_decision_function"].read_optional(FieldReader.read_value, np.ndarray),
        leaf_indices=leaf_indices,
    )


def _deserialize_oob_leaf_indices(reader: FieldReader, ensemble: Ensemble) -> Array:
    reader.check_condition(isinstance(ensemble.leaves[0], ClassLeaves), "be null for a regressor")
    leaf_indices = reader.read_array((len(ensemble), None), np.int8, np.int16, np.int32, *_UNSIGNED_DTYPES)
    for tree_leaf_indices, n_leaves in zip(leaf_indices, np.diff(ensemble.starts), strict=True):
        reader.check_range(tree_leaf_indices, IN_BAG, n_leaves - 1)
    return leaf_indices


def serialize_quantile_model(model: QuantileModel) -> dict[str, Any]:
    """Return the file entries of a regression forest's quantile model."""
    noise_model = model.noise_model
    return {
        "calibrations": model.calibrations and [_serialize_calibration(item) for item in model.calibrations],
        "noise_model": noise_model
        and {"columns": serialize_schema(noise_model.schema), **serialize_ensemble(noise_model.ensemble)},
        "has_monotonic_quantiles": model.is_monotonic,
    }


def deserialize_quantile_model(reader: FieldReader, schema: Schema, ensemble: Ensemble) -> QuantileModel:
    """Validate and read what `serialize_quantile_model` wrote."""
    n_outputs = len(ensemble.leaves)
    calibration_readers = reader["calibrations"].read_optional(FieldReader.read_list, n_outputs)
    model = QuantileModel([_deserialize_calibration(item) for item in calibration_readers or ()] or None)
    if reader.version == 1:
        return model
    is_monotonic = reader["has_monotonic_quantiles"].read_bool()
    reader["has_monotonic_quantiles"].check_condition(n_outputs == 1 or not is_monotonic, "be false")
    noise_model = reader["noise_model"].read_optional(_deserialize_noise_model, schema, n_outputs)
    return model._replace(noise_model=noise_model, is_monotonic=is_monotonic)


def _deserialize_noise_model(reader: FieldReader, forest_schema: Schema, n_outputs: int) -> NoiseModel:
    schema = deserialize_schema(reader["columns"])
    reader["columns"].check_condition(schema.n_columns == forest_schema.n_columns, "be those of the forest")
    reader["n_outputs"].read_int(n_outputs, n_outputs)
    ensemble = deserialize_ensemble(reader, schema, None)
    max_log_factor = _MAX_TOTAL_LOG_FACTOR / len(ensemble)
    for leaves in ensemble.leaves:
        reader["trees"].check_range(leaves.get_values(), -max_log_factor, max_log_factor)
    return NoiseModel(schema=schema, ensemble=ensemble)


def _serialize_calibration(calibration: Calibration) -> dict[str, Any]:
    return {
        "scores": calibration.normal_scores,
        "usual_spread": calibration.pooled_std,
        "reach": calibration.tail_score,
        "lowest": calibration.min_target,
        "highest": calibration.max_target,
    }


def _deserialize_calibration(reader: FieldReader) -> Calibration:
    normal_scores = reader["scores"].read_floats((None,), -np.inf, np.inf)
    reader["scores"].check_condition(len(normal_scores) > 0, "not be empty")
    return Calibration(
        normal_scores=normal_scores,
        pooled_std=reader["usual_spread"].read_float(),
        tail_score=reader["reach"].read_float(),
        min_target=reader["lowest"].read_float(),
        max_target=reader["highest"].read_float(),
    )


def _serialize_sampler(sampler: RowSampler) -> dict[str, Any]:
    return {
        "n_rows": sampler.n_rows,
        "n_draws": int(sampler.n_bootstrap_samples),
        "weights": sampler.weights,
        "is_rebalanced": sampler.is_rebalanced,
        "marks": sampler.row_hashes,
        "has_holdout": sampler.has_holdout,
        "groups": None if sampler.groups is None else downcast_integers(sampler.groups),
    }


def _deserialize_sampler(reader: FieldReader) -> RowSampler:
    n_rows = reader["n_rows"].read_int(1, MAX_ROWS)
    weights = reader["weights"].read_optional(FieldReader.read_floats, (n_rows,), 0, MAX_SQUARABLE)
    reader["weights"].check_condition(weights is None or weights.any(), "not all be 0")
    row_hashes = reader["marks"].read_optional(FieldReader.read_array, (n_rows,), np.uint32)
    groups = reader["groups"].read_optional(_deserialize_groups, n_rows) if reader.version > 1 else None
    return RowSampler(
        n_rows=n_rows,
        n_bootstrap_samples=reader["n_draws"].read_int(0, MAX_ROWS),
        weights=weights,
        is_rebalanced=reader["is_rebalanced"].read_bool(),
        row_hashes=row_hashes,
        has_holdout=reader.version > 1 and reader["has_holdout"].read_bool(),
        groups=groups,
    ).drop_unused_weights()


def _deserialize_groups(reader: FieldReader, n_rows: int) -> Array:
    groups = reader.read_ints((n_rows,), 0, n_rows - 1, np.uint32)
    reader.check_condition(np.bincount(groups).all(), "be consecutive codes")
    return groups


def _serialize_tree(tree: FittedTree, child_offset_bits: int, samplers: list[RowSampler]) -> dict[str, Any]:
    payloads, headers = tree.nodes[:-1].T
    stats = tree.stats
    topology = build_topology(tree.nodes, tree.root, child_offset_bits)
    return {
        "depths": downcast_integers(topology.depths[find_split_nodes(topology)]),
        "columns": downcast_integers(get_split_column(headers, child_offset_bits)),
        "flags": (headers & FLAG_MASK).astype(np.uint8),
        "words": payloads,
        "scores": tree.category_encodings,
        "leaves": [_serialize_leaves(leaves) for leaves in tree.leaves],
        "seed": stats.seed,
        "criterion": _CRITERION_NAMES[stats.criterion],
        "column_gains": stats.column_gains,
        "column_credits": stats.column_oob_gains,
        "blurred_column": int(stats.float64_column),
        "leaf_rows": stats.leaf_row_counts,
        "leaf_weights": stats.leaf_weights,
        "leaf_impurities": stats.leaf_impurities,
        "leaf_draws": stats.leaf_samples,
        "gains": stats.gains,
        "split_values": stats.split_values,
        "sampling": samplers.index(stats.sampler),
    }


def _deserialize_tree(
    reader: FieldReader,
    n_categories: Array,
    n_classes: list[int],
    samplers: list[RowSampler],
    value_range: tuple[float, float],
) -> FittedTree:
    """Read one tree. `n_categories` has an entry for each column, and `n_classes` one for each output."""
    payloads = reader["words"].read_array((None,), np.int64)
    n_splits = len(payloads)
    n_leaves = n_splits + 1
    n_outputs = len(n_classes)
    n_columns = len(n_categories)
    depths = reader["depths"].read_ints((n_splits,), 0, n_splits)
    columns = reader["columns"].read_ints((n_splits,), 0, n_columns - 1)
    flags = reader["flags"].read_ints((n_splits,), 0, SPLIT_BY_CATEGORY_ENCODING | MISSING_GOES_RIGHT)
    category_encodings = None
    if n_categories.any():
        category_encodings = reader["scores"].read_ints((None,), 0, MAX_CATEGORY_ENCODING, np.int32)
    reader["scores"].check_condition(category_encodings is None or len(category_encodings), "not be empty")
    n_encodings = 0 if category_encodings is None else len(category_encodings)
    _check_payloads(reader["words"], payloads, flags, n_categories[columns], n_encodings)

    nodes = allocate_nodes(n_leaves)
    nodes[:-1, 0] = payloads
    nodes[:-1, 1] = columns << FLAG_BITS | flags
    child_offset_bits = count_child_offset_bits(n_leaves, n_columns)
    root = _link_splits(depths, child_offset_bits, np.empty(n_leaves, np.int64), nodes)
    reader["depths"].check_condition(root != _INVALID_ROOT, "be those of a tree's splits")

    used_columns = np.flatnonzero(np.bincount(columns))
    criteria = CLASSIFICATION_CRITERIA if n_classes[0] else REGRESSION_CRITERIA
    leaf_weights = reader["leaf_weights"].read_array((n_leaves,), np.float64, *_UNSIGNED_DTYPES)
    leaf_row_counts = reader["leaf_rows"].read_array((n_leaves,), *_UNSIGNED_DTYPES)

    def read_optional_array(key: str, length: int) -> Array | None:
        return reader[key].read_optional(FieldReader.read_array, (length,), np.float64)

    stats = TreeStats(
        seed=reader["seed"].read_int(0, 2**32 - 1),
        sampler=samplers[reader["sampling"].read_int(0, len(samplers) - 1)],
        criterion=criteria[reader["criterion"].read_choice(criteria)],
        depth=int(depths.max(initial=-1)) + 1,
        used_columns=used_columns,
        column_gains=reader["column_gains"].read_array(used_columns.shape, np.float64),
        column_oob_gains=read_optional_array("column_credits", len(used_columns)),
        float64_column=reader["blurred_column"].read_int(-1, n_columns - 1),
        leaf_row_counts=reader["leaf_rows"].check_range(leaf_row_counts, 1, MAX_ROWS),
        leaf_weights=reader["leaf_weights"].check_range(leaf_weights, 0, MAX_FINITE),
        leaf_impurities=read_optional_array("leaf_impurities", n_leaves),
        leaf_samples=reader["leaf_draws"].read_optional(FieldReader.read_floats, (n_outputs, n_leaves)),
        gains=read_optional_array("gains", n_splits),
        split_values=reader["split_values"].read_optional(FieldReader.read_floats, (n_splits, n_outputs)),
    )
    leaves = [
        _deserialize_leaves(item, n_leaves, class_count, value_range)
        for item, class_count in zip(reader["leaves"].read_list(n_outputs), n_classes, strict=True)
    ]
    return FittedTree(
        nodes=nodes, root=root, category_encodings=category_encodings, leaves=leaves, stats=stats
    )


def _check_payloads(
    reader: FieldReader, payloads: Array, flags: Array, n_categories: Array, n_encodings: int
) -> None:
    """Reject a payload that `evaluate_split` cannot use. `n_categories` is that of each split's column."""
    is_set_split = flags & SPLIT_BY_CATEGORY_SET > 0
    is_encoding_split = flags & SPLIT_BY_CATEGORY_ENCODING > 0
    reader.check_condition(
        ((is_set_split | is_encoding_split) == (n_categories > 0)).all(),
        "have categorical splits on categorical columns, and on no others",
    )
    offsets = payloads >> ENCODING_OFFSET_SHIFT
    is_in_bounds = (offsets >= 0) & (offsets + n_categories < n_encodings)
    reader.check_condition(is_in_bounds[is_encoding_split].all(), "point into the scores")
    is_threshold = ~np.isnan(payloads.view(np.float64)) & (payloads != np.float64(-0.0).view(np.int64))
    reader.check_condition(is_threshold[n_categories == 0].all(), "have numbers as thresholds")


def _serialize_leaves(leaves: Leaves) -> dict[str, Any]:
    if isinstance(leaves, ValueLeaves):
        return {"values": leaves.predictions}
    # Mixed leaves use the rows of `mixed_probabilities` in order, so -1 is enough to identify them.
    return {"labels": downcast_integers(np.maximum(leaves.labels, -1)), "shares": leaves.mixed_probabilities}


def _deserialize_leaves(
    reader: FieldReader, n_leaves: int, n_classes: int, value_range: tuple[float, float]
) -> Leaves:
    if not n_classes:
        return ValueLeaves(reader["values"].read_floats((n_leaves,), *value_range))
    labels = reader["labels"].read_ints((n_leaves,), -1, n_classes - 1, np.int32)
    mixed_leaves = np.flatnonzero(labels < 0)
    labels[mixed_leaves] = -1 - np.arange(len(mixed_leaves))
    probabilities = reader["shares"].read_floats((len(mixed_leaves), n_classes), *value_range)
    return ClassLeaves(labels=labels, mixed_probabilities=probabilities)


@kernel
def _link_splits(depths: Array, child_offset_bits: int, stack: Array, nodes: Array) -> int:
    """Write the child offsets to `nodes`. Return the root, or _INVALID_ROOT if no tree has these `depths`.

    `depths` is int64[n_splits], from left to right, and `nodes` is int64[n_splits + 1, 2]. `stack` is
    int64[n_splits + 1] of scratch for the splits whose right subtrees are incomplete. This is the usual
    construction of a Cartesian tree, with a check that each child is one level deeper than its parent.
    """
    n_splits = len(depths)
    stack_size = 0
    child = 0
    for split in range(n_splits + 1):
        depth = depths[split] if split < n_splits else -1  # The last iteration empties the stack.
        child = -1
        while stack_size and depths[stack[stack_size - 1]] >= depth:
            stack_size -= 1
            parent = stack[stack_size]
            if child >= 0:
                if depths[child] != depths[parent] + 1:
                    return _INVALID_ROOT
                link_child(nodes, parent, child, child_offset_bits)
            child = parent
        if child >= 0 and depths[child] != depth + 1:
            return _INVALID_ROOT
        if child >= 0 and split < n_splits:
            link_child(nodes, split, child, child_offset_bits)
        stack[stack_size] = split
        stack_size += 1
    return max(child, 0)
