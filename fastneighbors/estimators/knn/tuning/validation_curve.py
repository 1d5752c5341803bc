"""The leave-one-out score of every candidate k and weighting, as users see it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fastneighbors.core.arrays import Array
from fastneighbors.core.display import TableDisplayMixin, TextTable

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False)
class ValidationCurve(TableDisplayMixin):
    """The leave-one-out score of each candidate `n_neighbors` and `weights`, at the chosen scale.

    It is the `validation_curve_` attribute of `KNNClassifier` and `KNNRegressor`, and prints as a table.

    Parameters
    ----------
    n_neighbors : ndarray of shape (n_candidates,)
        The values of k that were validated, in increasing order.
    scores : dict of str to ndarray of shape (n_candidates,)
        For each weighting ("uniform", "distance", or "given" for a function), the score of each k.
        Higher is better.
    scoring : str
        Name of the score: "Brier skill" or "R²" by default, the name of a scikit-learn scorer, or "score"
        for a function.

    Attributes
    ----------
    n_neighbors, scores, scoring
        The parameters, as read-only attributes.

    Examples
    --------
    >>> from fastneighbors import KNNRegressor
    >>> X = [[0], [1], [2], [3], [4], [5]]
    >>> curve = KNNRegressor(scale=None).fit(X, [0, 1, 2, 3, 4, 5]).validation_curve_
    >>> curve.n_neighbors.tolist()
    [1, 2, 3, 4]
    >>> list(curve.scores)
    ['uniform', 'distance']
    """

    n_neighbors: Array
    scores: dict[str, Array]
    scoring: str

    def to_pandas(self) -> pandas.DataFrame:
        """Return a data frame of the scores.

        Returns
        -------
        pandas.DataFrame
            Indexed by "n_neighbors", with a column for each weighting.
        """
        import pandas

        return pandas.DataFrame(self.scores, pandas.Index(self.n_neighbors, name="n_neighbors"))

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the score against k, with one line for each weighting.

        Parameters
        ----------
        ax : matplotlib.axes.Axes or None, default=None
            Axes to draw on. None creates a figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that hold the plot.
        """
        from fastneighbors.core.plots import PLAIN_TEXT_OPTIONS, get_or_create_axes

        axes = get_or_create_axes(ax)
        for name, scores in self.scores.items():
            axes.plot(self.n_neighbors, scores, marker=".", label=f"{name} weights")
        axes.set(xlabel="neighbors", xscale="log")
        axes.set_ylabel(f"leave-one-out {self.scoring}", **PLAIN_TEXT_OPTIONS)
        if self.scores:
            axes.legend()
        return axes

    def _build_tables(self) -> list[TextTable]:
        rows = [
            [str(k), *(f"{scores[index]:.4f}" for scores in self.scores.values())]
            for index, k in enumerate(self.n_neighbors)
        ]
        return [TextTable(f"Leave-one-out {self.scoring}", ["k", *self.scores], rows, ">>>")]
