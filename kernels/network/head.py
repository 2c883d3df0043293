"""The end of a network: what its output means, and where its classifier begins."""

import math
from dataclasses import replace
from typing import Literal

from gatewright.kernels.network import graph
from gatewright.kernels.network.builder import Names
from gatewright.kernels.network.graph import Layer, Network
from gatewright.kernels.network.rewriting import drop_dead_layers
from gatewright.kernels.network.windows import AnyConvolution, AnyPooling

OutputKind = Literal["logits", "probabilities", "log_probabilities"]
_COMPUTES_NOTHING = graph.Reshape | graph.Transpose | graph.Quantize | graph.Dequantize


def cut(network: Network, tensor: str) -> Network:
    """The network whose output is one of this network's layers. Bytes become floats."""
    if (encoding := network.encodings.get(tensor)) is not None:
        floats = graph.Dequantize(
            inputs=(tensor,),
            output=Names(list(network.shapes)).fresh(tensor),
            shape=network.shapes[tensor],
            scale=encoding.scale,
            zero=encoding.zero,
        )
        network, tensor = replace(network, layers=(*network.layers, floats)), floats.output
    return drop_dead_layers(replace(network, output=tensor))


def output_kind(network: Network) -> OutputKind:
    """Sigmoids count as probabilities: each class has its own, and they need not add up to 1."""
    producers = {layer.output: layer for layer in network.layers}

    def share_of(tensor: str) -> float:
        """The total weight of the probabilities that a tensor mixes; NaN if it is no mixture."""
        layer = producers.get(tensor)
        if isinstance(layer, graph.Elementwise) and layer.activation == graph.IDENTITY:
            left, right = layer.inputs
            if layer.operation == "add":
                return math.nan if math.isnan(share := share_of(left)) else share + share_of(right)
            if layer.operation == "multiply":
                left, right = (right, left) if left in network.constants else (left, right)
                return number(right) * share_of(left) if number(right) > 0 else math.nan
            if layer.operation == "divide" and number(right) > 0:
                return share_of(left) / number(right)
        return 1.0 if kind_of(tensor) == "probabilities" else math.nan

    def number(tensor: str) -> float:
        values = network.constants.get(tensor)
        return float(values.item()) if values is not None and values.size == 1 else math.nan

    def kind_of(tensor: str) -> OutputKind:
        layer = producers.get(tensor)
        activation = getattr(layer, "activation", graph.IDENTITY).kind
        if activation == "sigmoid":
            return "probabilities"
        match layer:
            case graph.Softmax():
                return "log_probabilities" if layer.log else "probabilities"
            case graph.Reshape() | graph.Transpose() | graph.Gather():
                return kind_of(layer.inputs[0])
            case graph.Pooling(kind="mean") | graph.Reduce(kind="mean"):
                if kind_of(layer.inputs[0]) == "probabilities":
                    return "probabilities"
            case graph.Activate() if activation == "clip":
                if kind_of(layer.inputs[0]) == "probabilities":
                    return "probabilities"
            case graph.Activate() if activation == "log":
                if kind_of(layer.inputs[0]) == "probabilities":
                    return "log_probabilities"
            case graph.Activate() if activation == "exp":
                if kind_of(layer.inputs[0]) == "log_probabilities":
                    return "probabilities"
            case graph.Elementwise(operation="divide") if activation == "identity":
                # A softmax spelt out ends by dividing values by their sum.
                total = producers.get(layer.inputs[1])
                is_sum = isinstance(total, graph.Reduce) and total.kind == "sum"
                if total is not None and is_sum and total.inputs == layer.inputs[:1]:
                    return "probabilities"
        return "logits"

    # An ensemble ends in a weighted mean of its members' probabilities.
    is_mixture = math.isclose(share_of(network.output), 1, rel_tol=1e-3)
    return "probabilities" if is_mixture else kind_of(network.output)


def feature_network(network: Network) -> Network | None:
    """The network that gives the classifier's input as one flat row; None if there is no such.

    A classifier that is applied at every position and then averaged, as SqueezeNet's is, has the
    average of its input as features. A network that ends in pooled features gives those.
    """
    tail = _tail(network)
    last = tail[-1]
    outputs = math.prod(network.output_shape)
    if _is_classifier(last, network) and last.shape[0] == outputs:
        features = cut(network, last.inputs[0])
        if all(isinstance(layer, _COMPUTES_NOTHING) for layer in features.layers):
            return None
        return _flattened(features, average=last.shape[1:] != (1, 1))
    for layer in tail:
        if isinstance(layer, AnyPooling) and layer.shape[1:] == (1, 1):
            if output_kind(network) == "logits":
                return _flattened(network, average=False)
            break
    return None


def _tail(network: Network) -> list[Layer]:
    """The layers from the output back to the first that has weights or joins two branches."""
    producers = {layer.output: layer for layer in network.layers}
    tail = [producers[network.output]]
    while not isinstance(tail[-1], AnyConvolution | graph.Concat):
        sources = [producers[name] for name in tail[-1].inputs if name in producers]
        if len(sources) == 2 and isinstance(sources[1], graph.Reduce):
            sources.pop()  # A softmax spelt out joins values with their sum or maximum.
        if len(sources) != 1:
            break
        tail.append(sources[0])
    return tail


def _is_classifier(layer: Layer, network: Network) -> bool:
    if not isinstance(layer, AnyConvolution) or layer.groups > 1 or len(layer.inputs) > 1:
        return False
    return layer.window.size in ((1, 1), network.shapes[layer.inputs[0]][1:])


def _flattened(network: Network, *, average: bool) -> Network:
    names = Names(list(network.shapes))
    source, shape = network.output, network.output_shape
    added: list[Layer] = []
    if average:
        window = graph.Window(size=(shape[1], shape[2]))
        pooled, shape = names.fresh("features"), (shape[0], 1, 1)
        added.append(
            graph.Pooling(inputs=(source,), output=pooled, shape=shape, kind="mean", window=window)
        )
        source = pooled
    flat = graph.Reshape(
        inputs=(source,), output=names.fresh("features"), shape=(math.prod(shape),)
    )
    return replace(network, layers=(*network.layers, *added, flat), output=flat.output)
