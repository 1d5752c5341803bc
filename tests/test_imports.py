"""Importing a package loads only the code that fitting and predicting need."""

import subprocess
import sys

import pytest

import fastneighbors

OPTIONAL_PACKAGES = ("dask", "distributed", "hnswlib", "matplotlib", "onnx", "shap")
SLOW_MODULES = ("scipy.optimize", "scipy.stats", "sklearn.metrics", "sklearn.tree")
OPTIONAL_MODULE_NAMES = {"distributed", "export", "plots", "sklearn_export", "workloads"}


def list_imported_modules(statement):
    program = f"{statement}; import sys; print(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", program], text=True).split()


def find_optional_modules(modules):
    parts = [module.split(".") for module in modules]
    return [
        part
        for part in parts
        if part[0] in OPTIONAL_PACKAGES
        or ".".join(part) in SLOW_MODULES
        or (part[0] in ("fastneighbors", "trees") and OPTIONAL_MODULE_NAMES.intersection(part))
    ]


def test_trees_imports_no_search_backend_and_no_optional_code():
    modules = list_imported_modules("import trees")
    assert {module.split(".")[1] for module in modules if module.startswith("fastneighbors.")} == {"core"}
    assert not find_optional_modules(modules)


def test_neighbor_classes_import_no_optional_code():
    statement = "from fastneighbors import *"
    assert not find_optional_modules(list_imported_modules(statement))


def test_every_public_name_is_listed_and_importable():
    assert set(fastneighbors.__all__) <= set(dir(fastneighbors))
    assert [getattr(fastneighbors, name).__name__ for name in fastneighbors.__all__] == fastneighbors.__all__
    with pytest.raises(AttributeError, match="KNNClasifier"):
        fastneighbors.KNNClasifier  # noqa: B018
