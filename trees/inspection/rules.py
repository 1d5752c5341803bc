"""If-then rules of a tree: one for each leaf, or one for the decision path of a row."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.display import (
    TableDisplayMixin,
    TextTable,
    escape_control_characters,
    format_truncation_note,
)
from trees.inspection.conditions import ColumnInfo, Condition, narrow_condition
from trees.inspection.fitted_model import FittedModel
from trees.inspection.formatting import format_estimate, format_percentage, get_column_name, get_encoding
from trees.inspection.labels import ClassIndices
from trees.inspection.tree_view import TreeView
from trees.model.topology import LEAF

if TYPE_CHECKING:
    import pandas

_MAX_DISPLAYED_RULES = 50
_NO_CONDITIONS_TEXT = "always"
_ROOT = 0  # Nodes are numbered in preorder, so a left child also directly follows its parent.

# Two rates differ materially if they are this far apart, or if they or their complements have this ratio.
_MATERIAL_DIFFERENCE = 0.05
_MATERIAL_RATIO = 1.5
_NEGLIGIBLE_FRACTION = 0.1  # Of the overall rate. A smaller difference is not material at any ratio.


class Rule:
    """The conditions that lead to one node of a tree, and the prediction there.

    Rules are created by a tree's `rules` and by `Explanation.paths`.

    Parameters
    ----------
    conditions : tuple of Condition
        A row reaches `node` if it satisfies all of them.
    node : int
        Index of the node in the tree's `tree_`.
    extractor : RuleExtractor
        Gives access to the tree.

    Attributes
    ----------
    conditions : tuple of Condition
        A row reaches `node` if it satisfies all of them.
    node : int
        Index of the node in the tree's `tree_`.
    prediction : object
        The predicted class or value.
    label : object
        The class that `probability` refers to.
    probability : float
        The probability of `label`.
    n_rows : int
        Number of training rows in the node.

    Examples
    --------
    >>> from trees import DecisionTreeRegressor
    >>> rule = DecisionTreeRegressor().fit([[1], [3]], [10, 20]).rules()[1]
    >>> rule
    x0 > 2: 20, 1 row
    >>> rule.prediction, rule.n_rows
    (20.0, 1)
    """

    __slots__ = ("_extractor", "conditions", "node")

    def __init__(self, conditions: tuple[Condition, ...], node: int, extractor: RuleExtractor) -> None:
        self.conditions = conditions
        self.node = node
        self._extractor = extractor

    @property
    def prediction(self) -> Any:
        """The prediction for rows that satisfy the rule.

        Returns
        -------
        object
            A class label or a float, or a tuple of them with several outputs.
        """
        return self._extractor.get_prediction(self.node)

    @property
    def label(self) -> Any:
        """The class that was requested, or else the positive one of two, or else the predicted one.

        Returns
        -------
        object
            A class label, or a tuple of them with several outputs. None for a regressor.
        """
        return _unwrap_outputs([label for label, _ in self._extractor.list_rates(self.node)])

    @property
    def probability(self) -> Any:
        """The probability of `label`, which is its weighted rate among the node's training rows.

        Returns
        -------
        float, tuple of float or None
            A tuple with several outputs. None for a regressor.
        """
        return _unwrap_outputs([rate for _, rate in self._extractor.list_rates(self.node)])

    @property
    def n_rows(self) -> int:
        """The number of training rows that satisfy the rule.

        Returns
        -------
        int
            The node's `n_node_samples`.
        """
        return int(self._extractor.tree.n_node_samples[self.node])

    def __repr__(self) -> str:
        return escape_control_characters(": ".join(self._format_clauses()))

    def _format_clauses(self) -> tuple[str, str]:
        """Return the text of the "if" clause and of the "then" clause."""
        if_clause = ", ".join(map(repr, self.conditions)) or _NO_CONDITIONS_TEXT
        outcome = ", ".join(self._extractor.format_outcome(self.node))
        return if_clause, "; ".join(filter(None, [outcome, self._extractor.format_rates(self.node)]))

    def _format_complete_conditions(self) -> str:
        """Return the text of the "if" clause, without truncating any set of categories."""
        texts = (condition._format_text(max_categories=None) for condition in self.conditions)
        return ", ".join(texts) or _NO_CONDITIONS_TEXT


class RuleList(TableDisplayMixin, Sequence[Rule]):
    """A read-only sequence of rules. `print` shows all of them, and `repr` or a notebook the first 50.

    Parameters
    ----------
    rules : list of Rule
        The rules, in order.

    Examples
    --------
    >>> from trees import DecisionTreeRegressor
    >>> rules = DecisionTreeRegressor().fit([[1], [3]], [10, 20]).rules()
    >>> len(rules)
    2
    >>> print(rules)
    x0 <= 2: 10, 1 row
    x0 > 2: 20, 1 row
    """

    def __init__(self, rules: list[Rule]) -> None:
        self._rules = rules

    def __len__(self) -> int:
        return len(self._rules)

    def __getitem__(self, index: Any) -> Any:
        return RuleList(self._rules[index]) if isinstance(index, slice) else self._rules[index]

    def to_pandas(self) -> pandas.DataFrame:
        """Return a data frame with one row for each rule.

        Returns
        -------
        pandas.DataFrame
            The columns are "conditions" (as text, with complete sets of categories), "prediction", "label"
            and "probability" (these two only for a classifier), "n_rows" and "node".
        """
        import pandas

        names = ["prediction", "label", "probability", "n_rows", "node"]
        if self._rules and self._rules[0].probability is None:
            del names[1:3]
        columns = {name: [getattr(rule, name) for rule in self._rules] for name in names}
        conditions = [rule._format_complete_conditions() for rule in self._rules]
        return pandas.DataFrame({"conditions": conditions} | columns)

    def __str__(self) -> str:
        return "\n".join(map(repr, self._rules))

    def __repr__(self) -> str:
        notes = format_truncation_note(_MAX_DISPLAYED_RULES, len(self), "rules")
        return "\n".join([str(self[:_MAX_DISPLAYED_RULES]), *(note.to_text() for note in notes)])

    def _build_tables(self) -> list[TextTable]:
        rows = [rule._format_clauses() for rule in self._rules[:_MAX_DISPLAYED_RULES]]
        notes = format_truncation_note(_MAX_DISPLAYED_RULES, len(self), "rules")
        return [TextTable("", ["if", "then"], rows), *notes]


class RuleExtractor:
    """Builds the rules and the node descriptions of a model that has one tree."""

    def __init__(self, model: FittedModel, class_indices: ClassIndices) -> None:
        self.model = model
        self.class_indices = class_indices
        self.tree = TreeView(model)

    @cached_property
    def node_predictions(self) -> Array:
        """The predicted value or class index, of shape (n_nodes, n_outputs)."""
        return self.tree.value.argmax(axis=2) if self.model.is_classifier else self.tree.value[:, :, 0]

    def extract_rules(self, simplify: bool) -> RuleList:
        """Return a rule for each leaf, in which all splits on one column are merged into one condition.

        With `simplify`, a subtree whose leaves all predict the same, at similar rates, counts as a leaf.
        """
        tree = self.tree
        is_terminal = self._find_uniform_subtrees() if simplify else tree.children_left == LEAF
        rules = []
        pending = [(_ROOT, dict[int, Condition]())]
        while pending:
            node, conditions = pending.pop()
            if is_terminal[node]:
                rules.append(Rule(tuple(conditions.values()), node, self))
                continue
            column = int(tree.feature[node])
            parent_condition = conditions.get(column) or self._create_empty_condition(column)
            for is_left, children in ((False, tree.children_right), (True, tree.children_left)):
                condition = narrow_condition(parent_condition, node, is_left)
                pending.append((int(children[node]), conditions | {column: condition}))
        return RuleList(rules)

    def extract_path(self, leaf: int, encoded_row: Array) -> Rule:
        """Return a rule with one condition for each split from the root to `leaf`, which the row reaches."""
        conditions = []
        node = leaf
        while node != _ROOT:
            parent = int(self.tree.parents[node])
            value = float(encoded_row[self.tree.feature[parent]])
            conditions.append(self.get_branch_condition(node)._replace(value=value))
            node = parent
        return Rule(tuple(reversed(conditions)), leaf, self)

    def get_branch_condition(self, node: int) -> Condition:
        """Return the condition that leads to `node` from its parent."""
        parent = int(self.tree.parents[node])
        condition = self._create_empty_condition(int(self.tree.feature[parent]))
        return narrow_condition(condition, parent, is_left=node == parent + 1)

    def get_prediction(self, node: int) -> Any:
        """Return the class label or the value at `node`, or a tuple of them with several outputs."""
        outputs = self.node_predictions[node].tolist()
        if self.model.classes:
            outputs = [labels[code] for labels, code in zip(self.model.classes, outputs, strict=True)]
        return _unwrap_outputs(outputs)

    def list_rates(self, node: int) -> list[tuple[Any, float]]:
        """Return the described class of each output with its probability at `node`, or [] for a regressor."""
        rates = []
        for output, labels in enumerate(self.model.classes or ()):
            class_index = self.class_indices[output]
            code = self.node_predictions[node, output] if class_index is None else class_index
            rates.append((labels[code], float(self.tree.value[node, output, code])))
        return rates

    def format_rates(self, node: int) -> str:
        """Return the text of `list_rates`, or "" if every output describes its predicted class."""
        if all(class_index is None for class_index in self.class_indices):
            return ""
        return ", ".join(f"{format_percentage(rate)} {label}" for label, rate in self.list_rates(node))

    def format_outcome(self, node: int) -> tuple[str, str]:
        """Return the text of the prediction at `node`, and of the training rows that support it."""
        format_prediction = str if self.model.is_classifier else format_estimate
        n_rows = int(self.tree.n_node_samples[node])
        support = "1 row" if n_rows == 1 else f"{n_rows:,} rows"
        if self.tree.n_outputs > 1:
            return f"({', '.join(map(format_prediction, self.get_prediction(node)))})", support
        if self.model.is_classifier:
            stats = self.model.ensemble.tree_stats[0]
            probability = self.tree.value[node].max()
            weight = self.tree.weighted_n_node_samples[node]
            # With fractional weights or monotonic constraints, `probability * weight` is not a row count.
            if not stats.sampler.has_integer_weights or stats.gains is not None:
                support = f"{probability:.0%} in {support}"
            elif stats.sampler.n_bootstrap_samples:
                support = f"{probability * weight:,.0f} of {weight:,.0f} drawn"
            else:
                support = f"{probability * weight:,.0f} of {support}"
        return format_prediction(self.get_prediction(node)), support

    def _create_empty_condition(self, column: int) -> Condition:
        """Return a condition on `column` that every value satisfies."""
        column_info = ColumnInfo(
            name=get_column_name(self.model.schema, column),
            encoding=get_encoding(self.model.schema, column),
            has_missing=bool(self.model.ensemble.has_missing[column]),
            tree=self.tree,
        )
        return Condition(column_info)

    def _find_uniform_subtrees(self) -> Array:
        """Return bool[n_nodes], true for each node whose leaves all predict the same, at similar rates."""
        topology = self.tree.topology
        is_leaf = self.tree.children_left == LEAF
        leaf_predictions = self.node_predictions[is_leaf]
        n_changes = np.r_[0, np.cumsum((leaf_predictions[1:] != leaf_predictions[:-1]).any(axis=1))]
        is_uniform = n_changes[topology.first_leaf] == n_changes[topology.last_leaf]
        nodes = np.flatnonzero(is_uniform & ~is_leaf)
        if self.model.is_classifier and len(nodes):
            bounds = np.column_stack([topology.first_leaf[nodes], topology.last_leaf[nodes] + 1]).ravel()
            # `reduceat` needs an entry at the end of the last range.
            leaf_nodes = np.r_[np.flatnonzero(is_leaf), _ROOT]
            for output, class_index in enumerate(self.class_indices):
                rates = self.tree.value[:, output, slice(None) if class_index is None else [class_index]]
                low = np.minimum.reduceat(rates[leaf_nodes], bounds)[::2]
                high = np.maximum.reduceat(rates[leaf_nodes], bounds)[::2]
                is_uniform[nodes] &= ~_differ_materially(low, high, rates[_ROOT]).any(axis=1)
        return is_uniform


def _differ_materially(low: Array, high: Array, overall_rates: Array) -> Array:
    """Compare two rates of each class. The ratio matters for a rare class, as in 0.5% against 3%."""
    has_large_ratio = (high > _MATERIAL_RATIO * low) | (1 - low > _MATERIAL_RATIO * (1 - high))
    is_negligible = high - low <= _NEGLIGIBLE_FRACTION * np.minimum(overall_rates, 1 - overall_rates)
    return (high - low > _MATERIAL_DIFFERENCE) | (has_large_ratio & ~is_negligible)


def _unwrap_outputs(outputs: list[Any]) -> Any:
    """Return the only item of `outputs`, a tuple of several, or None if there is none."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None
