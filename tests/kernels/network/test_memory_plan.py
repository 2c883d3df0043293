from itertools import pairwise

import numpy as np
import pytest

from gatewright.kernels.network.builder import NetworkBuilder
from gatewright.kernels.network.graph import Reshape, Window
from gatewright.kernels.network.memory import batch_size_for, float_sizes, plan_memory
from gatewright.kernels.network.reference import run_layer, trace_network
from gatewright.storage.models.onnx_import.files import import_onnx
from support.onnx_models import random_images
from support.random_graphs import random_graph


def chain(*channels):
    layers, x = NetworkBuilder("x", (channels[0], 1, 1)), "x"
    for inputs, outputs in pairwise(channels):
        x = layers.convolve(x, np.ones((outputs, inputs, 1, 1)), np.zeros(outputs), Window())
    return layers.finish(x)


def test_a_chain_needs_only_its_largest_two_neighbours():
    assert plan_memory(chain(3, 40, 10, 30, 25, 2)).pool_bytes == 4 * (30 + 25)


def test_keeping_everything_needs_the_sum():
    assert plan_memory(chain(3, 40, 10), keep_all=True).pool_bytes == 4 * 53


@pytest.mark.parametrize("keep_all", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_a_network_run_inside_its_pool_gives_the_same_answer(seed, keep_all):
    proto, shape = random_graph(seed, steps=16)
    network = import_onnx(proto, "model").network
    sizes = float_sizes(network)
    aliases = {x.output: x.inputs[0] for x in network.layers if isinstance(x, Reshape)}
    scratch = {layer.output: 1000 for layer in network.layers[::3] if layer.output not in aliases}
    plan = plan_memory(
        network, sizes, alignment=64, keep_all=keep_all, aliases=aliases, scratch=scratch
    )
    assert all(offset % 64 == 0 for offset in (plan.offsets | plan.scratch_offsets).values())
    pool = np.zeros(plan.pool_bytes, np.uint8)

    def view(name):
        if name in network.constants:
            return network.constants[name][np.newaxis]
        part = pool[plan.offsets[name] : plan.offsets[name] + sizes[name]]
        return part.view(np.float32).reshape(1, *network.shapes[name])

    image = random_images(shape, count=1)
    view(network.input)[...] = image
    for layer in network.layers:
        if layer.output in aliases:
            continue
        # A device writes its output and workspace while it is still reading its inputs.
        view(layer.output)[...] = np.nan
        result = run_layer(layer, [view(name) for name in layer.inputs])
        view(layer.output)[...] = result
        if layer.output in scratch:
            start = plan.scratch_offsets[layer.output]
            pool[start : start + 1000] = 255
            assert np.array_equal(run_layer(layer, [view(name) for name in layer.inputs]), result)
    expected = trace_network(network, image)
    for name in expected if keep_all else [network.output]:
        assert np.array_equal(view(name), expected[name])


@pytest.mark.parametrize(
    ("budget", "expected"), [(1000, 9), (199, 1), (0, 1), (-5, 1), (1 << 40, 64)]
)
def test_the_batch_fits_the_budget_and_is_never_zero(budget, expected):
    assert batch_size_for(budget, 100, fixed_bytes=50, limit=64) == expected
