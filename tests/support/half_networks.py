"""Networks in float16, on an NVIDIA GPU or with stand-ins for its PTX."""

from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from unittest import mock

import numpy as np

from gatewright.kernels.network import graph
from gatewright.kernels.network.opencl.half import repacking
from gatewright.kernels.network.opencl.half.storage import half_tensors
from gatewright.kernels.network.reference import run_layer
from gatewright.kernels.target import HOPPER_LOCAL_BYTES
from support import network_cases as cases
from support.layers import RELU, Builder, relative_error, window

KERNELS = files("gatewright.kernels") / "network/opencl"
HERE = Path(__file__).parent / "warps"
STAND_INS = {
    "half/pairs.cl": HERE / "half_pairs.cl",
    "half/fragments.cl": None,
    "half/multiply_warpgroups.cl": HERE / "half_products.cl",
    "staged/multiply_warps.cl": HERE / "half_products.cl",
    "staged/warps_nvidia.cl": KERNELS / "staged/warps_portable.cl",
}
# Rounding to 11 bits is off by 2e-4 on average. A product rounds its operands too.
TOLERANCE = 6e-4


def with_tensor_cores(runtime, architecture=90):
    """A stand-in checks the kernels' types, indexing and barriers, but not their PTX."""
    if runtime.target.nvidia_architecture >= architecture:
        return cases.shaped_as(runtime, nvidia_architecture=architecture)
    shape = {"nvidia_architecture": architecture, "proven_local_bytes": HOPPER_LOCAL_BYTES}
    other = cases.shaped_as(runtime, is_gpu=True, **shape)

    def kernel(text, name):
        for ptx, stand_in in STAND_INS.items():
            plain = stand_in.read_text() if stand_in else ""
            text = text.replace((KERNELS / ptx).read_text(), plain)
        # Unrolled tiles take a CPU's compiler several times as long.
        return runtime.kernel(text.replace('_Pragma("unroll")', '_Pragma("unroll 1")'), name)

    other.kernel = kernel
    return other


def on_simulated_warps(warps, launch, tensors, output):
    """Runs the attention kernel itself, on `tensors` of halves. Fills `output`."""
    text = launch.program
    for ptx in ("half/pairs.cl", "half/fragments.cl", "staged/warps_nvidia.cl"):
        text = text.replace((KERNELS / ptx).read_text(), (HERE / "half_fragments.cl").read_text())
    buffers = [warps.upload(values) for values in (*tensors, output)]
    arguments = [part for buffer in buffers for part in (buffer, np.int32(0))]
    sizes = launch.items(len(output)), launch.group
    kernel = warps.shared_kernel(text, launch.kernel)
    warps.launch(kernel, *sizes, len(output), *arguments, launch.arguments[-1])
    output[...] = buffers[-1].view(output.dtype).reshape(output.shape)


def in_float16(network):
    return network.in_precision("float16")


def _every_half(network):
    """As if a product read each tensor."""
    reader = graph.Attention(inputs=tuple(network.shapes), output="", shape=(1,), heads=1, scale=1)
    longer = replace(network, layers=(*network.layers, reader), output="")
    return half_tensors(longer)


def assert_layers_agree(runtime, builder, count=3, spare=1):
    """Each layer against the reference, from the very inputs that the device gave it."""
    network, images = in_float16(builder.network()), builder.images(count)
    with mock.patch.object(repacking, "half_tensors", _every_half):
        engine = cases.open_on(runtime, network, batch_size=count + spare, keep_activations=True)
    engine.run(images)
    tensors = {name: values[np.newaxis] for name, values in network.constants.items()}
    tensors["x"] = images
    for layer in network.layers:
        computed = tensors[layer.output] = engine.activation(layer.output)
        expected = run_layer(layer, [tensors[name] for name in layer.inputs])
        is_half = layer.output in engine.network.halves
        fits = np.abs(expected) <= (graph.LARGEST_HALF if is_half else np.finfo(np.float32).max)
        assert not np.isfinite(computed[~fits]).any(), layer.output
        assert relative_error(computed[fits], expected[fits]) < TOLERANCE, layer.output
    engine.close()


def residual_block():
    """More than one tile each way, and more stages than local memory holds."""
    net = Builder(3, 18, 17)
    stem = net.convolve("x", 40, window(7, 2, 3), activation=RELU)
    wide = net.convolve(stem, 136, window(1))
    net.convolve(stem, 136, window(3, pad=1), activation=RELU, residual=wide)
    net.convolve(net.pool(wide, "max", window(3, 2, 1)), 11, window(1, 2))
    return net


def odd_sizes():
    """Small enough for Oclgrind."""
    net = Builder(3, 5, 5)
    stem = net.convolve("x", 8, window(3, 2, 1))
    slid = net.convolve(stem, 8, window(3, pad=1), groups=8)
    net.convolve(net.pool(slid, "max", window(3, 2, 1)), 5, window(1))
    return net


def after_a_copy(case):
    """A network's input is float32, so the case reads a copy of it."""
    net = case()
    copy = graph.Activate(
        inputs=("x",), output="copy", shape=net.shapes["x"], activation=graph.IDENTITY
    )
    net.layers[:] = [copy] + [
        replace(layer, inputs=tuple("copy" if name == "x" else name for name in layer.inputs))
        for layer in net.layers
    ]
    return net


def attentions():
    """Several warps, work-groups and stages, the last of each short."""
    net = Builder(136, 14, 5)
    net.add(graph.Attention, ["x"] * 3, (32, 14, 5), heads=2, scale=0.5, starts=(0, 32, 72))
    few = net.add(graph.Gather, ["x"], (136, 1, 5), axis=1, indices=(3,))
    net.add(graph.Attention, [few, "x", "x"], (128, 1, 5), heads=2, scale=-0.3, starts=(8, 0, 8))
    return net
