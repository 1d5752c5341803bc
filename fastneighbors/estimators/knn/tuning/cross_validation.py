"""Evaluate every candidate k and weighting by leave-one-out validation, from a single neighbor search.

By default, candidates are compared by squared error, which for classes is the Brier score. It has a lower
variance than accuracy, and it does not reward always predicting the majority class. The error is reported as
a skill score: 1 minus its ratio to the error of a constant prediction. For regression, that is R².
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastneighbors.backends.base import Neighbors
from fastneighbors.core.arrays import Array, make_chunks
from fastneighbors.core.parallel.pool import Job
from fastneighbors.estimators.knn.outliers import clip_outliers
from fastneighbors.estimators.knn.tuning.scoring import Scoring, ValidationScorer
from fastneighbors.estimators.knn.tuning.validation_curve import ValidationCurve
from fastneighbors.estimators.smoothing import choose_smoothing_fraction
from fastneighbors.estimators.targets import NeighborTargets, TrainingTargets, VoteParams

_NEIGHBORS_PER_TASK = 1 << 15
_MIN_ROWS_FOR_CLIPPING = 100  # With fewer validation rows, the 1st percentile is the minimum.
_SKILL_STANDARD_ERRORS = 2.0  # The margin by which a skill score must exceed 0.


class ValidationResult(NamedTuple):
    """The best candidate of one leave-one-out validation."""

    vote_params: VoteParams  # The best candidate.
    paired_scores: Array  # Its per-row skill scores or jackknife pseudovalues, for paired comparisons.
    score: float  # Its accuracy or R².
    has_skill: bool  # Whether it is significantly better than a constant prediction.
    tie_fraction: float  # Of the validation rows, whose k-th and next neighbors are equally distant.
    curve: ValidationCurve  # The scores of all candidates.

    def is_significantly_better(self, other: ValidationResult, n_standard_errors: float = 1.0) -> bool:
        """Compare with a result for the same validation rows, by a paired test."""
        return _has_positive_mean(self.paired_scores - other.paired_scores, n_standard_errors)


def evaluate_candidates(
    neighbors: Neighbors,
    targets: TrainingTargets,
    rows: Array,
    candidates: list[VoteParams],
    scoring: Scoring,
    sample_weights: Array | None,
    job: Job,
    inverse_sampling_rates: Array | None = None,
    use_smoothing: bool = False,
) -> ValidationResult:
    """Return the result of the best of `candidates`. The first one wins a tie.

    `rows` are the indices of the validation rows in `targets`. `neighbors`, `sample_weights` and
    `inverse_sampling_rates` have one entry for each of them, and no row is among its own neighbors.
    `candidates` lists the same values of k for each weighting in turn. With `use_smoothing`, the result for
    a classifier includes the smoothing with the lowest log loss.
    """
    original_targets = targets
    if scoring is None and not targets.classes and len(rows) >= _MIN_ROWS_FOR_CLIPPING:
        targets = _clip_targets(targets, rows)
    y_true = targets.values[:, rows]
    row_weights = np.ones(len(rows)) if targets.row_weights is None else targets.row_weights[rows]
    if inverse_sampling_rates is not None:
        row_weights = row_weights * inverse_sampling_rates
        sample_weights = inverse_sampling_rates * (1 if sample_weights is None else sample_weights)
    row_weights = row_weights / row_weights.mean()

    # Excluding a row and its duplicates can leave fewer than k neighbors.
    evaluated = [params._replace(k=min(params.k, neighbors.k)) for params in candidates]
    y_pred, brier_losses = _predict_candidates(neighbors, targets, evaluated, y_true, job)
    if targets.classes:
        skills = _compute_classification_skills(y_true, brier_losses, row_weights)
    else:
        skills = _compute_regression_skills(y_true, y_pred, row_weights)
    mean_skills = skills.mean(axis=1)

    use_smoothing = use_smoothing and bool(targets.classes)
    if scoring is None:
        score_name = "Brier skill" if targets.classes else "R²"
        scores = mean_skills
        best = int(scores.argmax())
        paired_scores = skills[best]
        if use_smoothing:
            neighbor_targets = targets.gather_neighbor_targets(
                _truncate_neighbors(neighbors, evaluated[best].k)
            )
            evaluated[best] = _add_smoothing(evaluated[best], neighbor_targets, targets, y_true, row_weights)
    else:
        score_name = scoring if isinstance(scoring, str) else "score"
        neighbor_targets = targets.gather_neighbor_targets(neighbors)
        if use_smoothing:
            # A scorer of probabilities must see those that predict_proba would return.
            evaluated = [
                _add_smoothing(params, neighbor_targets, targets, y_true, row_weights) for params in evaluated
            ]
        scorer = ValidationScorer(scoring, targets, y_true, neighbor_targets, sample_weights)
        scores = np.array(list(map(scorer.compute_score, evaluated, y_pred, strict=True)))
        best = int(np.lexsort((-mean_skills, -scores))[0])  # The skill score breaks ties.
        paired_scores = scorer.compute_pseudovalues(evaluated[best], y_pred[best], scores[best])

    best_params = evaluated[best]
    best_y_pred = y_pred[best]
    if targets is not original_targets:
        best_y_pred = original_targets.gather_neighbor_targets(
            _truncate_neighbors(neighbors, best_params.k)
        ).predict_targets(best_params)
    return ValidationResult(
        vote_params=best_params._replace(k=candidates[best].k),
        paired_scores=paired_scores,
        score=original_targets.score(rows, best_y_pred, sample_weights),
        has_skill=_has_positive_mean(skills[best], _SKILL_STANDARD_ERRORS),
        tie_fraction=_compute_tie_fraction(neighbors, best_params.k),
        curve=_build_curve(candidates, scores, score_name),
    )


def _clip_targets(targets: TrainingTargets, rows: Array) -> TrainingTargets:
    """Clip regression targets, since one outlier would dominate the squared error of every candidate."""
    clipped = clip_outliers(targets.values[:, rows].T).T
    lower = clipped.min(axis=1, keepdims=True)
    upper = clipped.max(axis=1, keepdims=True)
    return replace(targets, values=targets.values.clip(lower, upper))


def _predict_candidates(
    neighbors: Neighbors, targets: TrainingTargets, candidates: list[VoteParams], y_true: Array, job: Job
) -> tuple[Array, Array]:
    """Return the predictions and, for classes, the Brier losses, as [n_candidates, n_outputs, n_rows]."""
    y_pred = np.empty((len(candidates), *y_true.shape), y_true.dtype)
    losses = np.empty(y_pred.shape)

    def predict_chunk(chunk: slice) -> None:
        neighbor_targets = targets.gather_neighbor_targets(neighbors.select_queries(chunk))
        for index, params in enumerate(candidates):
            chunk_y_pred, chunk_losses = neighbor_targets.predict_with_losses(params, y_true[:, chunk])
            y_pred[index, :, chunk] = chunk_y_pred
            losses[index, :, chunk] = chunk_losses

    # The user's `weights` function need not be thread-safe.
    vote_job = Job(1) if callable(candidates[0].weights) else job
    vote_job.run(predict_chunk, make_chunks(y_true.shape[1], _NEIGHBORS_PER_TASK // neighbors.k))
    return y_pred, losses


def _compute_classification_skills(y_true: Array, brier_losses: Array, row_weights: Array) -> Array:
    """Return the skill scores against a baseline that predicts the class frequencies."""
    baseline_losses = np.empty(y_true.shape)
    for output, class_codes in enumerate(y_true):
        frequencies = np.bincount(class_codes, row_weights) / row_weights.sum()
        baseline_losses[output] = (frequencies**2).sum() - 2 * frequencies[class_codes] + 1
    return _compute_skills(brier_losses, baseline_losses, row_weights)


def _compute_regression_skills(y_true: Array, y_pred: Array, row_weights: Array) -> Array:
    """Return the skill scores against a baseline that predicts the mean."""
    # In units of each output's range, the baseline's squared errors neither overflow nor underflow.
    ranges = np.ptp(y_true, axis=1, keepdims=True)
    units = np.where(ranges, ranges, 1)
    scaled = (y_true - y_true[:, :1]) / units
    baseline_losses = (scaled - np.average(scaled, axis=1, weights=row_weights)[:, None]) ** 2
    with np.errstate(over="ignore"):
        losses = ((y_pred - y_true) / units) ** 2
    return _compute_skills(losses, baseline_losses, row_weights)


def _compute_skills(losses: Array, baseline_losses: Array, row_weights: Array) -> Array:
    """Return float64[n_candidates, n_rows], whose mean over the rows is each candidate's skill score."""
    mean_baseline_losses = np.average(baseline_losses, axis=1, weights=row_weights)[:, None]
    improvements = (baseline_losses - losses) / np.where(mean_baseline_losses, mean_baseline_losses, 1)
    return improvements.mean(axis=1) * row_weights


