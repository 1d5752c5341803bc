"""The condition that the splits on a decision path impose on one column."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.encodings import BooleanEncoding, CategoryEncoding, Encoding
from trees.inspection.formatting import format_category, format_threshold
from trees.inspection.tree_view import TreeView

_MAX_DISPLAYED_CATEGORIES = 12


class ColumnInfo(NamedTuple):
    """A column, and the tree whose splits on it a condition describes."""

    name: str  # The display name.
    encoding: Encoding  # Maps the column's values to the numbers that splits compare.
    has_missing: bool  # Whether the column had missing values in training.
    tree: TreeView  # The tree that the node indices refer to.


class CategorySplit(NamedTuple):
    """An entry in a linked list of categorical splits. Conditions deeper in the tree share its tail."""

    node: int  # The split's node index.
    is_left: bool  # Whether the path takes its left branch.
    previous: CategorySplit | None  # The preceding categorical split on the same column.


class Condition(NamedTuple):
    """A constraint on one column, in the `conditions` of a `Rule`.

    A number satisfies it if `low < value <= high`, and a category if it is in `levels`.

    Parameters
    ----------
    column_info : ColumnInfo
        The column and its tree.
    low : float, default=-inf
        Exclusive lower bound on the encoded value.
    high : float, default=inf
        Inclusive upper bound on the encoded value.
    allows_missing : bool, default=True
        Whether missing values and unseen categories satisfy the condition.
    category_splits : CategorySplit or None, default=None
        The categorical splits that determine `levels`, starting with the deepest.
    value : float or None, default=None
        The encoded value of the explained row, if the condition is on one row's path.

    Attributes
    ----------
    column : str
        Name of the column.
    levels : list or None
        The categories that satisfy the condition.

    Examples
    --------
    >>> from trees import DecisionTreeRegressor
    >>> tree = DecisionTreeRegressor().fit([[1], [3]], [10, 20])
    >>> condition = tree.rules()[0].conditions[0]
    >>> condition
    x0 <= 2
    >>> condition.column, condition.low, condition.high
    ('x0', -inf, 2.0)
    """

    column_info: ColumnInfo
    low: float = -math.inf
    high: float = math.inf
    allows_missing: bool = True
    category_splits: CategorySplit | None = None
    value: float | None = None

    @property
    def column(self) -> str:
        """The name of the column.

        Returns
        -------
        str
            Its label, or a name such as "x0" if it has none.
        """
        return self.column_info.name

    @property
    def levels(self) -> list[Any] | None:
        """The training categories that satisfy the condition.

        Returns
        -------
        list or None
            The categories, or None if the column is not categorical.
        """
        encoding = self.column_info.encoding
        if not isinstance(encoding, CategoryEncoding):
            return None
        return [encoding.categories[code] for code in np.flatnonzero(self._compute_category_mask(encoding))]

    def __repr__(self) -> str:
        return self._format_text(_MAX_DISPLAYED_CATEGORIES)

    def _format_text(self, max_categories: int | None) -> str:
        """Format the condition with at most `max_categories` of a set, or with all of them if it is None."""
        encoding = self.column_info.encoding
        if self.value is not None and math.isnan(self.value):
            suffix = " or unseen" if isinstance(encoding, CategoryEncoding) else ""
            return f"{self.column} is missing{suffix}"
        if isinstance(encoding, CategoryEncoding) and self.category_splits:
            text = self._format_category_set(encoding, max_categories or len(encoding.categories))
        else:
            text = self._format_bounds()
        if not text:
            return f"{self.column} is missing"
        if self.allows_missing and self.column_info.has_missing and self.value is None:
            return f"({text} or missing)"
        return text

    def _compute_category_mask(self, encoding: CategoryEncoding) -> Array:
        """Return bool[n_categories], true for each category that satisfies the condition."""
        codes = np.arange(len(encoding.categories))
        mask = (self.low < codes) & (codes <= self.high)
        split = self.category_splits
        while split:
            mask &= self.column_info.tree.compute_left_category_mask(split.node) == split.is_left
            split = split.previous
        return mask

    def _format_bounds(self) -> str:
        """Format `low` and `high`. The result is empty if no present value satisfies them."""
        encoding = self.column_info.encoding
        if self.low >= self.high:
            return ""
        if isinstance(encoding, BooleanEncoding) and self.value in (None, 0, 1):
            allowed_flags = [flag for flag in (False, True) if self.low < flag <= self.high]
            if len(allowed_flags) == 1:
                return f"{self.column} = {allowed_flags[0]}"
        low = format_threshold(encoding, self.low) if math.isfinite(self.low) else ""
        high = format_threshold(encoding, self.high) if math.isfinite(self.high) else ""
        if low and high:
            return f"{low} < {self.column} <= {high}"
        if low:
            return f"{self.column} > {low}"
        return f"{self.column} <= {high}" if high else f"{self.column} is not missing"

    def _format_category_set(self, encoding: CategoryEncoding, max_categories: int) -> str:
        """Format `levels`, or their complement if it is shorter. The result is empty if there are none."""
        mask = self._compute_category_mask(encoding)
        if not mask.any():
            return ""
        if mask.all():
            return f"{self.column} is not missing"
        # "not in" is also true of unseen categories, so it is correct only for the side that they take.
        is_negated = self.allows_missing and 2 * mask.sum() > len(mask) + 1
        codes = np.flatnonzero(mask != is_negated)
        if len(codes) > max_categories and self.value is not None:
            # The list will be truncated, so start it with the category of the explained row.
            is_negated = False
            codes = np.flatnonzero(mask)
            codes = np.r_[int(self.value), codes[codes != self.value]]
        text = ", ".join(format_category(encoding.categories[code]) for code in codes[:max_categories])
        if len(codes) == 1:
            return f"{self.column} {'!=' if is_negated else '='} {text}"
        if len(codes) > max_categories:
            text += f" and {len(codes) - max_categories:,} more"
        return f"{self.column} {'not in' if is_negated else 'in'} {{{text}}}"


def narrow_condition(condition: Condition, node: int, is_left: bool) -> Condition:
    """Return the conjunction of `condition` and one branch of the split at `node`, on the same column."""
    tree = condition.column_info.tree
    allows_missing = condition.allows_missing and bool(tree.missing_go_to_left[node]) == is_left
    threshold = float(tree.threshold[node])
    if math.isnan(threshold):
        split = CategorySplit(node=node, is_left=is_left, previous=condition.category_splits)
        return condition._replace(allows_missing=allows_missing, category_splits=split)
    if is_left:
        return condition._replace(allows_missing=allows_missing, high=min(condition.high, threshold))
    return condition._replace(allows_missing=allows_missing, low=max(condition.low, threshold))
