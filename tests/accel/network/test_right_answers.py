"""Whole models, from their files to their outputs, against ONNX Runtime and the ONNX standard.

Everything runs on the reference. Compiling kernels is slow on a CPU, so on OpenCL devices a few
cases of each kind run by default, and the rest are marked slow.
"""

from functools import cache, lru_cache

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from gatewright.accel.backends.opencl.accelerator import OpenCLAccelerator
from gatewright.accel.backends.opencl.devices import OpenCLDevice
from gatewright.accel.devices import list_devices
from gatewright.kernels.network.reference import run_network
from gatewright.storage.models.loading import load_model
from gatewright.storage.models.onnx_import.files import import_onnx
from gatewright.storage.models.onnx_import.lowering import OPERATORS
from support.onnx_families import FAMILIES
from support.onnx_models import TOLERANCE, peer_answers, random_images, relative_error
from support.onnx_standard import LIGHT_MODELS, check_case, light_model, refusal_of, standard_cases
from support.pretrained import MICROSOFT_RESNET_50, RESNET_18, RESNET_50, resnet_onnx
from support.random_graphs import random_graph

OPENCL_DEVICES = {
    device.id: device for device in list_devices() if isinstance(device, OpenCLDevice)
}
# Each device compiles every kernel again, so `make test` takes one of each kind.
FIRST_DEVICES = {each.kind: each.id for each in reversed(OPENCL_DEVICES.values())}.values()

# These have dozens of cases that differ in their settings alone, and each compiles its kernels.
SAMPLED = ("ArgMax", "ArgMin", "Attention", "LayerNormalization", "RMSNormalization", "Resize")


def on_devices(cases, *, quick=(), large=()):
    """Parametrises `run` and `case`. By default quick cases run on devices too, large ones not."""
    parameters = []
    for case in cases:
        for device in ("reference", *OPENCL_DEVICES):
            is_quick = device == "reference" or (device in FIRST_DEVICES and case in quick)
            marks = [] if is_quick and case not in large else [pytest.mark.slow]
            parameters.append(pytest.param(device, case, marks=marks))
    return pytest.mark.parametrize(("run", "case"), parameters, indirect=["run"])


@cache
def opened(device_id):
    return OPENCL_DEVICES[device_id].open().runtime


@pytest.fixture
def run(request):
    """Gives a model's output on one device, as a flat row for each image."""

    def run(model, images):
        network = model.network
        images = images.reshape(-1, *network.input_shape)
        if request.param == "reference":
            return run_network(network, images).reshape(len(images), -1)
        runtime = opened(request.param)
        engine = OpenCLAccelerator(runtime).open_network(
            network, memory_bytes=4 << 30, batch_size=2
        )
        try:
            return engine.run(images).reshape(len(images), -1)
        finally:
            engine.close()

    return run


def assert_agrees(actual, expected):
    assert relative_error(actual, expected) < TOLERANCE
    # An output that hardly depends on the image would hide a wrong early layer, or mixed images.
    assert relative_error(expected[:1], expected[-1:]) > 10 * TOLERANCE


@pytest.fixture(scope="module")
def onnx_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("resnets")


@pytest.mark.slow
@on_devices([RESNET_18, RESNET_50, MICROSOFT_RESNET_50])
def test_pretrained_resnets(run, case, onnx_folder):
    path = resnet_onnx(case, onnx_folder)
    images = random_images((3, 224, 224), count=2)
    expected = peer_answers(path, images)
    assert_agrees(run(load_model(case), images), expected)
    assert_agrees(run(load_model(path), images), expected)


@on_devices(["mnist/model.onnx"], quick=["mnist/model.onnx"])
def test_the_model_zoos_mnist_gives_its_published_output(run, case, public_data):
    path = public_data / "onnx" / case
    image, output = (
        numpy_helper.to_array(onnx.load_tensor(path.parent / name))
        for name in ("input_0.pb", "output_0.pb")
    )
    images = np.concatenate([image, random_images((1, 28, 28), count=2)])
    assert_agrees(
        run(load_model(path), images), np.vstack([output, peer_answers(path, images[1:])])
    )


@on_devices(["squeezenet/SqueezeNet_fp16.onnx"])
def test_float16_weights_are_computed_in_float32(run, case, public_data):
    path = public_data / "onnx" / case
    widened = onnx.load(path)
    for tensor in widened.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for value in (*widened.graph.input, *widened.graph.output, *widened.graph.value_info):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for node in widened.graph.node:
        if node.op_type == "Cast":
            node.attribute[0].i = onnx.TensorProto.FLOAT
    images = 40 * random_images((3, 224, 224), count=2)
    assert_agrees(run(load_model(path), images), peer_answers(widened, images))


@lru_cache(maxsize=1)
def light_case(name):
    """Kept while the devices take their turns."""
    proto = light_model(name)
    model = import_onnx(proto, name)
    images = random_images(model.network.input_shape, count=2)
    return model, images, peer_answers(proto, images)


@on_devices(LIGHT_MODELS, large=set(LIGHT_MODELS) - {"shufflenet", "squeezenet"})
def test_light_models(run, case):
    model, images, expected = light_case(case)
    assert_agrees(run(model, images), expected)


@on_devices(FAMILIES, quick=["efficientnet", "keras"])
def test_network_families(run, case):
    proto = FAMILIES[case]()
    model = import_onnx(proto, case)
    images = random_images(model.network.input_shape)
    assert_agrees(run(model, images), peer_answers(proto, images))


def check_random_graph(run, seed):
    proto, shape = random_graph(seed)
    images = random_images(shape, seed=seed)
    actual = run(import_onnx(proto, f"seed {seed}"), images)
    assert relative_error(actual, peer_answers(proto, images)) < TOLERANCE, f"seed {seed}"


@on_devices(range(30), quick=[0])
def test_random_graphs(run, case):
    check_random_graph(run, case)


@pytest.mark.parametrize("run", ["reference"], indirect=True)
def test_many_random_graphs(run):
    for seed in range(30, 200):
        check_random_graph(run, seed)


@pytest.mark.parametrize(
    ("run", "operator"),
    [
        pytest.param(device, operator, marks=pytest.mark.slow)
        if operator != "Conv" or device not in FIRST_DEVICES
        else (device, operator)
        for operator in sorted(OPERATORS.keys() - {"DequantizeLinear"})  # no case takes floats
        for device in OPENCL_DEVICES
    ],
    indirect=["run"],
)
def test_the_standards_cases(run, operator):
    """tests/storage/models/test_onnx_standard.py runs them on the reference, and counts them."""
    cases = [x for x in standard_cases()[operator] if x.takes_floats and not refusal_of(x)]
    assert cases
    for case in cases[:: len(cases) // 3] if operator in SAMPLED else cases:
        check_case(run, case)