def _add_smoothing(
    params: VoteParams,
    neighbor_targets: NeighborTargets,
    targets: TrainingTargets,
    y_true: Array,
    row_weights: Array,
) -> VoteParams:
    """Return `params` with the best smoothing for the validation targets `y_true`, [n_outputs, n_rows]."""
    vote_fractions = neighbor_targets.compute_vote_fractions(params)
    smoothing_fractions = []
    for output, class_codes in enumerate(targets.values):
        is_true_class = neighbor_targets.values[output, :, : params.k] == y_true[output, :, None]
        true_class_votes = np.einsum("qk,qk->q", vote_fractions, is_true_class)
        n_classes = int(np.count_nonzero(np.bincount(class_codes)))
        smoothing_fractions.append(choose_smoothing_fraction(true_class_votes, row_weights, n_classes))
    return params._replace(smoothing=targets.make_smoothing(smoothing_fractions))


def _truncate_neighbors(neighbors: Neighbors, k: int) -> Neighbors:
    """Return contiguous copies of each query's first `k` neighbors."""
    return Neighbors(distances=neighbors.distances[:, :k].copy(), ids=neighbors.ids[:, :k].copy())


def _compute_tie_fraction(neighbors: Neighbors, k: int) -> float:
    if k >= neighbors.k:
        return 0.0
    return float((neighbors.distances[:, k - 1] == neighbors.distances[:, k]).mean())


def _build_curve(candidates: list[VoteParams], scores: Array, score_name: str) -> ValidationCurve:
    names = dict.fromkeys(
        params.weights if isinstance(params.weights, str) else "given" for params in candidates
    )
    n_k_values = len(candidates) // len(names)
    return ValidationCurve(
        n_neighbors=np.array([params.k for params in candidates[:n_k_values]]),
        scores=dict(zip(names, scores.reshape(len(names), n_k_values), strict=True)),
        scoring=score_name,
    )


def _has_positive_mean(values: Array, n_standard_errors: float) -> bool:
    """Return whether the mean of the finite `values` exceeds 0 by more than `n_standard_errors`."""
    values = values[np.isfinite(values)]
    if not len(values):
        return False
    return bool(values.mean() > n_standard_errors * values.std() / math.sqrt(len(values)) + 1e-12)
