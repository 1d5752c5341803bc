"""The result of `explain`: the neighbors that produced each prediction."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fastneighbors.core.arrays import Array
from fastneighbors.core.display import TableDisplayMixin, TextTable, format_truncation_note
from fastneighbors.estimators.knn.row_labels import format_row_label

if TYPE_CHECKING:
    import pandas

_MAX_PRINTED_QUERIES = 5
_MAX_PRINTED_NEIGHBORS = 15


@dataclass(frozen=True, repr=False)
class NeighborExplanation(TableDisplayMixin):
    """The neighbors that produced each prediction, nearest first.

    `KNNClassifier.explain` and `KNNRegressor.explain` return it. It prints as one table per query, for up to
    5 queries and 15 neighbors. Index it with an integer, a slice or an array to select queries.

    Parameters
    ----------
    predictions : ndarray of shape (n_queries,) or (n_queries, n_outputs)
        The result of `predict`.
    rows : ndarray of shape (n_queries, n_neighbors)
        Position of each neighbor among the training rows.
    distances : ndarray of shape (n_queries, n_neighbors)
        Distance from the query to each neighbor, after scaling.
    labels : ndarray of shape (n_queries, n_neighbors) or (n_queries, n_neighbors, n_outputs)
        Target of each neighbor.
    shares : ndarray of shape (n_queries, n_neighbors)
        Fraction of the vote that each neighbor has. Each query's fractions sum to 1.
    row_labels : ndarray of shape (n_queries, n_neighbors)
        The pandas index label of each neighbor, or its position if the training rows had no index.
    query_labels : ndarray of shape (n_queries,)
        The pandas index label of each query, or its position.

    Attributes
    ----------
    predictions, rows, distances, labels, shares, row_labels, query_labels : ndarray
        The parameters, as read-only attributes.

    Examples
    --------
    >>> from fastneighbors import KNNClassifier
    >>> model = KNNClassifier(2, "uniform", None).fit([[0], [1], [5], [6]], ["a", "a", "b", "b"])
    >>> explanation = model.explain([[5.25]])
    >>> explanation.rows.tolist()
    [[2, 3]]
    >>> explanation.shares.tolist()
    [[0.5, 0.5]]
    """

    predictions: Array
    rows: Array
    distances: Array
    labels: Array
    shares: Array
    row_labels: Array
    query_labels: Array

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, queries: Any) -> NeighborExplanation:
        if not isinstance(queries, slice) and not hasattr(queries, "__len__"):
            queries = [queries]  # An integer must keep the query axis.
        return NeighborExplanation(**{name: array[queries] for name, array in vars(self).items()})

    def to_pandas(self) -> pandas.DataFrame:
        """Return a data frame with one row for each neighbor of each query.

        Returns
        -------
        pandas.DataFrame
            Indexed by ("query", "rank"). The columns are "row" (the neighbor's index label, for `loc`),
            "distance", "label", "share" (its fraction of the vote) and "position" (for `iloc`).
        """
        import pandas

        index = pandas.MultiIndex.from_product(map(range, self.rows.shape), names=["query", "rank"])
        columns = {
            "row": self.row_labels.ravel(),
            "distance": self.distances.ravel(),
            "label": list(self.labels.reshape(self.rows.size, *self.labels.shape[2:])),
            "share": self.shares.ravel(),
            "position": self.rows.ravel(),
        }
        return pandas.DataFrame(columns, index)

    def _build_tables(self) -> list[TextTable]:
        tables = [self._build_query_table(query) for query in range(min(len(self), _MAX_PRINTED_QUERIES))]
        note = format_truncation_note(
            _MAX_PRINTED_QUERIES, len(self), "queries", "to_pandas() lists them all."
        )
        return tables + note

    def _build_query_table(self, query: int) -> TextTable:
        lines = [
            [
                format_row_label(self.row_labels[query, rank]),
                f"{self.distances[query, rank]:.4g}",
                _format_target(self.labels[query, rank]),
                f"{self.shares[query, rank]:.1%}",
            ]
            for rank in range(min(self.rows.shape[1], _MAX_PRINTED_NEIGHBORS))
        ]
        omitted_fractions = self.shares[query, _MAX_PRINTED_NEIGHBORS:]
        if len(omitted_fractions):
            lines.append([f"{len(omitted_fractions):,} more", "", "", f"{omitted_fractions.sum():.1%}"])
        query_label = format_row_label(self.query_labels[query])
        title = f"Query {query_label}: {_format_target(self.predictions[query])}"
        return TextTable(title, ["row", "distance", "label", "share"], lines, ">><>")


def _format_target(target: Any) -> str:
    """Format a label, a number, or an array with one of them for each output."""
    if getattr(target, "ndim", 0):
        return ", ".join(map(_format_target, target))
    return f"{target:.6g}" if isinstance(target, float) else str(target)
