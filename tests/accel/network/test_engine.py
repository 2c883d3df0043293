import copy

import numpy as np
import pyopencl as cl
import pytest

from gatewright.accel.backends.opencl.accelerator import OpenCLAccelerator
from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.accel.devices import matching_devices
from gatewright.kernels.network import graph
from gatewright.kernels.network.opencl.moves import PixelScaling
from gatewright.kernels.network.reference import run_network, trace_network
from gatewright.storage.errors import DeviceError, InputError, RunError
from support.layers import RELU, Builder, relative_error, window
from support.network_cases import MEMORY, assert_pixels_agree, open_on, shaped_as
from support.prerequisites import skip_on_this_hardware

(REFERENCE,) = matching_devices("reference")
UNSCALED = PixelScaling((1, 1, 1), (0, 0, 0), (0, 1, 2))


def classifier():
    """Branches and a long skip, so that the pool has to keep several tensors apart."""
    net = Builder(3, 15, 13)
    stem = net.convolve("x", 64, window(3, 2, 1), activation=RELU)
    block = net.convolve(stem, 64, window(3, pad=1), activation=RELU)
    block = net.convolve(block, 64, window(3, pad=1), groups=64)
    block = net.convolve(block, 64, window(3, pad=1), activation=RELU, residual=stem)
    joined = net.concat(0, net.pool(block, "max", window(3, 1, 1)), stem)
    logits = net.convolve(net.pool(joined, "mean", window((8, 7))), 10, window(1))
    net.add(graph.Softmax, [net.add(graph.Reshape, [logits], (10,))], axis=0)
    return net


def open_reference(network, **options):
    return REFERENCE.open().open_network(network, memory_bytes=MEMORY, **options)


@pytest.mark.parametrize("count", [0, 1, 4, 11])
def test_any_number_of_images_gives_the_reference_answer(runtime, count):
    net = classifier()
    images = net.images(11)
    expected = run_network(net.network(), images)[:count]
    outputs = open_on(runtime, net.network(), batch_size=4).run(images[:count])
    assert (outputs.shape, outputs.dtype) == ((count, 10), np.float32)
    assert relative_error(outputs, expected) < 1e-5


def test_bits_do_not_depend_on_place_fill_or_batch_size(runtime):
    net = classifier()
    images = net.images(13)
    engine = open_on(runtime, net.network(), batch_size=7)
    together = engine.run(images)
    np.testing.assert_array_equal(engine.run(images[::-1])[::-1], together)
    np.testing.assert_array_equal(engine.run(images[5:6]), together[5:6])
    for options in ({"batch_size": 1}, {}, {"keep_activations": True}):
        other = open_on(runtime, net.network(), **options)
        np.testing.assert_array_equal(other.run(images), together)


def test_no_kernel_widens_while_two_streams_run(runtime, monkeypatch):
    """PoCL would abort, but only if the launches happened to overlap."""
    if not runtime.is_pocl:
        skip_on_this_hardware("only PoCL has two streams")
    net, enqueue = classifier(), cl.enqueue_nd_range_kernel
    images, first_widths, queues = net.images(7), {}, set()

    def watched(queue, kernel, items, group):
        queues.add(queue)
        name = kernel.program.int_ptr, kernel.function_name
        assert max(items) <= first_widths.setdefault(name, max(items))
        return enqueue(queue, kernel, items, group)

    engine = open_on(shaped_as(runtime, compute_units=2), net.network(), batch_size=4)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", watched)
    assert relative_error(engine.run(images), run_network(net.network(), images)) < 1e-5
    assert len(queues) == 2


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_broken_image_is_seen_and_spoils_no_other(runtime, poison):
    net = classifier()
    images = net.images(5)
    engine = open_on(runtime, net.network(), batch_size=5)
    clean = engine.run(images)
    broken = images.copy()
    broken[1], broken[3, 0, -1, -1] = poison, poison
    outputs = engine.run(broken)
    assert np.isnan(outputs[[1, 3]]).all()
    np.testing.assert_array_equal(outputs[::2], clean[::2])
    np.testing.assert_array_equal(engine.run(images[:1]), clean[:1])


@pytest.mark.parametrize(
    ("shape", "channels_last"),
    [((3, 5, 7), False), ((5, 7, 3), True), ((105,), False)],
)
def test_bytes_are_scaled_and_reordered_on_the_device(runtime, shape, channels_last):
    assert_pixels_agree(runtime, shape, channels_last)


