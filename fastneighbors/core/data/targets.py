"""Validation of class labels, regression targets and sample weights, for one or more outputs."""

import unicodedata
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse
from sklearn.exceptions import DataConversionWarning

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.encodings import require_numbers
from fastneighbors.core.columns.reading import is_missing, is_number, read_cells
from fastneighbors.core.data.conversion import as_array, convert_series
from fastneighbors.core.data.table import MAX_SQUARABLE
from fastneighbors.core.user_warnings import warn_user

# Shorter labels, such as the letters "a" and "A" or the genotypes "Aa" and "aa", often differ by case alone.
_MIN_CASE_INSENSITIVE_LENGTH = 3
_MAX_ROWS_WITHOUT_CLASS_COUNT_WARNING = 20  # as in scikit-learn


def read_labels(y: Any, n_rows: int) -> tuple[Array, Array]:
    """Return the result of `encode_labels` for training, where two spellings of one label are an error."""
    classes, codes = encode_labels(y, n_rows)
    label_by_key: dict[str, Any] = {}
    for key, label in _normalize_text_labels(classes):
        if (other := label_by_key.setdefault(key, label)) != label:
            raise ValueError(
                f"y has the labels {other!r} and {label!r}, which differ only by whitespace, letter case or "
                "Unicode form. Replace one with the other, or rename one if they are different classes."
            )
    return classes, codes


def check_known_labels(labels: Array, classes: Array) -> None:
    """Raise if the distinct `labels` spell a model's `classes` differently, so that they could not match."""
    first_label = labels[:1].tolist()[0]
    first_class = classes[:1].tolist()[0]
    if any(isinstance(first_label, cls) != isinstance(first_class, cls) for cls in (str, bytes)):
        raise ValueError(
            f"y holds labels such as {first_label!r}, but the model's classes are such as {first_class!r}. "
            "Convert y to the type that it had in training."
        )
    normalized_classes = _normalize_text_labels(classes)
    class_by_key = dict(normalized_classes)
    known = {label for _, label in normalized_classes}
    for key, label in _normalize_text_labels(labels):
        if key in class_by_key and label not in known:
            raise ValueError(
                f"y has the label {label!r}, which differs from the class {class_by_key[key]!r} only by "
                "whitespace, letter case or Unicode form. Replace it with that class."
            )


def encode_labels(y: Any, n_rows: int) -> tuple[Array, Array]:
    """Return the sorted classes, and each row's index among them as uint32."""
    labels = _read_vector(y, n_rows)
    if labels.dtype.kind == "O":
        classes = _find_distinct_objects(labels)
        code_by_label = {label: code for code, label in enumerate(classes.tolist())}
        codes = np.fromiter(map(code_by_label.__getitem__, labels), np.uint32, n_rows)
    elif labels.dtype.kind in "biu" and labels.min(initial=0) == 0 and labels.max(initial=0) <= n_rows:
        # Small non-negative integers can be counted, which is faster than sorting.
        is_present = np.bincount(numbers := labels.astype(np.intp, copy=False)) > 0
        classes = np.flatnonzero(is_present).astype(labels.dtype)
        codes = (is_present.cumsum() - 1).astype(np.uint32).take(numbers)
    else:
        _check_not_missing(labels != labels)
        classes = np.unique(labels)
        codes = np.searchsorted(classes, labels).astype(np.uint32)
    if classes.dtype.kind == "c":
        raise ValueError("Complex data not supported: y holds complex numbers.")
    if classes.dtype.kind == "f" and len(
        non_integers := classes[np.isinf(classes) | (classes != np.rint(classes))]
    ):
        raise ValueError(
            f"Unknown label type: y is continuous (it holds {non_integers[0]}), but a classifier needs "
            "classes. Use a regressor, or convert y to text if each value is a class."
        )
    return classes, codes


def read_regression_target(y: Any, n_rows: int) -> Array:
    """Return a validated float64 copy of one regression output."""
    remedy = "Use a classifier if it holds class labels, and otherwise convert it to numbers."
    values = _read_numbers(_read_vector(y, n_rows), "y", remedy)
    _check_not_missing(np.isnan(values))
    if abs(values[row := np.abs(values).argmax()]) > MAX_SQUARABLE:
        raise ValueError(
            f"y has {values[row]:g} at row {row}, past the limit of {MAX_SQUARABLE:g} in magnitude."
        )
    return values


def read_weights(weights: Any, n_rows: int, name: str = "sample_weight") -> Array | None:
    """Return a validated float64 copy of `weights`, or None. A scalar applies to every row."""
    if weights is None:
        return None
    values = as_array(weights, name)
    if values.shape not in ((), (n_rows,)):
        raise ValueError(
            f"{name} must have one value for each of the {n_rows} rows, but has shape {values.shape}."
        )
    values = _read_numbers(np.broadcast_to(values, n_rows), name, "Convert it to numbers.")
    if (is_null := np.isnan(values)).any():
        raise ValueError(
            f"{name} has a missing value (NaN) at row {is_null.argmax()}. Replace it with a weight, or "
            "with 0 to exclude the row."
        )
    if (is_invalid := ~((values >= 0) & (values <= MAX_SQUARABLE))).any():
        row = is_invalid.argmax()
        raise ValueError(
            f"{name} gives {values[row]:g} to row {row}; weights must be from 0 to {MAX_SQUARABLE:g}."
        )
    if not values.any():
        raise ValueError(f"{name} gives every row a weight of zero. At least one must be positive.")
    return values


