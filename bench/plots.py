"""Plots for the benchmark page. Each public function saves a PNG file and returns its Markdown link."""

from collections import defaultdict

from matplotlib.figure import Figure

from bench.contents import TABLES


def plot_ratios(ratios_by_title, output_directory):
    ax = _make_axes(len(ratios_by_title))
    for title, ratios in ratios_by_title.items():
        ax.scatter(ratios, [title] * len(ratios), s=18, c=["C0" if ratio >= 1 else "C3" for ratio in ratios])
    ax.axvline(1, color="gray")
    ax.set(xscale="log", xlabel="the rival's time or size divided by ours")
    ax.xaxis.set_major_formatter("{x:g}x")
    return _save_plot(ax, "ratios", "The ratio of each case", output_directory)


def plot_table(table_name, rows, output_directory):
    """Plot one of `TABLES`. Return an empty string if that table has no plot."""
    table = TABLES[table_name]
    if table_name == "recall":
        ax = _plot_curves(rows, "recall", "queries_per_second", xlabel="recall", ylabel="queries per second")
    elif table_name == "growth":
        ax = _plot_curves(rows, "n_rows", "seconds", xlabel="rows", ylabel="seconds", xscale="log")
    elif table_name == "memory":
        ax = _make_axes(len(rows))
        bars = ax.barh([row["case"] for row in rows], [row["build_ratio"] for row in rows])
        ax.bar_label(bars, fmt="{:.2f}x", label_type="center", color="white")
        ax.set(xlabel="peak memory while building, in multiples of the data")
    elif table_name.endswith("accuracy"):
        ax = _make_axes(len(rows))
        score_keys = [key for key in table.columns if key != "case"]
        for key, marker in zip(score_keys, "ox+1", strict=False):
            ax.plot(
                [row[key] for row in rows],
                [row["case"] for row in rows],
                marker,
                label=table.columns[key].title,
            )
        ax.set(xlabel="held-out accuracy or R²")
        ax.figure.legend(loc="outside upper center", ncols=3, fontsize=8)
    else:
        return ""
    return _save_plot(ax, table_name.replace(" ", "_"), table.heading, output_directory)


def _make_axes(n_labels=0):
    """Return new axes. If `n_labels` is positive, the y axis lists that many labels from top to bottom."""
    height = 1.2 + 0.25 * n_labels if n_labels else 3.6
    ax = Figure((7.5, height), layout="constrained").subplots()
    ax.yaxis.set_inverted(n_labels > 0)
    ax.grid(alpha=0.25)
    ax.set_axisbelow(True)
    return ax


def _plot_curves(rows, x_key, y_key, **axes_properties):
    curves = defaultdict(list)
    for row in rows:
        label = ", ".join(row[key] for key in ("case", "backend") if key in row)
        curves[label].append((row[x_key], row[y_key]))
    ax = _make_axes()
    for label, points in curves.items():
        ax.plot(*zip(*sorted(points), strict=True), marker="o", label=label)
    ax.set(yscale="log", **axes_properties)
    ax.figure.legend(loc="outside right upper", fontsize=8)
    return ax


def _save_plot(ax, name, caption, output_directory):
    (output_directory / "pictures").mkdir(exist_ok=True)
    ax.figure.savefig(output_directory / "pictures" / f"{name}.png", dpi=90)
    return f"![{caption}](pictures/{name}.png)"
