"""The sections, tables and text of the benchmark page, in page order."""

from typing import NamedTuple

INTRODUCTION = """\
`python3 run.py bench` runs every benchmark and writes this page, which takes over an hour. Every library gets the
same data, the same number of rounds, and two threads unless it is faster on one. A time is the best of its rounds,
with kernels already compiled, and is recorded only if the output passes a correctness check.

A ratio is the rival's time or size divided by ours, so a ratio above 1 favors fastneighbors. Losses are in bold.
Libraries are timed one after another, so on a shared machine a ratio can vary by a factor of two or more between
runs. Cases that the fastest rival finishes in under 50 ms are left out, except for the latency of one query or one
row. [Limits](limits.md#what-the-library-does-not-do) says what to expect on such small inputs.

| Argument | Effect |
| --- | --- |
| `bench/suites/test_forests.py`, or any pytest argument | Runs the selected tests. The page keeps the latest result of every test that has run on the same machine. |
| `--library=scikit-learn` | Measures only that library, and may be repeated. Ours is `fastneighbors`. |
| `--page-only` | Runs nothing, and writes the page from the results in `bench/results`. |
| `--quick` | Runs a few small cases, and writes the page to a temporary directory. |

scikit-learn-intelex, SVS and YDF need Python 3.14. fastforest has no wheels for 3.14 or later, so it is measured only
if you install it from source. `bench/generated.py` defines the synthetic datasets, and `bench/real.py` credits the
real ones."""

REPORTED_PACKAGES = {
    "dask",
    "faiss-cpu",
    "fastforest",
    "fastneighbors",
    "pynndescent",
    "rabitqlib",
    "hnswlib",
    "lightgbm",
    "numba",
    "numpy",
    "pandas",
    "polars",
    "pyarrow",
    "pykdtree",
    "pynanoflann",
    "scalable-vs",
    "scikit-learn",
    "scikit-learn-intelex",
    "scipy",
    "shap",
    "usearch",
    "ydf",
}

HARD_INPUTS_SUITE = "test_hard_inputs"  # This suite compares two inputs instead of two libraries.


class Section(NamedTuple):
    """A table that compares libraries."""

    heading: str
    suite: str  # Name of the module in bench/suites.
    description: str
    case_pattern: str = ""  # Regular expression. A case belongs to the first section that it matches.


class Headline(NamedTuple):
    """A row of the summary, which gives the range of the ratios of some cases."""

    title: str
    section_heading: str
    case_pattern: str = ""  # Regular expression that selects cases of the section.
    rival: str | None = None  # None selects the best rival in each case.


class Column(NamedTuple):
    """A column of a `Table`."""

    title: str
    template: str = "{}"  # Argument of `str.format`.


class Table(NamedTuple):
    """A table whose rows the `record_row` fixture records."""

    heading: str
    description: str
    columns: dict[str, Column]  # The keys are the keyword arguments of `record_row`.