def split_outputs(y: Any) -> list[Any]:
    """Return a list of the columns of a 2-D `y`, or a list that holds a 1-D `y`."""
    frame = None if isinstance(y, np.ndarray) else nw.from_native(y, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        outputs = list(map(convert_series, frame.iter_columns()))
    else:
        array = _as_target_array(y)
        outputs = list(array.T) if array.ndim == 2 else [array]
    if not outputs:
        raise ValueError("y has no columns.")
    return outputs


def read_label_outputs(outputs: list[Any], n_rows: int, is_batch: bool = False) -> tuple[Array, list[Array]]:
    """Return the class indices as [output, row], and each output's classes.

    `is_batch` marks a part of the training rows, whose number of classes is no reason for a warning.
    """
    classes, codes = zip(*(read_labels(output, n_rows) for output in outputs), strict=True)
    is_mostly_unique = max(map(len, classes)) > round(0.5 * n_rows)
    if is_mostly_unique and n_rows > _MAX_ROWS_WITHOUT_CLASS_COUNT_WARNING and not is_batch:
        # scikit-learn's text, which users' warning filters match.
        warn_user(
            "The number of unique classes is greater than 50% of the number of samples. `y` could represent "
            "a regression problem, not a classification problem."
        )
    return np.array(codes), list(classes)


def read_regression_outputs(outputs: list[Any], n_rows: int) -> Array:
    """Return the validated regression targets as float64[n_outputs, n_rows]."""
    return np.array([read_regression_target(output, n_rows) for output in outputs])


def check_output_count(n_outputs: int, n_fitted_outputs: int) -> None:
    """Raise a ValueError unless `y` has as many outputs as it had in training."""
    if n_outputs != n_fitted_outputs:
        raise ValueError(f"y has {n_outputs} output(s), but the model was fitted on {n_fitted_outputs}.")


def _as_target_array(y: Any) -> Array:
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None.")
    if scipy.sparse.issparse(y):
        raise ValueError("A sparse multilabel-indicator for y is not supported. Pass y.toarray().")
    return as_array(y, "y")


def _read_vector(y: Any, n_rows: int) -> Array:
    vector = _as_target_array(y)
    if vector.shape[1:] == (1,):
        message = "A column-vector y was passed when a 1d array was expected. It is read as y.ravel()."
        warn_user(message, DataConversionWarning)
        vector = vector[:, 0]
    if vector.ndim != 1:
        raise ValueError(
            f"y should be a 1d array, with one value for each row, but has shape {vector.shape}."
        )
    if len(vector) != n_rows:
        raise ValueError(f"X has {n_rows} rows but y has {len(vector)}.")
    return vector


def _read_numbers(cells: Array, name: str, remedy: str) -> Array:
    """Return a float64 copy of `cells`, with NaN for missing values."""
    column = read_cells(cells, name)
    try:
        return require_numbers(column, name).astype(np.float64)
    except ValueError:  # Its remedy is for a column of X, which can be encoded or dropped.
        values = [cell for cell in cells if not is_missing(cell) and not is_number(cell)]
        example = next((value for value in values if not _is_number_text(value)), values[0])
        description = f"the text {str(example)!r}" if isinstance(example, str) else repr(example)
        raise ValueError(f"{name} holds {description}, not numbers. {remedy}") from None


def _is_number_text(value: Any) -> bool:
    try:
        float(str(value))
    except ValueError:
        return False
    return True


def _normalize_text_labels(classes: Array) -> list[tuple[str, Any]]:
    """Return (key, label) for each text label that is not blank. Spellings of one label share a key."""
    pairs = []
    for label in classes.tolist() if classes.dtype.kind in "OSUT" else ():
        text = label.decode("latin-1") if isinstance(label, bytes) else label
        if isinstance(text, str) and (words := text.removeprefix("\ufeff").split()):
            key = unicodedata.normalize("NFC", " ".join(words))
            pairs.append((key.casefold() if len(key) >= _MIN_CASE_INSENSITIVE_LENGTH else key, label))
    return pairs


def _find_distinct_objects(labels: Array) -> Array:
    """Return the sorted distinct labels. Duplicates are removed first, since comparisons are slow."""
    distinct = set(labels.tolist())
    if any(map(is_missing, distinct)):
        _check_not_missing(np.fromiter(map(is_missing, labels), bool))
    try:
        classes = sorted(distinct)
    except TypeError:
        type_names = " and ".join(sorted({type(label).__name__ for label in distinct}))
        raise ValueError(
            f"Unknown label type: y mixes {type_names} labels. Give them all one type."
        ) from None
    if all(isinstance(label, int | float | np.number | np.bool_) for label in classes):
        return _convert_numeric_classes(classes)
    return np.fromiter(classes, object)


def _convert_numeric_classes(classes: list[Any]) -> Array:
    """Return sorted numbers in a dtype that holds each of them exactly."""
    array = as_array(classes, "y")
    if array.dtype.kind != "O":
        return array
    if any(isinstance(label, float | np.floating) and not label.is_integer() for label in classes):
        return array.astype(np.float64)  # The caller rejects a continuous target.
    integers = list(map(int, classes))
    for dtype in (np.int64, np.uint64):
        if np.iinfo(dtype).min <= integers[0] and integers[-1] <= np.iinfo(dtype).max:
            return np.array(integers, dtype)
    return np.array(integers, object)


def _check_not_missing(missing_mask: Array) -> None:
    if missing_mask.any():
        raise ValueError(
            f"y has a missing value (NaN) at row {missing_mask.argmax()}. Drop the rows where y is missing "
            "from X, y and any sample_weight."
        )


def stack_outputs(outputs: list[Array]) -> Array:
    """Return one output unchanged, or several stacked along a last axis, keeping each label's type."""
    if len(outputs) == 1:
        return outputs[0]
    has_mixed_dtypes = len({output.dtype.kind for output in outputs}) > 1
    return np.stack(outputs, axis=-1, dtype=object if has_mixed_dtypes else None)
