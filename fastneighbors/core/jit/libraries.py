"""Optimizes LLVM IR and generates machine code, once for each kernel and never for a subroutine alone."""

from typing import override

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary


class KernelLibrary(JITCodeLibrary):
    """Optimizes a kernel once. Numba's default runs an extra pass first, to prune reference counts."""

    @override
    def _optimize_final_module(self) -> None:
        pass_manager, pass_builder = self._codegen._module_pass_manager()
        pass_manager.run(self._final_module, pass_builder)


class SimdKernelLibrary(JITCodeLibrary):
    """Optimizes a kernel at level 1, and neither vectorizes nor unrolls its loops."""

    @override
    def _optimize_final_module(self) -> None:
        options = binding.create_pipeline_tuning_options(speed_level=1)
        options.loop_vectorization = options.loop_interleaving = options.loop_unrolling = False
        pass_builder = binding.create_pass_builder(self._codegen._tm, options)
        pass_builder.getModulePassManager().run(self._final_module, pass_builder)


class SubroutineLibrary(JITCodeLibrary):
    """Keeps a function as unoptimized LLVM IR, since it is only ever linked into kernels."""

    @override
    def _optimize_final_module(self) -> None:
        """Do nothing. The kernel that links this function optimizes it."""

    @override
    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        # Numba writes to the environment global of each function, so those symbols must still be defined.
        names = [value.name for value in self._final_module.global_variables if "NumbaEnv" in value.name]
        definitions = "".join(f'@"{name}" = common global ptr null\n' for name in names)
        self._codegen._add_module(binding.parse_assembly(definitions))
        self._finalized = True