SECTIONS = [
    Section(
        heading="KD-tree",
        suite="test_exact_search",
        case_pattern="cloud|tails|cities",
        description="All searches use k=10. Ours uses the default settings, so its build time includes selecting a backend.",
    ),
    Section(
        heading="Exact search in high dimensions",
        suite="test_exact_search",
        description="All searches use k=10, and ours uses the default settings.",
    ),
    Section(
        heading="Graph search",
        suite="test_approximate",
        case_pattern="graph query",
        description="Each time is for 10,000 held-out queries, at the smallest search width that reaches the stated recall@10. hnswlib searches the same graph as ours (M=16, ef_construction=200). SVS and usearch build their own graphs on float16 rows. usearch uses the same settings as hnswlib, and runs on GloVe only.",
    ),
    Section(
        heading="Approximate builds",
        suite="test_approximate",
        description="Our times include calibrating the search width for a recall of 0.95, whereas faiss (`IVF2048,PQ64x4fs,RFlat`) is given its best settings. hnswlib's build time is its CPU time divided by the number of threads.",
    ),
    Section(
        heading="Graph builds",
        suite="test_graph_build",
        description='Our times are for `backend="graph"`, and include calibration.',
    ),
    Section(
        heading="Neighbor graphs",
        suite="test_neighbor_graphs",
        description="Each time is for every row's 15 neighbors at a recall of at least 0.95, and includes the build.",
    ),
    Section(
        heading="Forests",
        suite="test_forests",
        description="The forests are grown to full depth on 1M x 28 with equal settings, and their test scores are in parentheses. Ours also computes out-of-bag results, and intelex bins each column into 256 values. scikit-learn takes minutes, so it runs on the binary task only.",
    ),
    Section(
        heading="Forests on real tables",
        suite="test_real_forests",
        description="The forests are grown to full depth on four fifths of each dataset with equal settings, and their test scores are in parentheses. Text and times are encoded as ranks for both libraries. The integer table is synthetic, with 2 to 100 values in each column. Ours also computes out-of-bag results, and intelex bins each column into 256 values.",
    ),
    Section(
        heading="Forests at an equal score",
        suite="test_equal_score",
        description="The rivals use different tree algorithms, so each library is timed until it reaches the test score of 20 of our default trees on 200,000 x 28. Each uses the fastest of three [settings](#settings-for-an-equal-score), with the fewest trees that reach the score: its defaults, or leaves of about 5 or 25 rows with the usual `max_features`. intelex's regressor always samples a third of the columns, as ours does.",
    ),
    Section(
        heading="Explanations",
        suite="test_explanation",
        description="Both libraries explain the same trees. shap runs on one thread.",
    ),
    Section(
        heading="Metrics and query types",
        suite="test_queries",
        description='Each time includes building the index, except for queries that are sent one at a time. An "all rows" query finds the neighbors of every indexed row. Radius results are sorted by distance, except those of SciPy.',
    ),
    Section(
        heading="Input formats",
        suite="test_drop_ins",
        description="The drop-in neighbor classes use the same settings as scikit-learn's, with one query for every ten training rows.",
    ),
    Section(
        heading="Tree options",
        suite="test_tree_options",
        description="Both libraries use the same settings. The tables have up to 100,000 rows, except for the 327,346 flights.",
    ),
    Section(
        heading="Hard inputs",
        suite=HARD_INPUTS_SUITE,
        description="These cases compare fastneighbors on a hard input with fastneighbors on an easy input of the same size.",
    ),
]

HEADLINES = [
    Headline("Exact search", "Exact search in high dimensions", case_pattern="^query"),
    Headline("KD-tree query", "KD-tree", case_pattern="^query"),
    Headline("KD-tree build", "KD-tree", case_pattern="^build"),
    Headline("Graph query, against hnswlib", "Graph search", rival="hnswlib"),
    Headline("Graph query, against SVS", "Graph search", rival="SVS float16"),
    Headline("Graph query, against usearch", "Graph search", rival="usearch float16"),
    Headline("IVF build with tuning", "Approximate builds", case_pattern="^IVF build"),
    Headline("Build and 100,000 queries", "Approximate builds", case_pattern="^build and"),
    Headline("Forest fit", "Forests", case_pattern="^fit"),
    Headline("Forest prediction, 200,000 rows", "Forests", case_pattern="^predict.* 200,000"),
    Headline("Forest prediction, one row", "Forests", case_pattern="^predict 1 row"),
    Headline("Forest size", "Forests", case_pattern="size"),
    Headline("Forest fit to an equal score", "Forests at an equal score", case_pattern="^fit"),
    Headline("SHAP values", "Explanations", case_pattern="^SHAP"),
    Headline("Permutation importance", "Explanations", case_pattern="^permutation"),
    Headline("Other searches, against scikit-learn", "Metrics and query types", rival="scikit-learn"),
    Headline("Other searches, against SciPy", "Metrics and query types", rival="SciPy"),
    Headline("Drop-in neighbor classes", "Input formats"),
    Headline("Other tree options", "Tree options", rival="scikit-learn"),
]

_WORKER_MEMORY_COLUMNS = {
    "data_mb": Column("Data", "{:,.0f} MB"),
    "limit_mb": Column("Worker memory limit", "{:,.0f} MB"),
    "peak_mb": Column("Worker peak", "{:,.0f} MB"),
}

