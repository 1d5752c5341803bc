"""The patterns for x86 and other CPUs give the same products, and compile to the intended instructions."""

import re
from collections import Counter

import numba
import numpy as np
import pytest
from llvmlite import binding
from numpy.testing import assert_array_equal

from fastneighbors.backends.brute import int16_bounds
from fastneighbors.core import simd
from fastneighbors.core.jit import libraries, pipeline
from fastneighbors.core.jit.decorators import inline
from fastneighbors.core.simd import cpu_features

TILE_ROWS = 16  # The tile of a CPU without AVX-512.


@pytest.fixture(params=[True, False], ids=["x86", "other"])
def either_pattern(request, monkeypatch):
    monkeypatch.setattr(cpu_features, "IS_X86", request.param)
    monkeypatch.setattr(cpu_features, "HAS_BYTE_DOT", request.param)


def test_dot_int16_pairs_matches_numpy(either_pattern):
    @numba.njit
    def compute_products(pairs, out):
        vector = simd.load(pairs, 0, 16)
        simd.store(out, (0, 0), simd.dot_int16_pairs(vector, pairs[16]))
        simd.store(out, (1, 0), simd.dot_int16_pairs(vector, simd.load(pairs, 1, 16)))

    out = np.empty((2, 16), np.int32)
    for codes in np.random.default_rng(0).integers(-32767, 32768, (100, 17, 2)):
        compute_products(codes.astype(np.int16).view(np.int32).ravel(), out)
        assert_array_equal(out, [codes[:16] @ codes[16], (codes[:16] * codes[1:]).sum(axis=1)])


def test_dot_byte_pairs_matches_saturated_numpy(either_pattern):
    @numba.njit
    def compute_products(unsigned, signed, out):
        simd.store(out, 0, simd.dot_byte_pairs(simd.load(unsigned, 0, 16), simd.load(signed, 0, 16)))

    rng = np.random.default_rng(0)
    out = np.empty(16, np.int16)
    for _ in range(500):
        unsigned, signed = rng.integers(0, 256, 32, np.uint8), rng.integers(-128, 128, 32, np.int8)
        compute_products(unsigned.view(np.int16), signed.view(np.int16), out)
        expected = (unsigned.astype(int) * signed).reshape(16, 2).sum(axis=1).clip(-(2**15), 2**15 - 1)
        assert_array_equal(out, expected)


def emit_scan_ir(monkeypatch):
    """Return the LLVM IR of the scan's dot products, before any optimization for this machine's CPU."""
    monkeypatch.setattr(int16_bounds, "TILE_ROWS", TILE_ROWS)
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 0)
    monkeypatch.setattr(libraries.KernelLibrary, "_optimize_final_module", lambda library: None)
    # A copy, since Numba keeps the code of an inline function that another test has compiled.
    original = int16_bounds.compute_dot_products
    compute_dot_products = inline(type(original)(original.__code__, original.__globals__))

    @numba.njit(pipeline_class=pipeline.KernelCompiler, _nrt=False)
    def scan_panel(words, queries, out):
        compute_dot_products(words, 0, (queries[0], queries[1], queries[2], queries[3]), out)

    scan_panel(np.zeros((1, 5, 64), np.int32), np.zeros((4, 5), np.int32), np.zeros((4, 64), np.int32))
    return scan_panel.inspect_llvm(scan_panel.signatures[0])


def cross_compile(llvm_ir, triple, cpu_name):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu_name, opt=3)
    module = binding.parse_assembly(llvm_ir)
    module.triple, module.data_layout = triple, str(machine.target_data)
    builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    builder.getModulePassManager().run(module, builder)
    return machine.emit_assembly(module)


def count_inner_loop_instructions(assembly, multiply):
    """Count the mnemonics of the first loop of one basic block that has the instruction `multiply`."""
    loops = re.findall(r"^(\.?LBB\w+):\n((?:\t.*\n)*?\t\S+\t\1\n)", assembly, re.MULTILINE)
    body = next(body for _, body in loops if multiply in body)
    return Counter(re.findall(r"^\t(\w+)", body, re.MULTILINE))


def test_scan_inner_loop_on_arm_only_loads_and_accumulates(monkeypatch):
    monkeypatch.setattr(cpu_features, "IS_X86", False)
    llvm_ir = emit_scan_ir(monkeypatch)
    for target in [("aarch64-unknown-linux-gnu", "generic"), ("arm64-apple-darwin", "apple-m1")]:
        counts = count_inner_loop_instructions(cross_compile(llvm_ir, *target), "smlal")
        # Four queries, two values for each row, and four products in an instruction.
        assert counts["smlal"] + counts["smlal2"] == 4 * 2 * TILE_ROWS // 4
        assert counts.total() <= 45


def test_scan_inner_loop_with_avx2_multiplies_pairs(monkeypatch):
    monkeypatch.setattr(cpu_features, "IS_X86", True)
    assembly = cross_compile(emit_scan_ir(monkeypatch), "x86_64-unknown-linux-gnu", "x86-64-v3")
    counts = count_inner_loop_instructions(assembly, "vpmaddwd")
    assert counts["vpmaddwd"] == 4 * TILE_ROWS // 8
    assert counts.total() <= 30
