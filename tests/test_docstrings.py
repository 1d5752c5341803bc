"""The docstrings of the public API match the signatures, and their examples run."""

import annotationlib
import doctest
import functools
import importlib
import inspect
import re

import pytest
from numpydoc.docscrape import NumpyDocString

PACKAGES = ("fastneighbors", "trees")
PUBLIC_MODULES = (*PACKAGES, "fastneighbors.distributed", "trees.distributed")
# Users receive instances of these classes and never construct them, so their constructors are not public.
RESULT_CLASSES = {
    "fastneighbors.comparison": ["Comparison", "Result"],
    "fastneighbors.contrast": ["Contrast"],
    "fastneighbors.estimators.knn.explanation": ["NeighborExplanation"],
    "fastneighbors.estimators.knn.tuning.validation_curve": ["ValidationCurve"],
    "trees.inspection.conditions": ["Condition"],
    "trees.inspection.explanation": ["Explanation"],
    "trees.inspection.rules": ["Rule", "RuleList"],
    "trees.inspection.tree_view": ["TreeView"],
    "trees.permutation.result": ["PermutationImportance"],
}
# The settings classes implement the internal `Backend` interface with these.
INTERNAL_METHODS = {"build_searcher", "link_rows", "max_degree", "deserialize_searcher"}


def list_exports():
    modules = map(importlib.import_module, PUBLIC_MODULES)
    return {name: getattr(module, name) for module in modules for name in module.__all__}


def list_result_classes():
    return {
        name: getattr(importlib.import_module(module_name), name)
        for module_name, names in RESULT_CLASSES.items()
        for name in names
    }


def list_members(classes):
    """Return the public methods and properties of `classes`, except those that another package defines."""
    members = {}
    for cls in classes:
        for name in dir(cls):
            base = next((base for base in cls.__mro__ if name in vars(base)), object)
            if (
                name.startswith("_")
                or name in INTERNAL_METHODS
                or base.__module__.partition(".")[0] not in PACKAGES
            ):
                continue
            member = getattr(cls, name)
            # scikit-learn adds methods such as `set_fit_request` to each subclass.
            is_generated = (getattr(member, "__module__", None) or "").startswith("sklearn.")
            if is_property(member) or (is_function(member) and not is_generated):
                members[f"{base.__name__}.{name}"] = member
    return members


def is_property(member):
    return isinstance(member, property | functools.cached_property)


def is_function(member):
    return inspect.isfunction(member) or inspect.ismethod(member)


def get_signature(function):
    """Annotations stay strings, since some name types that are imported only for type checking."""
    return inspect.signature(function, annotation_format=annotationlib.Format.STRING)


def format_default(value):
    return f'"{value}"' if isinstance(value, str) else repr(value)


def list_signature_parameters(function):
    """Return (name, formatted default or None) for each parameter, in order."""
    prefixes = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [
        (
            prefixes.get(parameter.kind, "") + name,
            None if parameter.default is parameter.empty else format_default(parameter.default),
        )
        for name, parameter in get_signature(function).parameters.items()
        if name != "self"
    ]


def list_documented_parameters(function):
    """Return (name, default or None) for each entry of the Parameters section, in order."""
    parameters = []
    for name, type_text, description in parse_docstring(function)["Parameters"]:
        assert type_text, f"{name} has no type."
        assert description, f"{name} has no description."
        match = re.search(r", default=(.+)$", type_text)
        parameters.append((name, match and match[1]))
    return parameters


def parse_docstring(member):
    return NumpyDocString(inspect.cleandoc(member.__doc__ or ""))


EXPORTS = list_exports()
CONSTRUCTIBLE_CLASSES = {name: export for name, export in EXPORTS.items() if inspect.isclass(export)}
CLASSES = CONSTRUCTIBLE_CLASSES | list_result_classes()
PUBLIC_API = EXPORTS | CLASSES | list_members(CLASSES.values())
FUNCTIONS = {name: member for name, member in PUBLIC_API.items() if is_function(member)}


@pytest.mark.parametrize("name", PUBLIC_API)
def test_docstring_has_summary(name):
    assert any(parse_docstring(PUBLIC_API[name])["Summary"])


@pytest.mark.parametrize("name", FUNCTIONS | CONSTRUCTIBLE_CLASSES)
def test_parameters_section_matches_signature(name):
    assert list_documented_parameters(PUBLIC_API[name]) == list_signature_parameters(PUBLIC_API[name])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_return_value_is_documented(name):
    docstring = parse_docstring(FUNCTIONS[name])
    returns_value = get_signature(FUNCTIONS[name]).return_annotation not in ("None", "NoReturn")
    assert bool(docstring["Returns"] or docstring["Yields"]) == returns_value


@pytest.mark.parametrize("name", CONSTRUCTIBLE_CLASSES)
def test_constructible_class_has_example(name):
    assert any(line.startswith(">>>") for line in parse_docstring(CONSTRUCTIBLE_CLASSES[name])["Examples"])


@pytest.mark.parametrize(
    "name", [name for name, member in PUBLIC_API.items() if ">>>" in (member.__doc__ or "")]
)
def test_example_prints_documented_output(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(PUBLIC_API[name].__doc__, {}, name, None, None)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    assert not runner.run(example, out=report.append).failed, "".join(report)
