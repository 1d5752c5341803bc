"""Matches the rows of X to a forest's training rows by their hashes, to find the out-of-bag trees of each."""

import functools

import numpy as np

from fastneighbors.core.arrays import Array
from trees.model.bootstrap import RowSampler
from trees.model.ensemble import Ensemble

_NO_MATCH = -1


def compute_oob_mask(ensemble: Ensemble, row_hashes: Array) -> Array | None:
    """Return uint8[n_trees, ceil(n_rows / 8)], with a set bit for each row that a tree was not trained on.

    The bit order is little-endian. Return None unless the rows are a subset or a superset of the latest
    fit's training rows. A partial match is no evidence, since new rows can equal training rows.
    """
    latest_sampler = ensemble.tree_stats[-1].sampler
    training_hashes = latest_sampler.row_hashes
    if training_hashes is None:
        return None
    training_indices = _match_rows(row_hashes, training_hashes)
    is_new = training_indices == _NO_MATCH
    if np.count_nonzero(~is_new) < min(len(row_hashes), len(training_hashes)):
        return None

    @functools.cache
    def has_same_rows(sampler: RowSampler) -> bool:
        return sampler.has_same_rows(latest_sampler) and sampler.has_same_groups(latest_sampler)

    oob_mask = np.zeros((len(ensemble), -(-len(row_hashes) // 8)), np.uint8)
    for tree_index, stats in enumerate(ensemble.tree_stats):
        # A tree from before a warm start on other rows or groups may have been trained on any of these.
        if has_same_rows(stats.sampler):
            is_oob = is_new | (stats.sampler.count_draws(stats.seed)[training_indices] == 0)
            oob_mask[tree_index] = np.packbits(is_oob, bitorder="little")
    return oob_mask


def find_scored_rows(oob_mask: Array, n_rows: int) -> Array | None:
    """Return the indices of the rows that are out of bag for at least one tree, or None if all are."""
    is_scored = np.unpackbits(np.bitwise_or.reduce(oob_mask), count=n_rows, bitorder="little")
    scored_rows = np.flatnonzero(is_scored)
    if not len(scored_rows):
        raise ValueError(
            "No row of X is out of bag, since every tree was trained on all of them. Increase n_estimators, "
            "or pass new rows."
        )
    return scored_rows if len(scored_rows) < n_rows else None


def _match_rows(row_hashes: Array, training_hashes: Array) -> Array:
    """Return each row's index among the training rows, or `_NO_MATCH`. Duplicates are paired in order."""
    row_order = row_hashes.argsort(kind="stable")
    training_order = training_hashes.argsort(kind="stable")
    sorted_hashes = row_hashes[row_order]
    sorted_training_hashes = training_hashes[training_order]
    duplicate_ranks = np.arange(len(sorted_hashes)) - sorted_hashes.searchsorted(sorted_hashes)
    sorted_indices = sorted_training_hashes.searchsorted(sorted_hashes) + duplicate_ranks
    is_matched = sorted_indices < sorted_training_hashes.searchsorted(sorted_hashes, "right")
    training_indices = np.full(len(row_hashes), _NO_MATCH)
    training_indices[row_order[is_matched]] = training_order[sorted_indices[is_matched]]
    return training_indices
