"""Tests of the benchmark page generator, on synthetic results."""

import json
import re
from pathlib import Path

import pytest

from bench.contents import SECTIONS, TABLES
from bench.measurements import read_results
from bench.page import write_page
from bench.rivals import OURS

GRAPH_CASE = "graph query at 0.95, words"


def make_timing(suite, case, library, seconds, test_name="test"):
    full_name = f"bench/suites/{suite}.py::{test_name}[{case}-{library}]"
    return {"fullname": full_name, "extra_info": {"measurements": [[case, library, seconds, "s"]]}}


def make_row(table_name, **row):
    full_name = f"bench/suites/test_any.py::test[{table_name}-{row}]"
    return {"fullname": full_name, "extra_info": {"rows": [[table_name, row]]}}


@pytest.fixture
def add_run(tmp_path):
    """Save one more run of benchmarks, and return the text of the resulting page."""

    def save_run(*benchmarks, n_cores=2):
        run_index = len(list(tmp_path.glob("*.json")))
        machine = {
            "machine": "x86_64",
            "system": "Linux",
            "python_version": "3",
            "cpu": {"count": n_cores},
            "packages": {OURS: "1.2.3"},
        }
        run = {"datetime": str(run_index), "machine_info": machine, "benchmarks": benchmarks}
        (tmp_path / f"{9 - run_index}.json").write_text(json.dumps(run))  # Names sort in reverse order.
        return write_page(read_results(tmp_path), tmp_path).read_text("utf-8")

    return save_run


def test_each_rival_has_a_ratio_and_losses_are_bold(add_run):
    seconds = {OURS: 2, "hnswlib": 6, "SVS float16": 1}
    page = add_run(*(make_timing("test_approximate", GRAPH_CASE, *item) for item in seconds.items()))
    assert f"| {GRAPH_CASE} | 2 s | 6 s, 3.0x | 1 s, **0.50x, a loss** |" in page
    assert "(#graph-search) | hnswlib | 1 | 3.0x |" in page
    assert "| Forest fit |  |  | not run |" in page


def test_page_states_the_measured_version(add_run):
    assert "measured on version 1.2.3" in add_run(make_timing("test_forests", "fit", OURS, 1))


def test_partial_run_is_merged_with_earlier_runs_on_the_same_machine(add_run):
    add_run(make_timing("test_forests", "fit", OURS, 4), make_timing("test_forests", "fit", "intelex", 8))
    add_run(make_timing("test_forests", "fit", OURS, 2, test_name="renamed"))
    page = add_run(make_timing("test_forests", "fit", "scikit-learn", 20))
    assert "| fit | 2 s | 8 s, 4.0x | 20 s, 10.0x |" in page
    failed_test = make_timing("test_forests", "fit", "intelex", 0) | {"extra_info": {}}
    assert "| fit | 2 s | 20 s, 10.0x |" in add_run(failed_test)
    assert "| fit | 1 s |\n" in add_run(make_timing("test_forests", "fit", OURS, 1), n_cores=64)


def test_every_suite_with_measurements_has_a_section():
    paths = Path(__file__).parents[1].glob("bench/suites/**/test_*.py")
    expected = {path.stem for path in paths if " record_measurement(" in path.read_text("utf-8")}
    assert {section.suite for section in SECTIONS if not section.case_pattern} == expected


def test_slower_hard_input_is_not_reported_as_a_loss(add_run):
    page = add_run(
        make_timing("test_hard_inputs", "sorted", OURS, 3),
        make_timing("test_hard_inputs", "sorted", "random rows", 2),
    )
    assert "| sorted | 3 s | random rows, 2 s | 1.50x |" in page
    assert "a loss" not in page


def test_higher_rival_score_is_bold(add_run):
    page = add_run(
        make_row("knn accuracy", case="a", ours=0.5, default=0.6),
        make_row("knn accuracy", case="b", ours=0.5, default=0.3),
    )
    assert "| a | 0.5000 | **0.6000** |\n| b | 0.5000 | 0.3000 |" in page


def test_growth_factor_is_relative_to_the_previous_size(add_run):
    page = add_run(
        make_row("growth", case="fit", n_rows=10**7, seconds=26),
        make_row("growth", case="fit", n_rows=10**6, seconds=2),
    )
    assert "| fit | 1,000,000 | 2 s |  |\n| fit | 10,000,000 | 26 s | 13.0x |" in page
    assert "(#scaling-with-the-number-of-rows) | 13.0x |" in page


def test_every_table_is_rendered_and_every_link_resolves(add_run, tmp_path):
    def make_values(table):
        return {key: "first" if column.template == "{}" else 1 for key, column in table.columns.items()}

    page = add_run(*(make_row(name, **make_values(table)) for name, table in TABLES.items()))
    anchors = {heading.lower().replace(" ", "-") for heading in re.findall("^## (.*)", page, re.MULTILINE)}
    assert len(anchors) == 1 + len(TABLES)
    assert set() < set(re.findall(r"\]\(#(.*?)\)", page)) <= anchors
    image_paths = {tmp_path / link for link in re.findall(r"!\[.*?\]\((.*?)\)", page)}
    assert len(image_paths) == 6
    assert image_paths == set(tmp_path.glob("pictures/*"))