TABLES = {
    "equal score": Table(
        heading="Settings for an equal score",
        description="The score is accuracy or R² on 200,000 held-out rows.",
        columns={
            "case": Column("Task and library"),
            "settings": Column("Settings"),
            "score": Column("Score", "{:.4f}"),
            "target_score": Column("Target", "{:.4f}"),
        },
    ),
    "recall": Table(
        heading="Target and measured recall",
        description="Recall is measured on 10,000 held-out queries.",
        columns={
            "case": Column("Data"),
            "backend": Column("Backend"),
            "target": Column("Target"),
            "recall": Column("Recall", "{:.4f}"),
            "queries_per_second": Column("Queries per second", "{:,.0f}"),
        },
    ),
    "knn accuracy": Table(
        heading="KNN on real tables",
        description="The score is the mean held-out accuracy or R² over 10 splits, or over 2 or 3 for large tables. The scikit-learn pipeline imputes, one-hot encodes, standardizes and uses k=5.",
        columns={
            "case": Column("Table"),
            "ours": Column("Ours", "{:.4f}"),
            "default": Column("scikit-learn", "{:.4f}"),
        },
    ),
    "forest accuracy": Table(
        heading="Forests on real tables",
        description="The score is the mean held-out accuracy or R² with default settings, on the same splits. scikit-learn gets categories as ordinal codes.",
        columns={
            "case": Column("Table"),
            "ours": Column("Ours", "{:.4f}"),
            "default": Column("scikit-learn", "{:.4f}"),
            "equal_settings": Column("scikit-learn at our max_features", "{:.4f}"),
        },
    ),
    "tuned accuracy": Table(
        heading="Tuned forests on real tables",
        description="The score is the mean held-out accuracy or R² with default settings, on the same splits. The boosting libraries get text as categories and times as ranks. HistGradientBoosting also gets a column with more than 255 categories as ranks.",
        columns={
            "case": Column("Table"),
            "tuned": Column("Tuned forest", "{:.4f}"),
            "forest": Column("Default forest", "{:.4f}"),
            "lightgbm": Column("LightGBM", "{:.4f}"),
            "hist_gradient_boosting": Column("HistGradientBoosting", "{:.4f}"),
        },
    ),
    "tuned loss": Table(
        heading="Loss and cost of tuned forests",
        description="Each loss is the held-out squared error or log loss, divided by LightGBM's, so lower is better. The cost is the tuned forest's fit time divided by the default forest's.",
        columns={
            "case": Column("Table"),
            "tuned": Column("Tuned forest", "{:.2f}"),
            "forest": Column("Default forest", "{:.2f}"),
            "hist_gradient_boosting": Column("HistGradientBoosting", "{:.2f}"),
            "cost": Column("Cost", "{:.1f}"),
        },
    ),
    "tuned million": Table(
        heading="Tuned forests on a million rows",
        description="Every model has its default settings, and is fitted once on 1M x 28. The size is that of its pickle.",
        columns={
            "case": Column("Task and model"),
            "score": Column("Accuracy or R²", "{:.4f}"),
            "seconds": Column("Fit time", "{:.1f} s"),
            "mb": Column("Size", "{:.1f} MB"),
        },
    ),
    "coverage": Table(
        heading="Prediction intervals",
        description="Coverage is the fraction of held-out targets that lie inside their 90% interval, over four folds.",
        columns={"case": Column("Table"), "coverage": Column("Coverage", "{:.1%}")},
    ),
    "memory": Table(
        heading="Peak memory",
        description="The build peak is a multiple of the input's size. It excludes the input and a fitted forest, but includes an index. The peak of a query or prediction excludes the returned arrays.",
        columns={
            "case": Column("Model"),
            "build_ratio": Column("Build", "{:.2f}x"),
            "query_mb": Column("Query or prediction", "{:.0f} MB"),
        },
    ),
    "growth": Table(
        heading="Scaling with the number of rows",
        description="Each size has ten times as many rows as the previous one.",
        columns={
            "case": Column("Case"),
            "n_rows": Column("Rows", "{:,}"),
            "seconds": Column("Time", "{:.3g} s"),
            "growth_factor": Column("Ratio to the previous size", "{:.1f}x"),
        },
    ),
    "first use": Table(
        heading="First use",
        description="Each case is a new process on a new installation. The first case imports both packages, and then fits and scores one KNN model and one forest.",
        columns={"case": Column("Process"), "seconds": Column("Time", "{:.1f} s")},
    ),
    "knn": Table(
        heading="KNN defaults on a million rows",
        description="The prediction time is for 30,000 rows.",
        columns={
            "case": Column("Data"),
            "selected": Column("Selected settings"),
            "fit_seconds": Column("Fit", "{:.1f} s"),
            "predict_seconds": Column("Predict", "{:.1f} s"),
            "score": Column("Validation accuracy", "{:.3f}"),
        },
    ),
    "calls": Table(
        heading="Calls without a rival",
        description="The tables have 28 columns. The forest has 50 full-depth regression trees, fitted on 50,000 rows. The one-row predictions use a classifier of 100 trees, each fitted on 100,000 draws, and another row in each call.",
        columns={"case": Column("Call"), "milliseconds": Column("Time", "{:,.2f} ms")},
    ),
    "auto": Table(
        heading="Backend selection",
        description='The slowdown is the query time of the backend that `"auto"` selects, divided by that of the faster exact backend. These are the five worst cases among six distributions, with 1,000 to a million rows and 2 to 512 columns.',
        columns={
            "case": Column("Data"),
            "selected": Column("Selected backend"),
            "slowdown": Column("Slowdown", "{:.2f}x"),
        },
    ),
    "updates": Table(
        heading="Index updates",
        description="The index gets 60,000 single-row additions, 60,000 single-row removals and 180,000 removals in bulk. A slowdown is the worst of six query times, divided by that of a new index.",
        columns={
            "case": Column("Index"),
            "add_us": Column("Add", "{:.0f} µs"),
            "remove_us": Column("Remove", "{:.0f} µs"),
            "batch_slowdown": Column("Batch slowdown", "{:.2f}x"),
            "single_slowdown": Column("Single-query slowdown", "{:.2f}x"),
        },
    ),
    "serving": Table(
        heading="Serving with ids",
        description="The index has a million rows of 4 columns. Each time is the mean of single calls: 1,000 queries for 10 neighbors, without and with the 50 nearest rows excluded, and 10,000 of each other call.",
        columns={
            "case": Column("Ids"),
            "load_ms": Column("Mapped load", "{:.1f} ms"),
            "query_us": Column("Query", "{:.0f} µs"),
            "exclude_us": Column("With `exclude`", "{:.0f} µs"),
            "contains_us": Column("`in`", "{:.0f} µs"),
            "get_rows_us": Column("`get_rows`", "{:.0f} µs"),
            "upsert_us": Column("Upsert", "{:.0f} µs"),
            "remove_us": Column("Remove", "{:.0f} µs"),
        },
    ),
    "storage": Table(
        heading="Size and loading time of a cosine index",
        description="The file and the memory are multiples of the size of the float32 rows. The file is in the page cache. The first query of a mapped index verifies the whole file.",
        columns={
            "case": Column("Index"),
            "rows_mb": Column("Rows", "{:.0f} MB"),
            "file_ratio": Column("File", "{:.2f}x"),
            "memory_ratio": Column("Memory", "{:.2f}x"),
            "load_ms": Column("Load", "{:.0f} ms"),
            "mapped_load_ms": Column("Mapped load", "{:.1f} ms"),
            "first_query_ms": Column("Mapped load and first query", "{:.0f} ms"),
        },
    ),
    "KNN files": Table(
        heading="Size of a KNN model's file",
        description="A `KNNClassifier` of 60,000 images.",
        columns={
            "case": Column("Model"),
            "rows_mb": Column("Rows", "{:.1f} MB"),
            "file_mb": Column("File", "{:.1f} MB"),
        },
    ),
    "cluster speed": Table(
        heading="Two Dask workers against one",
        description="Each worker is a process with one thread, and the times are for one forest fit.",
        columns={
            "one_worker_seconds": Column("One worker", "{:.1f} s"),
            "two_workers_seconds": Column("Two workers", "{:.1f} s"),
            "speedup": Column("Speedup", "{:.2f}x"),
        },
    ),
    "cluster fit": Table(
        heading="A forest on data larger than a worker",
        description="The cluster has two workers, and the rows are sorted by class.",
        columns=_WORKER_MEMORY_COLUMNS
        | {
            "accuracy": Column("Accuracy", "{:.3f}"),
            "sample_accuracy": Column("Accuracy from 100,000 rows", "{:.3f}"),
        },
    ),
    "cluster search": Table(
        heading="A sharded index on the same data",
        description="",
        columns=_WORKER_MEMORY_COLUMNS
        | {
            "build_seconds": Column("Build", "{:.1f} s"),
            "query_seconds": Column("1,000 queries", "{:.1f} s"),
        },
    ),
}
