"""Lowers Numba IR to less LLVM IR than Numba does, which is safe in code that has no reference counts."""

from collections import Counter
from typing import override

from llvmlite import ir as llvm_ir
from numba.core import ir, typed_passes
from numba.core.analysis import compute_cfg_from_blocks, compute_use_defs
from numba.core.compiler_machinery import register_pass
from numba.core.datamodel import DataModelManager
from numba.core.datamodel.models import TupleModel
from numba.core.lowering import Lower
from numba.core.types.containers import NamedTuple
from numba.extending import register_model

# The packages whose NamedTuples are passed unflattened. Add any new top-level package here.
_PACKAGE_PREFIXES = ("fastneighbors.", "trees.")


class _UnflattenedTupleModel(TupleModel):
    """Passes a tuple as one LLVM argument, instead of one argument for each scalar in it."""

    @override
    def get_argument_type(self) -> llvm_ir.Type:
        return self.get_value_type()

    @override
    def as_argument(self, builder: llvm_ir.IRBuilder, value: llvm_ir.Value) -> llvm_ir.Value:
        return value

    @override
    def from_argument(self, builder: llvm_ir.IRBuilder, value: llvm_ir.Value) -> llvm_ir.Value:
        return value


@register_model(NamedTuple)
def _make_tuple_model(manager: DataModelManager, tuple_type: NamedTuple) -> TupleModel:
    """Return the data model of any NamedTuple in the process. Those of other packages keep the default."""
    if tuple_type.instance_class.__module__.startswith(_PACKAGE_PREFIXES):
        return _UnflattenedTupleModel(manager, tuple_type)
    return TupleModel(manager, tuple_type)


def find_register_variables(blocks: dict[int, ir.Block]) -> set[str]:
    """Return the variables that need no stack slot: those with one assignment, which dominates every use.

    Numba's own analysis finds only the variables that are local to one basic block.
    """
    assignments = [
        (statement.target.name, label)
        for label, block in blocks.items()
        for statement in block.find_insts(ir.Assign)
    ]
    defining_labels = dict(assignments)
    dominators = compute_cfg_from_blocks(blocks).dominators()
    assignment_counts = Counter(name for name, _ in assignments)
    variables = {name for name, count in assignment_counts.items() if count == 1}
    for label, used_names in compute_use_defs(blocks).usemap.items():
        # Blocks are lowered in label order, so the definition must also have a lower label than the use.
        variables -= {
            name
            for name in used_names & variables
            if defining_labels[name] >= label or defining_labels[name] not in dominators[label]
        }
    return variables


class _KernelLower(Lower):
    """Lowers Numba IR to LLVM IR with fewer stack slots and no cleanup of variables."""

    @override
    def _find_singly_assigned_variable(self) -> None:
        self._singly_assigned_vars = find_register_variables(self.func_ir.blocks)
        self._blk_local_varmap: dict[str, llvm_ir.Value] = {}

    @override
    def pre_lower(self) -> None:
        super().pre_lower()
        # LLVM would inline even a long function into each caller, to save passing its many arguments.
        if not self.fndesc.inline:
            self.function.attributes.add("noinline")

    @override
    def delvar(self, name: str) -> None:
        """Do nothing, since there is no reference to release."""


@register_pass(mutates_CFG=True, analysis_only=False)
class KernelLoweringPass(typed_passes.BaseNativeLowering):
    _name = "fastneighbors_lowering"
    lowering_class = _KernelLower
