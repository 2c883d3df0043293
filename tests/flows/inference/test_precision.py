"""Where `precision` reaches, what remembers it, and what refuses it."""

import onnx
import pytest
from onnx import numpy_helper

from gatewright.accel.backend import Accelerator, Device
from gatewright.accel.cluster.compute import Compute
from gatewright.flows import InputError
from gatewright.flows.infer_flow import infer_flow
from gatewright.flows.predict_flow import predict_flow
from gatewright.flows.quantize_flow import quantize_flow
from gatewright.flows.requests import (
    InferRequest,
    LoadRequest,
    PredictRequest,
    QuantizeRequest,
    TrainRequest,
)
from gatewright.flows.resources import Resources
from gatewright.flows.stages.inference.loaded_network import LoadedNetwork
from gatewright.flows.train_flow import train_flow
from support.images import Listener, noise, save

FLOWS = {
    InferRequest: infer_flow,
    TrainRequest: train_flow,
    PredictRequest: predict_flow,
    QuantizeRequest: quantize_flow,
}
RECIPE = {"scale": "1/255"}


@pytest.fixture
def opened(monkeypatch):
    """The precision of each network that reaches the device, which claims to take any."""
    precisions, open_network = [], Accelerator.open_network

    def noting(accelerator, network, **options):
        precisions.append(network.precision)
        return open_network(accelerator, network, **options)

    monkeypatch.setattr(Accelerator, "open_network", noting)
    monkeypatch.setattr(Device, "require_precision", lambda *_: None)
    return precisions


@pytest.fixture
def resources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Resources(Compute(device="reference"), None, is_lasting=True, in_process=True) as held:
        yield held


@pytest.fixture
def run(resources):
    return lambda kind, **options: FLOWS[kind](kind.of(options), resources, Listener())


def test_a_kept_network_and_a_finished_output_serve_only_their_precision(opened, run, tiny, photos):
    job = {"model": str(tiny.path), "images": photos.folder, **RECIPE}
    assert run(InferRequest, **job).precision == "float32"
    assert run(InferRequest, **job, out="a.csv", precision="float16").precision == "float16"
    assert opened == ["float32", "float16"]
    with pytest.raises(InputError, match="it had --precision float16, not float32"):
        run(InferRequest, **job, out="a.csv", resume=True)


def test_a_loaded_network_takes_it(opened, resources, tiny):
    request = LoadRequest.of({"model": str(tiny.path), "precision": "float16"})
    assert "in float16" in repr(LoadedNetwork(request, resources))
    assert opened == ["float16"]


def test_a_run_predicts_as_it_was_trained_unless_told(opened, run, tiny, tmp_path):
    for at in range(6):
        save(tmp_path / f"images/{at % 2}/{at}.bmp", noise(at))
    job = {"data": "images", "network": str(tiny.path), "feature_cache": "cache", **RECIPE}
    run(TrainRequest, **job, out="half", precision="float16")
    run(PredictRequest, run="half", data="images")
    assert set(opened) == {"float16"}
    run(PredictRequest, run="half", data="images", precision="float32")
    assert opened[-1] == "float32"
    run(TrainRequest, **job, out="single")
    assert len(list((tmp_path / "cache").glob("*/*.zarr"))) == 2


def test_a_device_without_tensor_cores_says_so(run, tiny, photos):
    with pytest.raises(InputError, match=r"need an NVIDIA GPU .* pass --precision float32"):
        run(InferRequest, model=str(tiny.path), images=photos.folder, precision="float16", **RECIPE)


def test_an_8_bit_model_refuses_it(opened, run, tiny, photos):
    run(QuantizeRequest, model=str(tiny.path), images=photos.folder, out="a.int8", **RECIPE)
    with pytest.raises(InputError, match="computes in 8 bits, and --precision float16 is for"):
        run(InferRequest, model="a.int8", images=photos.folder, precision="float16")


def test_a_weight_past_the_range_is_named(opened, run, tiny, photos):
    model = onnx.load(tiny.path)
    tensor = max(model.graph.initializer, key=lambda tensor: len(tensor.dims))
    weights = numpy_helper.to_array(tensor).copy()
    weights.flat[1] = -7e4
    tensor.CopyFrom(numpy_helper.from_array(weights, tensor.name))
    onnx.save(model, "loud.onnx")
    with pytest.raises(InputError, match=r"a weight of size 7e\+04, but float16 ends at 65,504"):
        run(InferRequest, model="loud.onnx", images=photos.folder, precision="float16", **RECIPE)
