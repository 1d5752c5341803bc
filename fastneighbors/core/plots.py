"""Shared plotting helpers. matplotlib is imported only when a plot is drawn."""

from typing import Any

# Pass these wherever a user's text is drawn, so that text between dollar signs is not parsed as a formula.
PLAIN_TEXT_OPTIONS = {"parse_math": False, "usetex": False}


def get_or_create_axes(ax: Any, figsize: tuple[float, float] | None = None) -> Any:
    """Return `ax`, or the axes of a new figure if it is None."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "Plotting requires matplotlib, which the extra 'plot' installs: pip install '.[plot]'."
        ) from error
    return pyplot.subplots(figsize=figsize, layout="constrained")[1]
