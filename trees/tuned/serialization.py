"""Conversion of a `TunedModel` to and from the file format in docs/saving.md."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import MAX_FINITE, MAX_SQUARABLE, Schema
from fastneighbors.core.serialization.reader import FieldReader
from trees.model.ensemble import Ensemble
from trees.model.link import ProbabilityLink
from trees.serialization import deserialize_ensemble, serialize_ensemble
from trees.tuned.folds import NO_FOLD, FoldSampler
from trees.tuned.growth import ForestParams
from trees.tuned.intervals import QuantileModel
from trees.tuned.training import TunedModel

_MAX_LINK_FACTOR = 1e10  # A fit stays far below this slope and inverse scale, which keep the logits finite.


def serialize_tuned_model(model: TunedModel) -> dict[str, Any]:
    """Return the file entries of `model`, without its schema."""
    sampler = model.ensemble.tree_stats[0].sampler
    assert isinstance(sampler, FoldSampler)
    quantile_model = model.quantile_model
    return {
        **serialize_ensemble(model.ensemble),
        "row_folds": sampler.row_folds,
        "best_params": model.params._asdict(),
        "n_stages": model.stage_count,
        "oob_score": model.score,
        "links": model.links and [link._asdict() for link in model.links],
        "quantile_model": quantile_model
        and quantile_model._asdict() | {"spread_trees": serialize_ensemble(quantile_model.spread_trees)},
    }


def deserialize_tuned_model(reader: FieldReader, schema: Schema, classes: list[Array] | None) -> TunedModel:
    """Validate and read what `serialize_tuned_model` wrote. `classes` is None for a regressor."""
    ensemble = deserialize_ensemble(reader, schema, classes, has_corrections=True)
    stored_sampler = ensemble.tree_stats[0].sampler
    sampler = FoldSampler(
        n_rows=stored_sampler.n_rows,
        row_hashes=stored_sampler.row_hashes,
        row_folds=reader["row_folds"].read_ints((stored_sampler.n_rows,), 0, NO_FOLD, np.uint8),
    )
    ensemble = replace(
        ensemble, tree_stats=[stats._replace(sampler=sampler) for stats in ensemble.tree_stats]
    )
    links = quantile_model = None
    if classes:
        links = list(map(_deserialize_link, reader["links"].read_list(len(classes)), classes, strict=True))
    else:
        quantile_model = reader["quantile_model"].read_optional(_deserialize_quantile_model, schema, ensemble)
    params = reader["best_params"]
    return TunedModel(
        schema=schema,
        ensemble=ensemble,
        params=ForestParams(
            max_features=params["max_features"].read_float(0, 1),
            min_samples_leaf=params["min_samples_leaf"].read_int(1),
            max_samples=params["max_samples"].read_float(0),
        ),
        stage_count=reader["n_stages"].read_int(1, len(ensemble)),
        score=reader["oob_score"].read_value(float),
        links=links,
        quantile_model=quantile_model,
    )


def _deserialize_link(reader: FieldReader, labels: Array) -> ProbabilityLink:
    return ProbabilityLink(
        slope=reader["slope"].read_float(0, _MAX_LINK_FACTOR),
        scale=reader["scale"].read_float(1 / _MAX_LINK_FACTOR, MAX_FINITE),
        intercepts=reader["intercepts"].read_floats((len(labels),), -MAX_SQUARABLE, MAX_SQUARABLE),
    )


def _deserialize_quantile_model(reader: FieldReader, schema: Schema, ensemble: Ensemble) -> QuantileModel:
    n_outputs = len(ensemble.leaves)
    spread_trees = deserialize_ensemble(reader["spread_trees"], schema, None, has_corrections=True)
    reader["spread_trees"].check_condition(len(spread_trees.leaves) == n_outputs, f"have {n_outputs} outputs")
    ratios = reader["ratios"].read_floats((None, n_outputs), -MAX_SQUARABLE, MAX_SQUARABLE)
    reader["ratios"].check_condition(len(ratios), "not be empty")
    bounds = reader["bounds"].read_floats((2, n_outputs))
    return QuantileModel(spread_trees=spread_trees, ratios=ratios, bounds=bounds)
