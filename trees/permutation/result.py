"""The result of `permutation_importance`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.display import TableDisplayMixin, TextTable

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, repr=False, eq=False)
class PermutationImportance(TableDisplayMixin):
    """The decrease in score for each permuted column or group of columns. It prints as a sorted table.

    As with scikit-learn's result, `importances`, `importances_mean` and `importances_std` are also keys.

    Parameters
    ----------
    names : list of str
        Name of each column or group.
    importances : ndarray of shape (n_groups, n_repeats)
        `baseline_score` minus the score after each permutation.
    baseline_score : float
        The score without any permutation.
    oob : bool
        Whether each training row was scored only by the trees that were not trained on it.

    Attributes
    ----------
    importances_mean : ndarray of shape (n_groups,)
        Mean of `importances` over the repeats.
    importances_std : ndarray of shape (n_groups,)
        Standard deviation of `importances` over the repeats.

    Examples
    --------
    >>> from trees import DecisionTreeRegressor, permutation_importance
    >>> X = [[row, 0] for row in range(20)]
    >>> y = list(range(20))
    >>> result = permutation_importance(DecisionTreeRegressor().fit(X, y), X, y, n_repeats=3)
    >>> result.names, result.importances.shape, result.baseline_score
    (['x0', 'x1'], (2, 3), 1.0)
    """

    names: list[str]
    importances: Array
    baseline_score: float
    oob: bool

    @property
    def importances_mean(self) -> Array:
        """The mean of `importances` over the repeats.

        Returns
        -------
        ndarray of shape (n_groups,)
            Means, in the order of `names`.
        """
        return self.importances.mean(axis=1)

    @property
    def importances_std(self) -> Array:
        """The standard deviation of `importances` over the repeats.

        Returns
        -------
        ndarray of shape (n_groups,)
            Standard deviations, in the order of `names`.
        """
        return self.importances.std(axis=1)

    def __getitem__(self, name: str) -> Array:
        if name not in ("importances", "importances_mean", "importances_std"):
            raise KeyError(name)
        return getattr(self, name)

    def to_pandas(self) -> pandas.DataFrame:
        """Return a data frame with one row for each column or group, in the order of `names`.

        Returns
        -------
        pandas.DataFrame
            Indexed by name, with the columns "mean" and "std".
        """
        import pandas

        columns = {"mean": self.importances_mean, "std": self.importances_std}
        return pandas.DataFrame(columns, pandas.Index(self.names, name="column"))

    def plot(self, *, top: int = 20, ax: Any = None) -> Any:
        """Draw a bar chart of the largest mean importances, with their standard deviations.

        Parameters
        ----------
        top : int, default=20
            Maximum number of columns or groups to show.
        ax : matplotlib.axes.Axes or None, default=None
            Axes to draw on. None creates a figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes with the chart.
        """
        from trees.inspection import plots

        axis_label = "Drop in score when shuffled" + (", out of bag" if self.oob else "")
        return plots.plot_importances(
            self.names, self.importances_mean, self.importances_std, axis_label, top, ax
        )

    def _build_tables(self) -> list[TextTable]:
        means = self.importances_mean
        stds = self.importances_std
        rows = [
            [self.names[index], f"{means[index]:.4g}", f"{stds[index]:.2g}"]
            for index in np.argsort(-means, kind="stable")
        ]
        method = (
            "out of bag" if self.oob else "with the whole model, so valid only for rows that it never saw"
        )
        title = f"Drop from a score of {self.baseline_score:.4g}, {method}"
        return [TextTable(title, ["shuffled", "mean", "std"], rows, "<>>")]
