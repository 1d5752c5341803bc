"""A builder of ONNX graphs, which assigns unique tensor names and enforces protobuf's size limit."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastneighbors.core.arrays import Array

try:
    import onnx
except ImportError as error:
    raise ImportError(
        "to_onnx requires the package onnx, which the extra 'onnx' installs: pip install '.[onnx]'."
    ) from error

type Tensor = str  # The name of a tensor in the graph.
type Shape = Sequence[int | str]

ROWS = "rows"  # The name of the dynamic dimension.
MAX_MODEL_BYTES = 2**31 - 2**16  # protobuf's limit, less a margin for the fields of the model itself.

# The oldest versions that have `TreeEnsemble`, so that the most runtimes accept the model.
_IR_VERSION = 10
_OPSET_VERSIONS = {"": 21, "ai.onnx.ml": 5}
_ML_OPERATORS = ("LabelEncoder", "TreeEnsemble")
_FIELD_HEADER_BYTES = 6  # The tag and the length of a nested message.


class GraphBuilder:
    """Appends to the graph of `model`. Inputs must be added first, so that they keep their names."""

    def __init__(self) -> None:
        self.model = onnx.ModelProto(
            ir_version=_IR_VERSION,
            producer_name="fastneighbors",
            opset_import=[onnx.helper.make_opsetid(*opset) for opset in _OPSET_VERSIONS.items()],
        )
        self._graph = self.model.graph
        self._graph.name = "trees"
        self._names: set[str] = set()
        self._byte_count = 0

    def add_input(self, name: str, dtype: Any, shape: Shape, description: str) -> Tensor:
        """Declare an input. The dtype `object` denotes strings."""
        return self._declare_value(self._graph.input, self._reserve_name(name), dtype, shape, description)

    def add_output(self, name: str, tensor: Tensor, dtype: Any, shape: Shape, description: str) -> None:
        """Declare `tensor` as an output. If an input has this `name`, underscores are appended to it."""
        name = self._declare_value(self._graph.output, self._reserve_name(name), dtype, shape, description)
        self._count_bytes(self._graph.node.add(op_type="Identity", input=[tensor], output=[name]))

    def add_constant(self, value: Array | float) -> Tensor:
        """Store `value`. A Python float becomes a float64 scalar, and a Python integer an int64 scalar."""
        name = self._reserve_name(f"constant_{len(self._names)}")
        array = np.asarray(value)
        self.check_size(array.nbytes)
        self._graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        self._count_bytes(self._graph.initializer[-1])
        return name

    def add_node(self, operator: str, *inputs: Tensor | Array | float, **attributes: Any) -> Tensor:
        """Apply an operator with one output, and return that output. Inputs that are values become constants.

        An array attribute is stored as a tensor, unless it is int64, which is stored as a list of integers.
        """
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output = self._reserve_name(f"{operator}_{len(self._names)}")
        domain = "ai.onnx.ml" if operator in _ML_OPERATORS else ""
        node = self._graph.node.add(op_type=operator, domain=domain, input=names, output=[output])
        for name, value in attributes.items():
            if not isinstance(value, np.ndarray):
                node.attribute.append(onnx.helper.make_attribute(name, value))
            elif value.dtype == np.int64:  # `make_attribute` would check the type of every element.
                node.attribute.add(name=name, type=onnx.AttributeProto.INTS, ints=value.tolist())
            else:
                node.attribute.append(onnx.helper.make_attribute(name, onnx.numpy_helper.from_array(value)))
        self._count_bytes(node)
        return output

    def add_cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        """Convert `tensor` to a NumPy `dtype`."""
        return self.add_node("Cast", tensor, to=_get_element_type(dtype))

    def add_concatenation(self, tensors: list[Tensor]) -> Tensor:
        """Join `tensors` along axis 1."""
        return tensors[0] if len(tensors) == 1 else self.add_node("Concat", *tensors, axis=1)

    def check_size(self, extra_bytes: int) -> None:
        """Raise a ValueError if the model cannot grow by `extra_bytes`."""
        if (byte_count := self._byte_count + extra_bytes) > MAX_MODEL_BYTES:
            raise ValueError(
                f"The ONNX model would take at least {byte_count:,} bytes, but protobuf limits its size to "
                "2 GiB. Fit a smaller model: lower n_estimators or max_leaf_nodes, or raise min_samples_leaf."
            )

    def _count_bytes(self, message: Any) -> None:
        self._byte_count += message.ByteSize() + _FIELD_HEADER_BYTES
        self.check_size(0)

    def _reserve_name(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def _declare_value(self, values: Any, name: str, dtype: Any, shape: Shape, description: str) -> str:
        values.append(onnx.helper.make_tensor_value_info(name, _get_element_type(dtype), shape, description))
        self._count_bytes(values[-1])
        return name


def _get_element_type(dtype: Any) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
