"""Writes small ONNX models, and gets ONNX Runtime's answers for them."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

TOLERANCE = 1e-4


def relative_error(actual, expected):
    """The relative L2 error of the worst image."""
    assert actual.shape == expected.shape
    actual, expected = (x.reshape(len(x), -1).astype(np.float64) for x in (actual, expected))
    sizes = np.maximum(np.linalg.norm(expected, axis=1), 1e-30)
    return (np.linalg.norm(actual - expected, axis=1) / sizes).max()


def random_images(shape, count=3, seed=0):
    """Noise of a different strength for each image, so that pooling does not make them alike."""
    noise = np.random.default_rng(seed).normal(size=(count, *shape))
    return (noise.T * np.linspace(0.5, 2, count)).T.astype(np.float32, order="C")


def peer_session(model):
    """ONNX Runtime on a model or its path, running the graph as it is written."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    content = model.SerializeToString() if hasattr(model, "graph") else str(model)
    return onnxruntime.InferenceSession(content, options)


def peer_answers(model, images, batch=1):
    """ONNX Runtime's first output, as one flat row for each image."""
    session = peer_session(model)
    name = session.get_inputs()[0].name
    batches = [images[start : start + batch] for start in range(0, len(images), batch)]
    return np.concatenate([session.run(None, {name: x})[0].reshape(batch, -1) for x in batches])


class Graph:
    """`graph.Relu(x)` adds a node and returns its output. Arrays become initializers."""

    def __init__(self, shape, opset=17, element_type=TensorProto.FLOAT, seed=0):
        self.input = "x"
        self.opset = opset
        self.random = np.random.default_rng(seed)
        self.inputs = [helper.make_tensor_value_info("x", element_type, shape)]
        self.nodes, self.initializers = [], []

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, **attributes):
            names = [
                f"{operator.lower()}{len(self.nodes)}{'_' * extra}" for extra in range(outputs)
            ]
            inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            self.nodes.append(helper.make_node(operator, inputs, names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def constant(self, values):
        """Python's floats become float32, and its integers int64."""
        array = np.asarray(values)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        self.initializers.append(numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def weights(self, *shape):
        """Random values that keep a layer's output about as large as its input."""
        return self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))

    def convolution(self, x, channels, filters, size=3, group=1, **attributes):
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [size // 2] * 4)
        weights = self.weights(filters, channels // group, size, size)
        return self.Conv(x, weights, self.weights(filters) / 4, group=group, **attributes)

    def batch_norm(self, x, channels):
        gain, variance = self.random.uniform(0.5, 1.5, (2, channels))
        bias, mean = self.random.normal(0, 0.3, (2, channels))
        return self.BatchNormalization(x, gain, bias, mean, variance, epsilon=1e-3)

    def classifier(self, x, channels, classes=5):
        pooled = self.Flatten(self.GlobalAveragePool(x))
        return self.Gemm(pooled, self.weights(classes, channels), self.weights(classes), transB=1)

    def model(self, *outputs):
        outputs = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)
