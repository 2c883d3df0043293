"""How much each layer of a quantised network loses by itself."""

import numpy as np

from gatewright.kernels.network.graph import Floats, Network
from gatewright.kernels.network.quantization.fixed_point import decode, encode
from gatewright.kernels.network.quantization.planning import only_picks
from gatewright.kernels.network.reference import run_layer, trace_network


def layer_losses(original: Network, quantized: Network, images: Floats) -> dict[str, float]:
    """Each layer's squared error over its true output's squares, averaged over the images.

    Every layer starts from the true inputs, rounded, so none is blamed for those before it.
    """
    losses: dict[str, float] = {}
    for image in images:
        truth = trace_network(original, image[np.newaxis])
        tensors = {name: values[np.newaxis] for name, values in quantized.constants.items()}
        tensors[quantized.input] = truth[original.input]
        for layer in quantized.layers:
            name, encoding = layer.output, quantized.encodings.get(layer.output)
            result = tensors[name] = run_layer(layer, [tensors[x] for x in layer.inputs])
            if name not in truth:
                continue
            tensors[name] = truth[name] if encoding is None else encode(truth[name], encoding)
            if np.isfinite([result, truth[name]]).all() and not only_picks(layer):
                values = result if encoding is None else decode(result, encoding)
                losses[name] = losses.get(name, 0) + _loss(values, truth[name]) / len(images)
    return losses


def _loss(values: Floats, truth: Floats) -> float:
    signal = np.square(truth, dtype=np.float64).sum()
    return float(np.square(values - truth, dtype=np.float64).sum() / signal) if signal else 0.0
