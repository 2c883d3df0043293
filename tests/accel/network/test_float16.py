"""The float16 kernels: on an NVIDIA GPU as they are, and elsewhere with stand-ins for their PTX."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from gatewright.accel.backend import Ability
from gatewright.accel.backends.opencl.accelerator import OpenCLAccelerator
from gatewright.accel.checks import network_check
from gatewright.kernels.network import graph
from gatewright.kernels.network.cases import half_cases
from gatewright.kernels.network.known_answer import SCALING
from gatewright.kernels.network.opencl.attention import attention_launch
from gatewright.kernels.network.opencl.half import tiles
from gatewright.kernels.network.opencl.half.storage import half_tensors, typed
from gatewright.kernels.network.opencl.layout import logical_batch, stored_shape
from gatewright.kernels.network.reference import run_layer, run_network
from gatewright.storage.errors import InputError
from gatewright.storage.models.onnx_import.files import import_onnx
from support import half_networks as halves
from support import network_cases as cases
from support.layers import RELU, Builder, relative_error, window
from support.oclgrind import oclgrind_log
from support.onnx_families import FAMILIES
from support.onnx_models import random_images
from support.onnx_standard import light_model
from support.prerequisites import skip_on_this_hardware
from support.random_graphs import random_graph
from support.warps import SimulatedWarps

LAYER_CASES = (
    halves.residual_block,
    cases.dense_convolutions,
    cases.grouped_convolutions,
    cases.pools_and_norms,
    cases.arithmetic,
    cases.shapes_and_axes,
    cases.excitations,
    cases.normalisations,
    cases.attentions,
    cases.products_and_rankings,
)
WHOLE_MODELS = {
    "families": lambda: ((name, make()) for name, make in FAMILIES.items()),
    "light": lambda: ((name, light_model(name)) for name in ("squeezenet", "inception_v1")),
    "random": lambda: ((f"seed {seed}", random_graph(seed)[0]) for seed in range(30)),
}


@pytest.fixture
def card(runtime):
    if Ability.HALF_NETWORKS not in runtime.device.abilities:
        skip_on_this_hardware("it takes real tensor cores")
    return runtime


@pytest.fixture
def nvidia(runtime):
    if runtime.device.id not in ("cpu:0", "gpu:0"):
        skip_on_this_hardware("checked on the first device of this kind")
    return halves.with_tensor_cores(runtime)


def run(runtime, net, images, batch_size=2):
    network = net.network().in_precision("float16")
    with closing(cases.open_on(runtime, network, batch_size=batch_size)) as engine:
        return engine.run(images)


def test_scores_positions_and_infinite_padding_stay_in_float32():
    net = Builder(8, 4, 4)
    first = net.convolve("x", 8, window(1))
    padded = net.add(graph.Gather, [first], (8, 5, 4), axis=1, indices=(0, 1, 2, 3, -1), fill=-1e9)
    pooled = net.pool(padded, "max", window(2))
    mixed = net.convolve(pooled, 8, window(1))
    scores = net.convolve(mixed, 8, window(1))
    best = net.add(graph.TopK, [scores], (2, 4, 3), axis=0, positions=True)
    net.concat(0, best, best)
    assert half_tensors(net.network()) == {pooled, mixed}


@pytest.mark.slow
@pytest.mark.parametrize("case", LAYER_CASES)
def test_layers_agree_with_the_reference(nvidia, case):
    halves.assert_layers_agree(nvidia, halves.after_a_copy(case))


def test_the_known_answers_of_verify(card):
    for case in half_cases():
        check = network_check(OpenCLAccelerator(card).network_engine, *case)
        assert check.require(card.device) > 1e-5, f"{case.name} was not rounded"


@pytest.mark.parametrize("kind", WHOLE_MODELS)
def test_whole_models_stay_near_the_reference(card, kind):
    for name, proto in WHOLE_MODELS[kind]():
        network = import_onnx(proto, name).network
        images = random_images(network.input_shape, count=2)
        with closing(cases.open_on(card, network.in_precision("float16"), batch_size=2)) as engine:
            assert relative_error(engine.run(images), run_network(network, images)) < 1e-2, name


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_every_tile_and_batch_size_gives_the_same_bits(nvidia, architecture, monkeypatch):
    gpu, net = cases.shaped_as(nvidia, nvidia_architecture=architecture), Builder(24, 9, 10)
    net.convolve("x", 136, window(3, pad=1))
    images, outputs = net.images(3), []
    choices = tiles.half_tiles(gpu.target)  # A CPU compiles slowly, and takes two.
    for number, tile in enumerate(choices if nvidia.device.kind == "gpu" else choices[:3:2]):
        monkeypatch.setattr(tiles, "half_tile", lambda *_, tile=tile: tile)
        outputs.append(run(gpu, net, images, batch_size=1 + number % 3))
    assert relative_error(outputs[0], run_network(net.network(), images)) < 2e-3
    np.testing.assert_array_equal(outputs[1:], outputs[:-1])


def test_attention_on_tensor_cores(card):
    halves.assert_layers_agree(card, halves.after_a_copy(halves.attentions))


@pytest.mark.slow
def test_attention_on_simulated_warps(tmp_path):
    net, warps = halves.attentions(), SimulatedWarps(tmp_path)
    network = replace(net.network().in_precision("float16"), halves=frozenset(net.shapes))
    for layer in (net.layers[0], net.layers[-1]):
        given = [net.values(2, *net.shapes[name]).astype(np.float16) for name in layer.inputs]
        launch = typed(attention_launch(layer, network, warps.target), network.halves)
        output = np.full((2, *stored_shape(layer.shape)), np.nan, np.float16)
        halves.on_simulated_warps(warps, launch, [np.moveaxis(x, 1, -1) for x in given], output)
        expected = run_layer(layer, [x.astype(np.float32) for x in given])
        assert relative_error(logical_batch(output, layer.shape), expected) < halves.TOLERANCE


def amplifier(factor):
    """A clip and a maximum follow the product, and either would hide an infinity."""
    net = Builder(8, 2, 2)
    weights = {"weights": factor * np.eye(8, dtype=np.float32)[..., None, None]}
    loud = net.add(graph.Convolution, ["x"], (8, 2, 2), bias=np.zeros(8, np.float32), **weights)
    clipped = net.add(graph.Activate, [loud], activation=graph.Activation("clip", 0.0, 6.0))
    net.convolve(net.pool(clipped, "max", window(2)), 8, window(1), activation=RELU)
    return net, loud


@pytest.mark.parametrize("value", [66.0, -66.0, 1e5])
def test_a_value_past_the_range_is_an_error_that_names_its_layer(nvidia, value):
    (net, loud), images = amplifier(1000), np.full((5, 8, 2, 2), 65, np.float32)
    assert relative_error(run(nvidia, net, images), run_network(net.network(), images)) < 1e-3
    images[3, 5, 1, 0] = value
    with pytest.raises(InputError, match=f"'{loud}(#1)?' meets a value that float16 cannot hold"):
        run(nvidia, net, images)


def test_an_overflow_deep_in_a_model_is_traced_to_its_layer(card):
    """With these weights, the reference first passes the range there, at 69,383."""
    network = import_onnx(light_model("shufflenet"), "shufflenet").network.in_precision("float16")
    with pytest.raises(InputError, match="'r157' meets a value"):
        cases.open_on(card, network, batch_size=2).run(random_images(network.input_shape, count=2))


def test_an_image_that_is_not_finite_spoils_only_its_own_answer(nvidia):
    net, _ = amplifier(1)
    images = net.images(4)
    images[0, 1, 1, 1], images[3, 0, 0, 0] = np.nan, np.inf
    assert np.isnan(run(nvidia, net, images)).any(axis=(1, 2, 3)).tolist() == [1, 0, 0, 1]


def test_a_stem_reads_bytes_as_it_does_their_floats(nvidia):
    net = Builder(3, 6, 7)
    net.convolve("x", 8, window(3, 2, 1))
    engine = cases.open_on(nvidia, net.network().in_precision("float16"), batch_size=2)
    pixels = net.random.integers(0, 256, (3, 6, 7, 3), np.uint8)
    from_bytes, floats = engine.run(pixels, SCALING), SCALING.apply(pixels)
    assert "x" not in engine.layer_seconds()
    np.testing.assert_array_equal(from_bytes, engine.run(floats))
    assert relative_error(from_bytes, run_network(net.network(), floats)) < halves.TOLERANCE


def test_weights_below_the_range_keep_their_digits(nvidia):
    (net, _), images = amplifier(1.2345e-8), np.full((1, 8, 2, 2), 60_000, np.float32)
    engine = cases.open_on(nvidia, net.network().in_precision("float16"), keep_activations=True)
    engine.run(images)
    np.testing.assert_allclose(engine.activation(net.layers[0].output), 7.407e-4, rtol=1e-3)


@pytest.mark.slow
def test_no_stray_access_or_race_under_oclgrind(tmp_path):
    code = """
from support import half_networks as halves, network_cases as cases
from support.oclgrind import oclgrind_runtime

cases.give_each_tensor_its_own_buffer()
runtime = halves.with_tensor_cores(oclgrind_runtime(), 80)
halves.assert_layers_agree(runtime, halves.odd_sizes(), count=1, spare=0)
"""
    assert oclgrind_log(code, tmp_path) == ""
