"""Walks an ONNX graph: folds what is constant, and turns the rest into layers."""

from collections import Counter
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

import numpy as np
import onnx
from onnx import numpy_helper

from gatewright.kernels.network.builder import NetworkBuilder
from gatewright.kernels.network.graph import Network, Shape
from gatewright.storage.errors import InputError
from gatewright.storage.models.onnx_import.math_operators import MATH_OPERATORS
from gatewright.storage.models.onnx_import.node import Node
from gatewright.storage.models.onnx_import.shape_operators import FLOAT_TYPES, SHAPE_OPERATORS
from gatewright.storage.models.onnx_import.tensors import (
    Constant,
    Tensor,
    TensorBuilder,
    Value,
    image_part,
)
from gatewright.storage.models.onnx_import.window_operators import WINDOW_OPERATORS

OPERATORS = MATH_OPERATORS | SHAPE_OPERATORS | WINDOW_OPERATORS
STANDARD_DOMAINS = ("", "ai.onnx")

_READ_SHAPES_ONLY = ("Shape", "Size")
_RANDOM = ("Random", "Bernoulli", "Multinomial")
# How NumPy and onnx report a node's impossible shapes, axes, types and sizes.
_NODE_FAULTS = (ValueError, LookupError, TypeError, MemoryError, onnx.checker.ValidationError)


def needed_nodes(graph: onnx.GraphProto, source: str) -> list[onnx.NodeProto]:
    """The nodes that the first output depends on, in an order in which they can run."""
    writers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    earlier: dict[int, list[int]] = {}
    pending = [graph.output[0].name]
    while pending:
        index = writers.get(pending.pop())
        if index is not None and index not in earlier:
            inputs = graph.node[index].input
            earlier[index] = [writers[name] for name in inputs if name in writers]
            pending.extend(inputs)
    order = sorted(earlier)
    if any(before >= index for index in order for before in earlier[index]):
        try:
            order = list(TopologicalSorter(earlier).static_order())
        except CycleError as error:
            raise InputError(f"{source} has a cycle in its graph. Export it again.") from error
    return [graph.node[index] for index in order]


def check_operators(nodes: Sequence[onnx.NodeProto], input_name: str, source: str) -> None:
    """Names every unsupported operator at once. Any standard one may work on constants."""
    computed = {input_name}
    unsupported: Counter[str] = Counter()
    for node in nodes:
        is_computed = not computed.isdisjoint(node.input)
        if is_computed and node.op_type not in _READ_SHAPES_ONLY:
            computed.update(name for name in node.output if name)
        if node.domain not in STANDARD_DOMAINS:
            unsupported[f"{node.domain}.{node.op_type}"] += 1
        elif node.op_type not in OPERATORS and (is_computed or not _can_fold(node)):
            unsupported[node.op_type] += 1
    if unsupported:
        names = ", ".join(
            name if count == 1 else f"{name} ({count} times)"
            for name, count in sorted(unsupported.items())
        )
        raise InputError(
            f"{source} uses operators that are not supported: {names}. "
            "Export the model without them; docs/models.md lists the supported ones."
        )


def _can_fold(node: onnx.NodeProto) -> bool:
    has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
    return onnx.defs.has(node.op_type) and not has_subgraph and not node.op_type.startswith(_RANDOM)


class Lowering:
    def __init__(
        self, graph: onnx.GraphProto, opset: int, image: onnx.ValueInfoProto, shape: Shape
    ) -> None:
        """`shape` is the input's, with the batch size at which the graph is to be followed."""
        self._opset = opset
        self._output = graph.output[0].name
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self._values: dict[str, Value] = {image.name: Tensor(image.name, shape)}
        self._integers = set() if image.type.tensor_type.elem_type in FLOAT_TYPES else {image.name}
        reserved = [name for node in graph.node for name in node.output]
        self._layers = NetworkBuilder(image.name, image_part(shape, shape[0]), reserved)
        self._build = TensorBuilder(self._layers, batch=shape[0])
        self._checker = onnx.checker.C.CheckerContext()
        self._checker.ir_version = onnx.IR_VERSION
        self._checker.opset_imports = dict.fromkeys(STANDARD_DOMAINS, opset)

    def run(self, nodes: Sequence[onnx.NodeProto], source: str) -> Network:
        read = {name for node in nodes for name in node.input if name} | {self._output}
        for node in nodes:
            try:
                self._visit(node)
                if missing := read.intersection(node.output) - self._values.keys():
                    raise ValueError(f"its extra output {min(missing)!r} is not supported")
            except _NODE_FAULTS as error:
                cause = str(error).partition("\n")[0].rstrip(". ")
                raise InputError(
                    f"{source}: cannot run {node.op_type} node "
                    f"{node.name or node.output[0]!r}: {cause}. "
                    "Check the input size, or export the model again for inference."
                ) from error
        output = self._values.get(self._output)
        if not isinstance(output, Tensor):
            raise InputError(
                f"{source}: the first output, {self._output!r}, does not depend on the image. "
                "Export the model with its predictions as the first output."
            )
        return self._layers.finish(output.name)

    def _visit(self, proto: onnx.NodeProto) -> None:
        inputs = [self._value(name) if name else None for name in proto.input]
        if not any(isinstance(value, Tensor) for value in inputs):
            self._values.update(zip(proto.output, self._fold(proto), strict=False))
            return
        proto.domain = ""
        onnx.checker.check_node(proto, self._checker)
        self._follow_integers(proto)
        node = Node(proto, inputs, self._opset)
        self._layers.stem = proto.output[0]
        result = OPERATORS[proto.op_type](node, self._build)
        if node.unread:
            raise ValueError(f"its attribute {min(node.unread)!r} is not supported")
        outputs = result if isinstance(result, list) else [result]
        for name, value in zip(proto.output, outputs, strict=False):
            self._values[name] = value
            if isinstance(value, Tensor):
                self._layers.name(value.name, name)

    def _follow_integers(self, proto: onnx.NodeProto) -> None:
        """Integer pixels may be moved about as floats, but their arithmetic wraps and rounds."""
        if self._integers.isdisjoint(proto.input) or proto.op_type in ("Cast", *_READ_SHAPES_ONLY):
            return
        if proto.op_type not in SHAPE_OPERATORS:
            raise ValueError("it computes in integers, before the input is cast to floats")
        self._integers.update(name for name in proto.output if name)

    def _value(self, name: str) -> Value:
        if name not in self._values:
            if name not in self._initializers:
                raise ValueError(f"nothing provides its input {name!r}")
            self._values[name] = numpy_helper.to_array(self._initializers[name])
        return self._values[name]

    def _fold(self, proto: onnx.NodeProto) -> list[Constant]:
        if proto.op_type == "Constant" and proto.attribute[0].name == "value":
            return [numpy_helper.to_array(proto.attribute[0].t)]
        from onnx.reference import ReferenceEvaluator  # Slow to import, and often not needed.

        proto.domain = ""
        feeds = {name: self._values[name] for name in proto.input if name}
        # A lone node would be evaluated at the newest opset.
        graph = onnx.helper.make_graph(
            [proto],
            "constant",
            [onnx.ValueInfoProto(name=name) for name in feeds],
            [onnx.ValueInfoProto(name=name) for name in proto.output if name],
        )
        # onnx evaluates DequantizeLinear only from opset 19, which added types and nothing else.
        opset = max(self._opset, 19) if proto.op_type == "DequantizeLinear" else self._opset
        try:
            results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
        except RuntimeError as error:
            raise ValueError(f"its constant value cannot be worked out: {error}") from error
        return [np.asarray(result) for result in results]
