"""A model's layers, work and memory as plain values, for `inspect`."""

import math
import re
from typing import Any

from gatewright.kernels.network import graph
from gatewright.kernels.network.graph import Layer, Network
from gatewright.kernels.network.memory import FLOAT_BYTES, float_sizes, plan_memory
from gatewright.storage.models.model import Model


def describe_model(model: Model) -> dict[str, Any]:
    """Shapes, operations and activation bytes are for one image, in dense float32."""
    network = model.network
    sizes = float_sizes(network)
    layers = [
        {
            "name": layer.output,
            "kind": _kind(layer),
            "details": ", ".join(_details(layer)),
            "inputs": [name for name in layer.inputs if name not in network.constants],
            "shape": list(layer.shape),
            "parameters": _parameters(layer, network),
            "operations": operations(layer, network),
            "output_bytes": sizes[layer.output],
        }
        for layer in network.layers
    ]
    parameters = sum(_parameters(layer, network) for layer in network.layers)
    return {
        "source": model.source,
        "fingerprint": model.fingerprint,
        "input_shape": list(network.input_shape),
        "channels_last": model.channels_last,
        "output_shape": list(network.output_shape),
        "output_kind": model.output_kind,
        "class_names": list(model.class_names) if model.class_names else None,
        "preprocessing": model.preprocessing and model.preprocessing.model_dump(mode="json"),
        "parameters": parameters,
        "operations": sum(operations(layer, network) for layer in network.layers),
        "weight_bytes": FLOAT_BYTES * parameters,
        "pooled_activation_bytes": plan_memory(network).pool_bytes,
        "kept_activation_bytes": plan_memory(network, keep_all=True).pool_bytes,
        "layers": layers,
    }


def operations(layer: Layer, network: Network) -> int:
    """Arithmetic for one image. A multiply-add is two; what a convolution has absorbed is free."""
    outputs = math.prod(layer.shape)
    match layer:
        case graph.Convolution():
            return 2 * outputs * math.prod(layer.weights.shape[1:])
        case graph.Pooling():
            return outputs * math.prod(layer.window.size)
        case graph.LocalResponseNorm():
            return 2 * outputs * layer.size
        case graph.Elementwise() | graph.Activate() | graph.Reduce() | graph.Softmax():
            return max(outputs, math.prod(network.shapes[layer.inputs[0]]))
    return 0


def _kind(layer: Layer) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", " ", type(layer).__name__).lower()


def _parameters(layer: Layer, network: Network) -> int:
    if isinstance(layer, graph.Convolution):
        return layer.weights.size + layer.bias.size
    return sum(network.constants[name].size for name in layer.inputs if name in network.constants)


def _details(layer: Layer) -> list[str]:
    details: list[str] = []
    match layer:
        case graph.Convolution():
            details += _window_details(layer.window)
            details += [f"{layer.groups} groups"] if layer.groups > 1 else []
            details += ["residual"] if len(layer.inputs) > 1 else []
        case graph.Pooling():
            details += [layer.kind, *_window_details(layer.window)]
        case graph.LocalResponseNorm():
            details += [f"{layer.size} channels"]
        case graph.Elementwise():
            details += [layer.operation]
        case graph.Reduce():
            details += [layer.kind, f"axis {layer.axis}"]
        case graph.Softmax():
            details += ["log", f"axis {layer.axis}"] if layer.log else [f"axis {layer.axis}"]
        case graph.Concat() | graph.Gather():
            details += [f"axis {layer.axis}"]
        case graph.Transpose():
            details += [f"order {' '.join(map(str, layer.order))}"]
    activation = getattr(layer, "activation", graph.IDENTITY)
    return details if activation == graph.IDENTITY else [*details, activation.kind]


def _window_details(window: graph.Window) -> list[str]:
    details = ["{}x{}".format(*window.size)]
    for label, values, usual in (
        ("stride", window.strides, 1),
        ("pad", window.pads, 0),
        ("dilation", window.dilations, 1),
    ):
        if set(values) != {usual}:
            shown = values[:1] if len(set(values)) == 1 else values
            details.append(f"{label} {' '.join(map(str, shown))}")
    return details
