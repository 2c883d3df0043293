"""Well-known networks with random weights, as ONNX models.

The weights carry torchvision's names, so the same numbers load into its models.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SIZE = 224
CLASSES = 1000


class Writer:
    """Each method adds nodes and returns the name of their output."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: dict[str, np.ndarray] = {}
        self.channels = {"images": 3}

    def node(self, operator: str, *inputs: str, **attributes: object) -> str:
        output = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        self.channels[output] = self.channels[inputs[0]]
        return output

    def weight(self, name: str, shape: tuple[int, ...], middle: float, reach: float) -> str:
        values = self.random.random(shape, np.float32) * 2 - 1
        self.weights[name] = values * np.float32(reach) + np.float32(middle)
        return name

    def parameters(self, name: str, shape: tuple[int, ...], biased: bool) -> list[str]:
        names = [self.weight(f"{name}.weight", shape, 0, (5 / np.prod(shape[1:])) ** 0.5)]
        return [*names, self.weight(f"{name}.bias", shape[:1], 0, 0.1)] if biased else names

    def convolution(
        self,
        x: str,
        name: str,
        channels: int,
        size: int,
        stride: int = 1,
        groups: int = 1,
        norm: str | None = None,
    ) -> str:
        shape = (channels, self.channels[x] // groups, size, size)
        window = {"strides": [stride] * 2, "pads": [size // 2] * 4}
        x = self.node("Conv", x, *self.parameters(name, shape, not norm), group=groups, **window)
        self.channels[x] = channels
        if not norm:
            return x
        middles = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
        names = [
            self.weight(f"{norm}.{part}", (channels,), at, 0.1) for part, at in middles.items()
        ]
        return self.node("BatchNormalization", x, *names)

    def dense(self, x: str, name: str, inputs: int, outputs: int) -> str:
        return self.node("Gemm", x, *self.parameters(name, (outputs, inputs), True), transB=1)

    def classifier(self, x: str, name: str) -> str:
        pooled = self.node("Flatten", self.node("GlobalAveragePool", x))
        return self.dense(pooled, name, self.channels[x], CLASSES)

    def model(self, output: str) -> onnx.ModelProto:
        graph = helper.make_graph(
            self.nodes,
            "network",
            [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, SIZE, SIZE])],
            [helper.make_tensor_value_info(output, TensorProto.FLOAT, ["batch", CLASSES])],
            [numpy_helper.from_array(values, name) for name, values in self.weights.items()],
        )
        # In this operator set, the bounds of a clip are attributes.
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 10)], ir_version=8)


def resnet(blocks: tuple[int, ...], bottleneck: bool) -> onnx.ModelProto:
    net = Writer()
    x = net.node("Relu", net.convolution("images", "conv1", 64, 7, 2, norm="bn1"))
    x = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, count in enumerate(blocks):
        for block in range(count):
            name, width = f"layer{stage + 1}.{block}", 64 << stage
            stride = 2 if stage and not block else 1
            units = [(width, 3, stride), (width, 3, 1)]
            if bottleneck:
                units = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            branch = x
            for number, unit in enumerate(units, 1):
                branch = net.node("Relu", branch) if number > 1 else branch
                norm = f"{name}.bn{number}"
                branch = net.convolution(branch, f"{name}.conv{number}", *unit, norm=norm)
            if net.channels[x] != net.channels[branch]:
                shortcut, norm = f"{name}.downsample.0", f"{name}.downsample.1"
                x = net.convolution(x, shortcut, net.channels[branch], 1, stride, norm=norm)
            x = net.node("Relu", net.node("Add", branch, x))
    return net.model(net.classifier(x, "fc"))


def vgg16() -> onnx.ModelProto:
    net, x, index = Writer(), "images", 0
    for channels, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(count):
            x = net.node("Relu", net.convolution(x, f"features.{index}", channels, 3))
            index += 2
        x = net.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
        index += 1
    x = net.node("Relu", net.dense(net.node("Flatten", x), "classifier.0", 512 * 7 * 7, 4096))
    x = net.node("Relu", net.dense(x, "classifier.3", 4096, 4096))
    return net.model(net.dense(x, "classifier.6", 4096, CLASSES))


def mobilenet_v2() -> onnx.ModelProto:
    net = Writer()

    def unit(x: str, name: str, *window: int) -> str:
        x = net.convolution(x, f"{name}.0", *window, norm=f"{name}.1")
        return net.node("Clip", x, min=0.0, max=6.0)

    x, index = unit("images", "features.0", 32, 3, 2), 1
    stages = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    for channels, count, stride in stages:
        for block in range(count):
            name, expands = f"features.{index}.conv", int(index > 1)
            wide = unit(x, f"{name}.0", 6 * net.channels[x], 1) if expands else x
            width = net.channels[wide]
            wide = unit(wide, f"{name}.{expands}", width, 3, 1 if block else stride, width)
            norm = f"{name}.{expands + 2}"
            narrow = net.convolution(wide, f"{name}.{expands + 1}", channels, 1, norm=norm)
            x, index = net.node("Add", x, narrow) if block else narrow, index + 1
    return net.model(net.classifier(unit(x, f"features.{index}", 1280, 1), "classifier.1"))


# By torchvision's name for each.
ARCHITECTURES = {
    "resnet18": lambda: resnet((2, 2, 2, 2), bottleneck=False),
    "resnet50": lambda: resnet((3, 4, 6, 3), bottleneck=True),
    "vgg16": vgg16,
    "mobilenet_v2": mobilenet_v2,
}
