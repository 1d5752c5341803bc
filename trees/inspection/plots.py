"""Matplotlib plots. Each function draws on `ax`, or on a new figure if it is None, and returns the axes."""

import textwrap
from typing import Any

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.display import escape_control_characters
from fastneighbors.core.parameters import check_count
from fastneighbors.core.plots import PLAIN_TEXT_OPTIONS, get_or_create_axes
from trees.inspection.formatting import make_number_formatter
from trees.inspection.rules import RuleExtractor
from trees.model.topology import LEAF

_BLUE = "#2b6cb0"
_ORANGE = "#dd6b20"
_GRAY = "#718096"
_FONT_SIZE_POINTS = 9
_MAX_LABEL_CHARACTERS = 48
_MAX_PLOTTED_NODES = 512
_MAX_FIGURE_INCHES = 100
_NODE_TEXT_WRAPPER = textwrap.TextWrapper(22, max_lines=5, placeholder=" ...", break_on_hyphens=False)
_NODE_TEXT_OPTIONS = {"ha": "center", "va": "center", "color": "black", **PLAIN_TEXT_OPTIONS}
_BAR_LABEL_BACKGROUND = {"facecolor": "white", "edgecolor": "none", "pad": 1}


def plot_importances(
    names: list[str], importances: Array, stds: Array | None, axis_label: str, top: int, ax: Any
) -> Any:
    """Draw a bar for each of the `top` largest `importances`, with error bars if `stds` is given."""
    order = np.argsort(-importances, kind="stable")[: check_count("top", top)]
    ax = _prepare_bar_axes([names[index] for index in order], axis_label, ax)
    ax.barh(range(len(order)), importances[order], xerr=None if stds is None else stds[order], color=_BLUE)
    return ax


def plot_contributions(
    names: list[str], contributions: list[float], baseline: float, axis_label: str, ax: Any
) -> Any:
    """Draw a waterfall chart: the first bar starts at `baseline`, and each other where the last one ended."""
    bar_ends = baseline + np.cumsum(contributions)
    format_number = make_number_formatter(contributions)
    ax = _prepare_bar_axes(names, axis_label, ax)
    ax.use_sticky_edges = False
    colors = [_BLUE if contribution > 0 else _ORANGE for contribution in contributions]
    bars = ax.barh(range(len(contributions)), contributions, left=bar_ends - contributions, color=colors)
    bar_labels = [format_number(contribution, "+") for contribution in contributions]
    ax.bar_label(bars, bar_labels, padding=4, fontsize=_FONT_SIZE_POINTS, bbox=_BAR_LABEL_BACKGROUND)
    ax.axvline(baseline, color=_GRAY, linestyle=":", zorder=0, label=f"baseline {format_number(baseline)}")
    ax.axvline(bar_ends[-1], color=_GRAY, zorder=0, label=f"this row {format_number(bar_ends[-1])}")
    ax.margins(x=0.18)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return ax


def plot_oob_curve(curve: Array, axis_label: str, ax: Any) -> Any:
    """Draw the out-of-bag score against the number of trees."""
    ax = get_or_create_axes(ax, (6, 3.5))
    ax.plot(np.arange(1, len(curve) + 1), curve, color=_BLUE, marker="." if len(curve) < 30 else None)
    ax.set(xlabel="Trees", ylabel=axis_label)
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.grid(alpha=0.3)
    return ax


