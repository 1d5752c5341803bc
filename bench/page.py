"""Render benchmark results as the Markdown page docs/benchmarks.md."""

import re
from collections import defaultdict
from statistics import mean

from bench.contents import HARD_INPUTS_SUITE, HEADLINES, INTRODUCTION, SECTIONS, TABLES
from bench.plots import plot_ratios, plot_table
from bench.rivals import OURS


def write_page(results, output_directory):
    """Write benchmarks.md and its plots to `output_directory`, and return the path of the page."""
    table_rows = {name: _summarize_rows(name, rows) for name, rows in results.table_rows.items()}
    comparisons_by_heading = defaultdict(list)
    for comparison in results.comparisons:
        comparisons_by_heading[_find_section(comparison).heading].append(comparison)

    blocks = ["# Benchmarks", INTRODUCTION, _format_environment(results), "## Summary"]
    blocks += _format_headlines(comparisons_by_heading, output_directory)
    blocks.append(_format_resource_summary(table_rows))
    for section in SECTIONS:
        if comparisons := comparisons_by_heading[section.heading]:
            formatter = _format_hard_inputs if section.suite == HARD_INPUTS_SUITE else _format_comparisons
            blocks += [f"## {section.heading}", section.description, formatter(comparisons)]
    for name in sorted(table_rows, key=list(TABLES).index):
        table = TABLES[name]
        header = [column.title for column in table.columns.values()]
        cells = [
            [_format_cell(row, key, column) for key, column in table.columns.items()]
            for row in table_rows[name]
        ]
        blocks += [f"## {table.heading}", table.description, _format_table(header, cells)]
        blocks.append(plot_table(name, table_rows[name], output_directory))

    path = output_directory / "benchmarks.md"
    path.write_text("\n\n".join(filter(None, blocks)) + "\n", "utf-8")
    return path


def _find_section(comparison):
    for section in SECTIONS:
        if section.suite == comparison.suite and re.search(section.case_pattern, comparison.case):
            return section
    raise ValueError(f"SECTIONS in bench/contents.py has no entry for the suite {comparison.suite!r}.")


def _summarize_rows(table_name, rows):
    """Return the rows to display, with any means and ratios that the table derives from them."""
    if table_name.endswith("accuracy"):
        means = {key: mean(row[key] for row in rows) for key in rows[0] if key != "case"}
        return [*rows, {"case": "mean"} | means]
    if table_name == "auto":
        return sorted(rows, key=lambda row: -row["slowdown"])[:5]
    if table_name == "growth":
        rows_by_size = {(row["case"], row["n_rows"]): dict(row) for row in rows}
        for (case, n_rows), row in rows_by_size.items():
            if previous_row := rows_by_size.get((case, n_rows // 10)):
                row["growth_factor"] = row["seconds"] / previous_row["seconds"]
        return [rows_by_size[key] for key in sorted(rows_by_size)]
    return rows


def _format_environment(results):
    version = results.packages.get(OURS, "unknown")
    packages = ", ".join(f"{name} {number}" for name, number in results.packages.items() if name != OURS)
    return (
        f"**These figures were measured on version {version} of fastneighbors.** "
        f"Machine: {results.machine}. Packages: {packages}."
    )


def _format_headlines(comparisons_by_heading, output_directory):
    """Return the summary table of ratios and the link to its plot."""
    rows = []
    ratios_by_title = {}
    for headline in HEADLINES:
        comparisons = [
            comparison
            for comparison in comparisons_by_heading[headline.section_heading]
            if re.search(headline.case_pattern, comparison.case) and comparison.compute_ratio(headline.rival)
        ]
        if not comparisons:
            rows.append([headline.title, "", "", "not run"])
            continue
        ratios = [comparison.compute_ratio(headline.rival) for comparison in comparisons]
        ratios_by_title[headline.title] = ratios
        rivals = {headline.rival or comparison.best_rival for comparison in comparisons}
        link = _format_link(headline.title, headline.section_heading)
        rows.append([link, ", ".join(sorted(rivals)), str(len(ratios)), _format_range(ratios, _format_ratio)])
    plot_link = plot_ratios(ratios_by_title, output_directory) if ratios_by_title else ""
    return [_format_table(["Benchmark", "Rival", "Cases", "Ratio"], rows), plot_link]


def _format_resource_summary(table_rows):
    def summarize_column(title, table_name, key, is_included=lambda row: True):
        values = [row[key] for row in table_rows.get(table_name, []) if key in row and is_included(row)]
        if not values:
            return [title, "not run"]
        table = TABLES[table_name]
        return [_format_link(title, table.heading), _format_range(values, table.columns[key].template.format)]

    rows = [
        summarize_column("Peak memory of a build, relative to the input", "memory", "build_ratio"),
        summarize_column("Working memory of a query or a prediction", "memory", "query_mb"),
        summarize_column(
            "Time for 10 million rows, relative to 1 million",
            "growth",
            "growth_factor",
            lambda row: row["n_rows"] == 10**7,
        ),
        summarize_column(
            "First use, with nothing compiled",
            "first use",
            "seconds",
            lambda row: row["case"].startswith("first"),
        ),
        summarize_column(
            "Use in the next process", "first use", "seconds", lambda row: row["case"].startswith("next")
        ),
    ]
    return _format_table(["Resource", "Measured"], rows)


def _format_comparisons(comparisons):
    rivals = dict.fromkeys(name for comparison in comparisons for name in comparison.rival_values)
    rows = [
        [comparison.case, *(_format_measurement(comparison, library) for library in (OURS, *rivals))]
        for comparison in comparisons
    ]
    return _format_table(["Case", "Ours", *rivals], rows)


def _format_measurement(comparison, library):
    if library not in comparison.values:
        return ""
    text = _format_quantity(comparison.values[library], comparison.unit)
    if library in comparison.scores:
        text += f" ({comparison.scores[library]:.4f})"
    if ratio := comparison.compute_ratio(library):
        text += f", {_format_ratio(ratio)}"
    return text


def _format_hard_inputs(comparisons):
    rows = [
        [
            comparison.case,
            _format_quantity(comparison.values[OURS], comparison.unit),
            f"{easy_input}, {_format_quantity(value, comparison.unit)}",
            f"{comparison.values[OURS] / value:.2f}x",
        ]
        for comparison in comparisons
        if OURS in comparison.values
        for easy_input, value in comparison.rival_values.items()
    ]
    return _format_table(["Case", "Hard input", "Easy input", "Hard / easy"], rows)


def _format_table(header, rows):
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *rows])


def _format_link(title, heading):
    return f"[{title}](#{heading.lower().replace(' ', '-')})"


def _format_cell(row, key, column):
    """Format `row[key]`, in bold if it is a rival's score that exceeds ours."""
    text = column.template.format(row[key]) if key in row else ""
    is_loss = "ours" in row and key != "case" and row[key] > row["ours"]
    return f"**{text}**" if is_loss else text


def _format_range(values, format_value):
    return " to ".join(dict.fromkeys([format_value(min(values)), format_value(max(values))]))


def _format_ratio(ratio):
    return f"{ratio:,.1f}x" if ratio >= 1 else f"**{min(ratio, 0.99):.2f}x, a loss**"


def _format_quantity(value, unit):
    if unit == "s":
        for factor, scaled_unit in [(1e6, "µs"), (1e3, "ms")]:
            if value * factor < 999.5:
                return f"{value * factor:.3g} {scaled_unit}"
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
