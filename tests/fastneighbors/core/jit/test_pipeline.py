"""The custom pipeline gives Python's results, and does not affect other Numba code."""

import inspect
import itertools
from collections import Counter
from typing import NamedTuple

import numba
import numpy as np
import pytest
from numba.core import ir
from numba.core.datamodel import default_manager

from fastneighbors.backends.base import Neighbors
from fastneighbors.core.jit import libraries, lowering, pipeline
from fastneighbors.core.jit.decorators import inline, kernel, noinline, simd_kernel
from fastneighbors.core.jit.lowering import find_register_variables


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def use_previous_iteration(n, stop):
    total = before = 0
    for i in range(n):
        latest = i * i + 1
        if i > stop:
            total += before * latest
        before = latest
    return total


def swap_variables(n, stop):
    first, second, scale = 0, 1, n + 2
    while n:
        first, second, n = second, first + second * scale, n - 1
        if first > stop:
            break
    else:
        return -second
    return first


def assign_conditionally(n, stop):
    if n > stop:
        excess = n - stop
    for _ in range(n):
        if n > stop:
            return excess
    return -1


@pytest.mark.parametrize("function", [use_previous_iteration, swap_variables, assign_conditionally])
def test_variables_keep_their_values_across_blocks(function):
    compiled = kernel(function)
    for arguments in itertools.product(range(6), (0, 3, 10**6)):
        assert compiled(*arguments) == function(*arguments)


def test_only_variables_whose_assignment_dominates_all_uses_are_registers():
    location = ir.unknown_loc
    scope = ir.Scope(None, ir.unknown_loc)

    def make_variable(name):
        return ir.Var(scope, name, location)

    def make_block(assigned_names, used_names, terminator):
        block = ir.Block(scope, location)
        block.body += [
            ir.Assign(ir.Const(1, location), make_variable(name), location) for name in assigned_names
        ]
        block.body += [ir.Print([make_variable(name) for name in used_names], None, location), terminator]
        return block

    blocks = {
        0: make_block(["early", "twice"], [], ir.Branch(make_variable("early"), 1, 3, location)),
        1: make_block(["in_a_branch", "local"], ["local"], ir.Jump(3, location)),
        3: make_block(["twice", "lowered_later"], ["twice", "in_a_branch"], ir.Jump(2, location)),
        2: make_block([], ["lowered_later"], ir.Return(make_variable("early"), location)),
    }
    assert find_register_variables(blocks) == {"early", "local"}


@noinline
def add_row_values(neighbors, row):
    return neighbors.distances[row, 0] + neighbors.ids[row, 1]


@inline
def multiply_row_sums(neighbors):
    return add_row_values(neighbors, 0) * add_row_values(neighbors, 1)


def call_subroutines(neighbors):
    return multiply_row_sums(neighbors)


NEIGHBORS = Neighbors(np.array([[0.5, 1.0], [2.0, 3.0]]), np.array([[7, 1], [9, 4]]))


def test_noinline_function_is_not_inlined_through_inline_caller():
    compiled = kernel(call_subroutines)
    assert compiled(NEIGHBORS) == 9.0
    lines = compiled.inspect_llvm(compiled.signatures[0]).splitlines()
    defined = "".join(line for line in lines if line.startswith("define"))
    assert "add_row_values" in defined
    assert "multiply_row_sums" not in defined


def test_default_pipeline_can_pass_library_tuples_to_subroutines():
    assert numba.njit(call_subroutines)(NEIGHBORS) == 9.0


def list_overrides():
    classes = [
        cls
        for module in (libraries, lowering, pipeline)
        for cls in vars(module).values()
        if inspect.isclass(cls) and cls.__module__ == module.__name__
    ]
    return [
        (cls, name)
        for cls in classes
        for name, member in vars(cls).items()
        if getattr(member, "__override__", False)
    ]


def test_numba_defines_and_calls_every_overridden_hook(monkeypatch):
    call_counts = Counter()

    def wrap_hook(cls, name):
        hook = vars(cls)[name]

        def count_call(*args):
            call_counts[cls, name] += 1
            return hook(*args)

        monkeypatch.setattr(cls, name, count_call)

    overrides = list_overrides()
    assert overrides
    for cls, name in overrides:
        assert hasattr(cls.__base__, name), f"Numba no longer defines {cls.__base__.__name__}.{name}."
        wrap_hook(cls, name)
    get_first_id = inline(lambda neighbors: neighbors.ids[0, 0])
    assert kernel(lambda neighbors: get_first_id(neighbors))(NEIGHBORS) == 7
    assert simd_kernel(lambda neighbors: get_first_id(neighbors))(NEIGHBORS) == 7
    assert [override for override in overrides if not call_counts[override]] == []


class ForeignNeighbors(NamedTuple):
    distances: np.ndarray
    ids: np.ndarray


def test_foreign_tuples_keep_default_data_model():
    library_model, foreign_model = (
        type(default_manager[numba.typeof(record)]) for record in (NEIGHBORS, ForeignNeighbors(*NEIGHBORS))
    )
    assert foreign_model is numba.core.datamodel.models.TupleModel
    assert library_model is not foreign_model
