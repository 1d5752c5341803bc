"""Sample the training rows on which candidate settings are validated."""

import numpy as np

from fastneighbors.core.arrays import Array

# Candidates that a paired comparison on this many rows cannot distinguish have nearly equal scores.
MAX_VALIDATION_ROWS = 4096

_MAX_ROWS_PER_RARE_CLASS = 100  # In the validation rows.


def sample_rows(n_rows: int, sample_size: int, seed: int) -> Array:
    """Return up to `sample_size` distinct row indices, in random order.

    The first `MAX_VALIDATION_ROWS` of a sample are the validation rows.
    """
    return np.random.default_rng(seed).choice(n_rows, min(n_rows, sample_size), replace=False)


def oversample_rare_classes(sample: Array, class_codes: Array, seed: int) -> tuple[Array, Array | None]:
    """Redraw `sample` so that its validation rows include enough rows of each rare class.

    `class_codes` has the class of every training row. Return a sample of the same size, and the inverse
    sampling rate of each class, which undoes the oversampling. The rates are None if no class is rare.
    """
    class_counts = np.bincount(class_codes)
    quota = min(_MAX_ROWS_PER_RARE_CLASS, MAX_VALIDATION_ROWS // (2 * len(class_counts)))
    is_rare = (class_counts > 0) & (class_counts * MAX_VALIDATION_ROWS < quota * len(class_codes))
    if quota < 2 or not is_rare.any():
        return sample, None

    rng = np.random.default_rng([seed, 2])
    rare_rows = np.flatnonzero(is_rare[class_codes])
    validation_parts = []
    remaining_parts = []
    for class_code in np.flatnonzero(is_rare):
        class_rows = rng.permutation(rare_rows[class_codes[rare_rows] == class_code])
        # At most half of a class is validated, so that column weights can be learned from the rest.
        n_validated = min(quota, (len(class_rows) + 1) // 2)
        validation_parts.append(class_rows[:n_validated])
        remaining_parts.append(class_rows[n_validated:])

    common_rows = sample[~is_rare[class_codes[sample]]]
    n_common_rows = min(MAX_VALIDATION_ROWS - sum(map(len, validation_parts)), len(common_rows))
    validation_rows = rng.permutation(np.concatenate([*validation_parts, common_rows[:n_common_rows]]))
    remaining_rows = np.concatenate([*remaining_parts, common_rows[n_common_rows:]])
    remaining_rows = rng.permutation(remaining_rows[: len(sample) - len(validation_rows)])
    new_sample = np.concatenate([validation_rows, remaining_rows])
    sampled_counts = np.bincount(class_codes[new_sample[:MAX_VALIDATION_ROWS]], minlength=len(class_counts))
    return new_sample, class_counts / np.maximum(sampled_counts, 1)
