"""A Numba compiler pipeline without the work that is unnecessary in code that has no reference counts.

Kernels pass large NamedTuples of arrays between functions. Numba's default pipeline copies such a tuple to
and from the stack at every use, flattens it into scalars at every call, and optimizes and generates machine
code for every inline function both on its own and in each caller. This pipeline avoids all three.

The gain is in compile time only. These are CPU seconds on one thread of a shared 2-core x86-64 machine, with
Numba 0.68. Compile times are from one run, and run times are the best of eight:

    Case                                                       Default    This pipeline
    First forest fit and predict, empty cache                    50.9         22.2
    First brute-force KNN fit and predict, empty cache           18.8         14.2
    Fit of 5 trees on 100,000 x 32                              0.248        0.241
    Brute-force search, 2,000 queries on 100,000 x 32           0.055        0.055

This module, `lowering` and `libraries` override private members of Numba, so pyproject.toml pins Numba's
minor version. Each such method is marked with `@override`, and tests/fastneighbors/core/jit/test_pipeline.py
fails if Numba stops calling it.
"""

from typing import override

from numba.core import typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import PassManager

from fastneighbors.core.jit.libraries import KernelLibrary, SubroutineLibrary
from fastneighbors.core.jit.lowering import KernelLoweringPass

# These passes handle `with` blocks, closures and array expressions, which kernels do not use.
_SKIPPED_PASSES = (
    untyped_passes.WithLifting,
    untyped_passes.InlineClosureLikes,
    typed_passes.NopythonRewrites,
)


class KernelCompiler(CompilerBase):
    """The compiler of functions that Python calls."""

    _library_class: type[JITCodeLibrary] = KernelLibrary

    @override
    def define_pipelines(self) -> list[PassManager]:
        state = self.state
        state.library = self._library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        pipeline = DefaultPassBuilder.define_nopython_pipeline(state)
        pipeline.passes = [
            (KernelLoweringPass if pass_class is typed_passes.NativeLowering else pass_class, description)
            for pass_class, description in pipeline.passes
            if pass_class not in _SKIPPED_PASSES
        ]
        pipeline.finalize()
        return [pipeline]


class SubroutineCompiler(KernelCompiler):
    """The compiler of functions that only compiled code calls."""

    _library_class = SubroutineLibrary