def test_the_reference_engine_takes_bytes_and_keeps_activations():
    net = classifier()
    pixels = net.random.integers(0, 256, (3, 15, 13, 3), np.uint8)
    expected = trace_network(net.network(), pixels[..., ::-1].transpose(0, 3, 1, 2) / 2 - 60)
    engine = open_reference(net.network(), batch_size=2, keep_activations=True)
    outputs = engine.run(pixels, PixelScaling((0.5,) * 3, (-60,) * 3, (2, 1, 0)))
    np.testing.assert_allclose(outputs, expected[net.network().output], atol=1e-7)
    np.testing.assert_allclose(engine.activation("Convolution0"), expected["Convolution0"][2:])


def counting(runtime):
    """The runtime, and a list that takes the size of each buffer that it allocates."""
    counted, sizes = copy.copy(runtime), []
    counted.allocate = lambda size: sizes.append(size) or runtime.allocate(size)
    counted.share = lambda array, *how: sizes.append(array.nbytes) or runtime.share(array, *how)
    return counted, sizes


@pytest.mark.parametrize("keep_activations", [False, True])
def test_the_batch_shrinks_to_the_memory_given(runtime, keep_activations):
    net, (counted, sizes) = classifier(), counting(runtime)
    memory = 3 << 20
    engine = open_on(counted, net.network(), memory_bytes=memory, keep_activations=keep_activations)
    engine.run(net.images(2))
    assert 1 < engine.batch_size < open_on(runtime, net.network()).batch_size
    assert 0.8 * memory < sum(sizes) < 1.05 * memory


def test_the_batch_shrinks_to_the_largest_buffer(runtime):
    counted, sizes = counting(runtime)
    counted.max_buffer_bytes = 1 << 20
    assert open_on(counted, classifier().network()).batch_size > 1
    assert max(sizes) <= 1 << 20
    counted.max_buffer_bytes = 1 << 10
    with pytest.raises(InputError, match="Use smaller images"):
        open_on(counted, classifier().network())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 10**9}, r"Use a batch size of [\d,]+ or less"),
        ({"memory_bytes": 100_000}, "MB for one image"),
    ],
)
def test_what_cannot_fit_is_refused(runtime, options, message):
    with pytest.raises(InputError, match=message):
        OpenCLAccelerator(runtime).open_network(
            classifier().network(), **{"memory_bytes": MEMORY} | options
        )


@pytest.mark.parametrize(
    ("images", "scaling", "message"),
    [
        (np.zeros((2, 3, 13, 15)), None, r"shape \(3, 15, 13\)"),
        (np.zeros((2, 3, 15, 13), complex), None, "complex"),
        (np.zeros((2, 15, 13, 3), np.float32), UNSCALED, "must be uint8"),
        (np.zeros((2, 13, 15, 3), np.uint8), UNSCALED, r"not \(3, 13, 15\)"),
        (np.zeros((2, 15, 13, 1), np.uint8), UNSCALED, "have 1 channels"),
        (np.zeros((2, 15, 13, 3), np.uint8), PixelScaling((1,) * 3, (0,) * 3, (0, 1, 3)), "order"),
    ],
)
def test_a_batch_of_the_wrong_form_is_refused(images, scaling, message):
    with pytest.raises(InputError, match=message):
        open_reference(classifier().network()).run(images, scaling)


def test_activations_and_closed_engines_explain_their_misuse(runtime):
    network = classifier().network()
    with pytest.raises(InputError, match="not kept"):
        open_on(runtime, network, batch_size=1).activation("x")
    engine = open_on(runtime, network, batch_size=1, keep_activations=True)
    with pytest.raises(InputError, match="no activation 'y'"):
        engine.activation("y")
    with pytest.raises(RunError, match="Run a batch first"):
        engine.activation("x")
    engine.close()
    engine.close()
    with pytest.raises(RunError, match="closed"):
        engine.run(classifier().images(1))


def test_a_sound_device_passes_its_check(runtime):
    OpenCLAccelerator(runtime).open_network(classifier().network(), memory_bytes=MEMORY)


@pytest.mark.parametrize("wrong", ["1.001f", "NAN"])
def test_a_device_that_miscompiles_a_kernel_fails_its_check(runtime, wrong):
    def kernel(text, name):
        text = text.replace("odd_near + 2.0f * odd_far", f"odd_near + {wrong} * 2.0f * odd_far")
        return Runtime.kernel(runtime, text, name)

    faulty = copy.copy(runtime)
    faulty.kernel = kernel
    with pytest.raises(DeviceError, match="computes wrongly: its residual network"):
        OpenCLAccelerator(faulty).open_network(classifier().network(), memory_bytes=MEMORY)
