"""The result of `explain`: the predictions, SHAP values and decision paths of some rows."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import Table
from fastneighbors.core.display import TableDisplayMixin, TextTable, format_truncation_note
from fastneighbors.core.parameters import check_count, is_integer, raise_invalid_parameter
from trees.inspection.fitted_model import FittedModel, convert_to_predictions
from trees.inspection.formatting import (
    format_estimate,
    format_value,
    get_column_name,
    get_encoding,
    make_number_formatter,
)
from trees.inspection.input_columns import InputColumns
from trees.inspection.labels import ClassIndices, find_class_index
from trees.inspection.rules import Rule, RuleExtractor, RuleList
from trees.model.link import apply_links
from trees.model.output_shapes import reorder_columns, shape_contributions, unwrap_single_output
from trees.prediction.predict import find_leaf_nodes, predict_means

if TYPE_CHECKING:
    import pandas

_MAX_DISPLAYED_PATH_ROWS = 100
_MAX_DISPLAYED_VOTE_ROWS = 10
_MAX_DISPLAYED_COLUMNS = 12
_MAX_DISPLAYED_CLASSES = 5


class ExplanationOptions(NamedTuple):
    """How an explanation presents its results."""

    input_columns: InputColumns  # The columns of the table that the user passed.
    class_indices: ClassIndices  # The class that is explained in each output.
    show_votes: bool  # Whether printing shows a table of contributions for each row.
    show_paths: bool  # Whether printing shows the decision paths.


class _Contribution(NamedTuple):
    """One line in the breakdown of a prediction."""

    column_name: str  # A column's display name, or a count of the remaining columns.
    value_text: str  # The row's value in that column, or "" for the remaining columns.
    shap_value: float  # The contribution to the prediction.


class Explanation(TableDisplayMixin):
    """The predictions of a tree or a forest for some rows, with the reasons for them.

    It is created by `explain`. Index or slice it to select rows. Each attribute is computed on first use.
    `baseline + contributions.sum(axis=1)` equals `votes`.

    Parameters
    ----------
    model : FittedModel
        The model to explain.
    table : Table
        The encoded rows, in one dense part.
    row_indices : range
        The index of each row in the table that was passed to `explain`.
    options : ExplanationOptions
        The columns of that table, the class that is explained, and what printing shows.

    Attributes
    ----------
    prediction : ndarray
        The result of `predict`.
    votes : ndarray or list of ndarray
        The result of `predict_proba`, or of a regressor's `predict`.
    baseline : float, ndarray or list of ndarray
        The model's `expected_value_`.
    contributions : ndarray or list of ndarray
        The result of `shap_values`.

    References
    ----------
    S. Lundberg et al., "From local explanations to global understanding with explainable AI for trees",
    Nature Machine Intelligence 2, 2020.

    Examples
    --------
    >>> from trees import DecisionTreeRegressor
    >>> explanation = DecisionTreeRegressor().fit([[1], [3]], [10, 20]).explain([[5]])
    >>> float(explanation.baseline), explanation.contributions.round(6).tolist()
    (15.0, [[5.0]])
    >>> print(explanation.paths())
    x0 > 2: 20, 1 row
    """

    def __init__(
        self, model: FittedModel, table: Table, row_indices: range, options: ExplanationOptions
    ) -> None:
        self._model = model
        self._table = table
        self._row_indices = row_indices
        self._options = options

    def __len__(self) -> int:
        return len(self._row_indices)

    def __getitem__(self, index: int | slice) -> Explanation:
        if not isinstance(index, slice):
            row = range(len(self))[index]  # This checks the bounds and resolves a negative index.
            index = slice(row, row + 1)
        if index.indices(len(self)) == (0, len(self), 1):
            return self
        table = replace(self._table, parts=[self._table.parts[0][index]])
        return Explanation(self._model, table, self._row_indices[index], self._options)

    @property
    def prediction(self) -> Array:
        """The model's `predict` for the rows.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_outputs)
            Class labels or values.
        """
        return convert_to_predictions(self._means, self._model.classes)

    @property
    def votes(self) -> Any:
        """The quantity that is explained: `predict_proba` for a classifier, and `predict` for a regressor.

        Returns
        -------
        ndarray or list of ndarray
            The same shape as the result of that method.
        """
        return unwrap_single_output(self._means) if self._model.is_classifier else self.prediction

    @property
    def baseline(self) -> Any:
        """The model's `expected_value_`, from which the contributions start.

        Returns
        -------
        float, ndarray or list of ndarray
            The shape of `votes` for one row.
        """
        return shape_contributions(self._model.compute_expected_values(), self._model.is_classifier)

    @cached_property
    def contributions(self) -> Any:
        """The model's `shap_values` for the rows.

        Returns
        -------
        ndarray or list of ndarray
            Shape (n_rows, n_columns), with a last axis for classes or several outputs. The columns are those
            of the table that was passed to `explain`.
        """
        return shape_contributions(self._input_shap_values, self._model.is_classifier)

    def paths(self, row: int = 0) -> RuleList:
        """Return the decision path of one row in each tree.

        Parameters
        ----------
        row : int, default=0
            Index of the row within this explanation.

        Returns
        -------
        RuleList
            One rule for each tree, with a condition for each split from the root to the row's leaf.
        """
        return RuleList(
            [
                self._extract_path(row, tree_index, self._create_extractor(tree_index))
                for tree_index in range(len(self._model.ensemble))
            ]
        )

    def to_pandas(self, *, output: int = 0) -> pandas.DataFrame:
        """Return a data frame with the contribution of each column to each row. This requires pandas.

        Parameters
        ----------
        output : int, default=0
            Index of the output to explain.

        Returns
        -------
        pandas.DataFrame
            Indexed by ("row", "column"), where a row is its position in `X`. The columns are "value",
            "contribution" and, for a classifier, "label", which is the class that is explained.
        """
        import pandas

        class_indices = self._select_classes(self._check_output(output))
        shap_values = self._input_shap_values[output][np.arange(len(self)), :, class_indices]
        input_columns = self._options.input_columns
        values = input_columns.read_values(self._table.schema, self._table.parts[0], self._row_indices)
        columns = {"value": values.ravel(), "contribution": shap_values.ravel()}
        if self._model.classes:
            columns["label"] = self._model.classes[output][class_indices].repeat(shap_values.shape[1])
        levels = [self._row_indices, input_columns.names]
        return pandas.DataFrame(columns, pandas.MultiIndex.from_product(levels, names=["row", "column"]))

    def to_shap(self, *, output: int = 0) -> Any:
        """Convert the explanation for the plots of the package shap, which must be installed.

        Parameters
        ----------
        output : int, default=0
            Index of the output to explain.

        Returns
        -------
        shap.Explanation
            Its `values` have shape (n_rows, n_columns), with a last axis for classes if there are more than
            two and `explain` got no `label`. Its `data` holds the table's own values, with dates as
            fractional years and other times as seconds. In `display_data`, those print as in the table.
        """
        import shap

        class_index = self._options.class_indices[self._check_output(output)]
        labels = self._model.classes[output] if self._model.classes else ()
        has_class_axis = class_index is None and len(labels) > 1
        selection = slice(None) if has_class_axis else class_index or 0
        baseline = self._expected_values[output][selection]
        columns = self._options.input_columns
        data, display_data = columns.read_plot_values(
            self._table.schema, self._table.parts[0], self._row_indices
        )
        return shap.Explanation(
            values=self._input_shap_values[output][:, :, selection].copy(),
            base_values=np.full((len(self), *baseline.shape), baseline),
            data=data,
            display_data=display_data,
            feature_names=list(columns.names),
            output_names=list(map(str, labels)) if has_class_axis else None,
        )

    def plot(
        self,
        row: int = 0,
        *,
        label: Any = None,
        output: int = 0,
        top: int = _MAX_DISPLAYED_COLUMNS,
        ax: Any = None,
    ) -> Any:
        """Draw a waterfall chart of the contributions that lead from the baseline to one row's vote.

        Parameters
        ----------
        row : int, default=0
            Index of the row within this explanation.
        label : class label or None, default=None
            Class whose probability is explained. None means the class of `explain`. A regressor needs None.
        output : int, default=0
            Index of the output to explain.
        top : int, default=12
            Number of columns to show individually. The others are summed into one bar.
        ax : matplotlib.axes.Axes or None, default=None
            Axes to draw on. None creates a figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes with the chart.
        """
        from trees.inspection import plots

        single_row = self[row]
        classes = self._model.classes
        class_index = single_row._select_classes(self._check_output(output))[0]
        if label is not None:
            class_index = find_class_index(label, classes[output] if classes else None)
        contributions = single_row._list_contributions(0, output, class_index, check_count("top", top))
        bar_labels = [
            f"{item.column_name} = {item.value_text}" if item.value_text else item.column_name
            for item in contributions
        ]
        shap_values = [item.shap_value for item in contributions]
        baseline = single_row._expected_values[output][class_index]
        axis_label = f"Vote for {classes[output][class_index]}" if classes else "Prediction"
        return plots.plot_contributions(bar_labels, shap_values, baseline, axis_label, ax)

    @cached_property
    def _means(self) -> list[Array]:
        model = self._model
        return apply_links(model.links, predict_means(model.ensemble, self._table, model.n_jobs))

    @cached_property
    def _shap_values(self) -> list[Array]:
        return self._model.compute_shap_values(self._table)

    @property
    def _input_shap_values(self) -> list[Array]:
        columns = self._options.input_columns
        return reorder_columns(self._shap_values, columns.model_indices, len(columns.names))

    @cached_property
    def _expected_values(self) -> list[Array]:
        return self._model.compute_expected_values()

    @cached_property
    def _leaf_nodes(self) -> Array:
        return find_leaf_nodes(self._model.ensemble, self._table, self._model.n_jobs)

    def _check_output(self, output: int) -> int:
        if not (is_integer(output) and 0 <= output < self._model.n_outputs):
            raise_invalid_parameter("output", output, f"an integer from 0 to {self._model.n_outputs - 1}")
        return output

    def _select_classes(self, output: int) -> Array:
        """Return the index of the class that is explained in each row, or zeros for a regressor."""
        class_index = self._options.class_indices[output]
        return self._means[output].argmax(axis=1) if class_index is None else np.full(len(self), class_index)

    def _create_extractor(self, tree_index: int) -> RuleExtractor:
        return RuleExtractor(self._model.select_tree(tree_index), self._options.class_indices)

    def _extract_path(self, row: int, tree_index: int, extractor: RuleExtractor) -> Rule:
        return extractor.extract_path(int(self._leaf_nodes[row, tree_index]), self._table.parts[0][row])

    def _list_contributions(
        self, row: int, output: int, class_index: int, n_listed: int
    ) -> list[_Contribution]:
        """Return the `n_listed` largest contributions by magnitude, and then the sum of the others."""
        schema = self._table.schema
        encoded_row = self._table.parts[0][row]
        shap_values = self._shap_values[output][row, :, class_index]
        columns = np.argsort(-np.abs(shap_values), kind="stable").tolist()
        if len(columns) == n_listed + 1:  # Naming the last column takes no more space than summing it.
            n_listed += 1
        contributions = [
            _Contribution(
                column_name=get_column_name(schema, column),
                value_text=format_value(get_encoding(schema, column), encoded_row[column]),
                shap_value=shap_values[column],
            )
            for column in columns[:n_listed]
        ]
        if other_columns := columns[n_listed:]:
            contributions.append(
                _Contribution(
                    column_name=f"{len(other_columns):,} other columns",
                    value_text="",
                    shap_value=shap_values[other_columns].sum(),
                )
            )
        return contributions

    def _build_vote_table(self, row: int, output: int) -> TextTable:
        means = self._means[output][row]
        class_index = self._select_classes(output)[row]
        title = f"Row {self._row_indices[row]}"
        if self._model.n_outputs > 1:
            title += f", output {output}"
        if self._model.classes:
            labels = self._model.classes[output]
            top_classes = np.argsort(-means, kind="stable")[:_MAX_DISPLAYED_CLASSES]
            votes = ", ".join(f"{labels[index]} {means[index]:.1%}" for index in top_classes if means[index])
            title += f": {labels[means.argmax()]} (votes: {votes})"
            heading = f"vote for {labels[class_index]}"
        else:
            title += f": {format_estimate(means[0])}"
            heading = "prediction"

        contributions = self._list_contributions(row, output, class_index, _MAX_DISPLAYED_COLUMNS)
        format_number = make_number_formatter([item.shap_value for item in contributions])
        rows = [
            ["baseline", "", format_number(self._expected_values[output][class_index])],
            *(
                [item.column_name, item.value_text, format_number(item.shap_value, "+")]
                for item in contributions
            ),
            ["total", "", format_number(means[class_index])],
        ]
        return TextTable(title, ["column", "value", heading], rows, "<<>")

    def _build_tables(self) -> list[TextTable]:
        tables = []
        if self._options.show_votes:
            displayed = self[:_MAX_DISPLAYED_VOTE_ROWS]
            for row in range(len(displayed)):
                tables += [
                    displayed._build_vote_table(row, output) for output in range(self._model.n_outputs)
                ]
                if self._options.show_paths:
                    paths = [[str(index), repr(path)] for index, path in enumerate(displayed.paths(row))]
                    tables.append(TextTable("", ["tree", "path"], paths, ">"))
        else:
            displayed = self[:_MAX_DISPLAYED_PATH_ROWS]
            extractor = self._create_extractor(0)
            paths = [
                [str(input_row), repr(displayed._extract_path(row, 0, extractor))]
                for row, input_row in enumerate(displayed._row_indices)
            ]
            tables.append(TextTable("", ["row", "path"], paths, ">"))
        return tables + format_truncation_note(len(displayed), len(self), "rows")
