"""The `oob_score` parameter of a forest, and the out-of-bag attributes that it enables."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.targets import stack_outputs
from fastneighbors.core.parameters import raise_invalid_parameter
from fastneighbors.core.scoring import is_scorer_name
from fastneighbors.core.user_warnings import warn_user
from trees.data.targets import Targets
from trees.oob.score import OobPredictions
from trees.serialization import OobState

type OobScore = bool | str | Callable[[Array, Array], float]


def is_oob_enabled(oob_score: OobScore, bootstrap: bool) -> bool:
    """Validate `oob_score`, and return whether the fit computes the out-of-bag attributes."""
    if isinstance(oob_score, str) and oob_score == "auto":
        return bootstrap
    if not (is_scorer_name(oob_score) or callable(oob_score) or isinstance(oob_score, bool | np.bool_)):
        raise_invalid_parameter(
            "oob_score",
            oob_score,
            "'auto', True, False, a name in sklearn.metrics.get_scorer_names() "
            "or a function of (y_true, y_pred)",
        )
    if oob_score and not bootstrap:
        raise ValueError(
            "Out of bag estimation only available if bootstrap=True: otherwise no row is left out."
        )
    return bool(oob_score)


def get_scorer_name(oob_score: OobScore, is_classifier: bool) -> str | None:
    """Return the scorer that a valid `oob_score` names, or None if the curve has the default score."""
    default_name = "accuracy" if is_classifier else "r2"
    return oob_score if isinstance(oob_score, str) and oob_score not in ("auto", default_name) else None


def compute_oob_state(predictions: OobPredictions, targets: Targets, oob_score: OobScore) -> OobState:
    """Return a forest's out-of-bag results. With `oob_score="auto"`, it never warns or raises."""
    is_scored = predictions.is_scored
    if oob_score != "auto":
        if not isinstance(oob_score, str) and len(predictions.outputs) > 1 and max(targets.n_classes) > 2:
            raise ValueError(
                "The type of target cannot be used to compute OOB estimates in scikit-learn's form: it has "
                "several outputs and more than two classes. Leave oob_score as 'auto'."
            )
        if not is_scored.all():
            warn_user("Some inputs do not have OOB scores, and are NaN. Use more trees.")

    score = float(predictions.curve[-1])
    if callable(oob_score) and is_scored.any():
        y_true = list(targets.values[:, is_scored])
        y_pred = [output[is_scored] for output in predictions.outputs]
        if targets.classes:
            y_true = list(map(np.take, targets.classes, y_true, strict=True))
            y_pred = list(map(np.take, targets.classes, y_pred, strict=True))
        score = oob_score(stack_outputs(y_true), stack_outputs(y_pred))
    return OobState(
        score=score,
        curve=predictions.curve,
        scorer_name=predictions.scorer_name,
        predictions=None if targets.classes else stack_outputs(predictions.outputs),
        probabilities=predictions.probabilities,
        leaf_indices=predictions.leaf_indices,
    )


def convert_to_attributes(state: OobState) -> dict[str, Any]:
    """Return a forest's attributes by name. A public attribute is omitted if `state` does not have it."""
    public = {"oob_score_": state.score, "oob_curve_": state.curve, "oob_prediction_": state.predictions}
    return {name: value for name, value in public.items() if value is not None} | {
        "_oob_scorer_name": state.scorer_name,
        "_oob_probabilities": state.probabilities,
        "_oob_leaf_indices": state.leaf_indices,
    }
