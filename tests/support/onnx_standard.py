"""The ONNX standard's operator cases and light models, made into models with one image input."""

import warnings
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case import node as node_cases

from gatewright.storage.models.onnx_import.lowering import OPERATORS

LIGHT_FOLDER = Path(onnx.__file__).parent / "backend/test/data/light"
LIGHT_MODELS = (
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "shufflenet",
    "squeezenet",
    "vgg19",
    "zfnet512",
)

_FIRST_AXIS_IS_BATCH = ("AveragePool", "Conv", "LRN", "MaxPool")


@cache
def standard_cases():
    """Every case of a supported operator whose first input and output are float32.

    By operator, each as (name, model, inputs, outputs).
    """
    package = Path(node_cases.__file__).parent
    wanted = {operator.lower() for operator in OPERATORS}
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        # Importing a module generates its cases; importing all of them takes many seconds.
        for file in sorted(package.glob("*.py")):
            if file.stem.replace("_", "") in wanted or file.stem.startswith("batch"):
                import_module(f"{node_cases.__name__}.{file.stem}")
    cases = {}
    for case in node_cases._NodeTestCases:
        nodes = case.model.graph.node
        if len(nodes) == 1 and nodes[0].op_type in OPERATORS and "expanded" not in case.name:
            inputs, outputs = ([_as_array(x) for x in values] for values in case.data_sets[0])
            if all(getattr(x[0], "dtype", None) == np.float32 for x in (inputs, outputs)):
                entry = (case.name, case.model, inputs, outputs)
                cases.setdefault(nodes[0].op_type, []).append(entry)
    return cases


def _as_array(value):
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def node_case(original, inputs, outputs, image=0, output=0):
    """(model, images, expected rows), with one input as the image and the others constant."""
    source = original.graph
    operator = source.node[0].op_type
    image_name, pixels = source.input[image].name, inputs[image]
    constants = [
        numpy_helper.from_array(values, info.name)
        for info, values in zip(source.input, inputs, strict=True)
        if info.name != image_name
    ]
    nodes = list(source.node)
    if operator not in _FIRST_AXIS_IS_BATCH:
        # The whole tensor is one image, so that cases along the first axis count too.
        constants.append(numpy_helper.from_array(np.array(pixels.shape, np.int64), "image_shape"))
        nodes.insert(0, helper.make_node("Reshape", ["image", "image_shape"], [image_name]))
        image_name, pixels = "image", pixels.reshape(1, -1)
    graph = helper.make_graph(
        nodes,
        "case",
        [helper.make_tensor_value_info(image_name, TensorProto.FLOAT, pixels.shape)],
        [source.output[output]],
        constants,
    )
    model = helper.make_model(graph, opset_imports=original.opset_import, ir_version=10)
    return model, pixels, outputs[output].reshape(len(pixels), -1)


def light_model(name):
    """A light model with seeded random weights in place of its constant ones."""
    model = onnx.load(LIGHT_FOLDER / f"light_{name}.onnx")
    graph = model.graph
    random = np.random.default_rng(0)
    stored = {tensor.name: tensor for tensor in graph.initializer}
    factors = set()
    for node in reversed(graph.node):
        if node.op_type == "BatchNormalization":
            factors.update((node.input[1], node.input[4]))
        elif node.op_type == "Mul" or (node.op_type == "Unsqueeze" and node.output[0] in factors):
            factors.update(node.input)
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = numpy_helper.to_array(stored[node.input[0]])
        values = random.random(shape, np.float32)
        values -= 0.5
        if node.output[0] in factors:
            values = 1 + values / 2
        elif len(shape) == 1:
            values /= 4
        else:
            values *= np.float32(np.sqrt(20 / np.prod(shape[1:] if shape[0] > 1 else shape[-1:])))
        graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
        graph.node.remove(node)
    # A softmax that saturates, or one of nearly equal logits, would hide a wrong layer.
    if graph.node[-1].op_type == "Softmax":
        graph.output[0].name = graph.node[-1].input[0]
        del graph.node[-1]
    model.ir_version = 4  # From this version on, weights need not be listed as inputs.
    return model