def plot_tree(extractor: RuleExtractor, max_depth: int | None, ax: Any) -> Any:
    """Draw a box with each node's condition and prediction. It is dashed if its subtree is hidden."""
    tree = extractor.tree
    depths = tree.topology.depths
    plotted_depth = tree.max_depth
    if max_depth is not None:
        plotted_depth = min(check_count("max_depth", max_depth), plotted_depth)
    nodes = np.flatnonzero(depths <= plotted_depth).tolist()
    if len(nodes) > _MAX_PLOTTED_NODES:
        raise ValueError(
            f"The plot would have {len(nodes):,} nodes; the limit is {_MAX_PLOTTED_NODES}. Lower max_depth."
        )

    # Terminal nodes are evenly spaced, and every other node is centered above its children.
    terminal_nodes = [
        node for node in nodes if depths[node] == plotted_depth or tree.children_left[node] == LEAF
    ]
    x_positions = {node: index + 0.5 for index, node in enumerate(terminal_nodes)}
    for node in reversed(nodes):
        if node not in x_positions:
            left_x = x_positions[tree.children_left[node]]
            right_x = x_positions[tree.children_right[node]]
            x_positions[node] = (left_x + right_x) / 2

    n_slots = len(terminal_nodes)
    figure_width = min(1.75 * max(n_slots, 2), _MAX_FIGURE_INCHES)
    figure_height = min(1.5 * (plotted_depth + 1), _MAX_FIGURE_INCHES)
    ax = get_or_create_axes(ax, (figure_width, figure_height))
    ax.set(xlim=(0, n_slots), ylim=(plotted_depth + 0.5, -0.5))
    ax.set_axis_off()
    axes_width, axes_height = ax.get_figure().get_size_inches() * ax.get_position().size
    font_size = _FONT_SIZE_POINTS * min(
        1, axes_width / n_slots / 1.35, axes_height / (plotted_depth + 1) / 1.1
    )

    for node, color in zip(nodes, _compute_node_colors(extractor, nodes), strict=True):
        condition_text = "all rows"
        if node:
            parent = tree.parents[node]
            edge_x = [x_positions[parent], x_positions[node]]
            ax.plot(edge_x, [depths[parent], depths[node]], color=_GRAY, linewidth=1)
            condition_text = repr(extractor.get_branch_condition(node))
        is_truncated = depths[node] == plotted_depth and tree.children_left[node] != LEAF
        box = {
            "boxstyle": "round",
            "facecolor": color,
            "edgecolor": _GRAY,
            "linestyle": "--" if is_truncated else "-",
        }
        prediction, support = extractor.format_outcome(node)
        # Below a condition, a bare class such as False would read as the condition's result.
        lines = filter(
            None, [condition_text, f"predicts {prediction}", support, extractor.format_rates(node)]
        )
        text = "\n".join(_NODE_TEXT_WRAPPER.fill(escape_control_characters(line)) for line in lines)
        ax.text(x_positions[node], depths[node], text, fontsize=font_size, bbox=box, **_NODE_TEXT_OPTIONS)
    return ax


def _compute_node_colors(extractor: RuleExtractor, nodes: list[int]) -> Array:
    """Return RGB rows. The saturation shows a probability or the predicted value, and the hue the class."""
    from matplotlib import colormaps

    predictions = extractor.node_predictions[nodes, 0]
    class_index = extractor.class_indices[0]
    if (classes := extractor.model.classes) and class_index is None:
        hues = colormaps["tab10"](predictions % 10)[:, :3]
        probabilities = extractor.tree.value[nodes, 0].max(axis=1)
        uniform_probability = 1 / len(classes[0])
        saturations = (probabilities - uniform_probability) / (1 - uniform_probability or 1)
    else:
        # The colors span the range of the values, so that the rates of a rare class differ visibly.
        values = extractor.tree.value[nodes, 0, class_index or 0]
        hues = np.array(colormaps["tab10"]((class_index or 0) % 10)[:3])
        saturations = (values - values.min()) / (np.ptp(values) or 1)
    return np.clip(1 - 0.6 * saturations[:, None] * (1 - hues), 0, 1)


def _prepare_bar_axes(names: list[str], axis_label: str, ax: Any) -> Any:
    """Return axes with a labeled position for each horizontal bar, from top to bottom."""
    ax = get_or_create_axes(ax, (7, 1 + 0.3 * len(names)))
    tick_labels = [
        name if len(name) <= _MAX_LABEL_CHARACTERS else name[: _MAX_LABEL_CHARACTERS - 3] + "..."
        for name in map(escape_control_characters, names)
    ]
    ax.set_yticks(range(len(names)), tick_labels, **PLAIN_TEXT_OPTIONS)
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.set_xlabel(escape_control_characters(axis_label), **PLAIN_TEXT_OPTIONS)
    ax.spines[["top", "right"]].set_visible(False)
    return ax
