"""What a model says about itself: its output, its features, its fingerprint and its costs."""

import json
from importlib.resources import files

import numpy as np
import onnx
import pytest
from sklearn.datasets import load_digits

from gatewright.kernels.network.reference import run_network
from gatewright.storage.errors import InputError
from gatewright.storage.models.describe import describe_model
from gatewright.storage.models.loading import load_model
from gatewright.storage.models.onnx_import.files import import_onnx
from support import onnx_families
from support.onnx_models import TOLERANCE, Graph, peer_answers, random_images, relative_error

DIGITS = files("gatewright.flows.demo") / "digits.onnx"


def spelt_out_softmax(g, x):
    powers = g.Exp(g.Sub(x, g.ReduceMax(x, axes=[1])))
    return g.Div(powers, g.ReduceSum(powers, [1]))


ENDINGS = {
    "nothing": (lambda g, x: x, "logits"),
    "relu": (lambda g, x: g.Relu(x), "logits"),
    "softmax": (lambda g, x: g.Softmax(x), "probabilities"),
    "reshaped": (lambda g, x: g.Identity(g.Unsqueeze(g.Softmax(x), [2, 3])), "probabilities"),
    "spelt out": (spelt_out_softmax, "probabilities"),
    "sigmoid": (lambda g, x: g.Sigmoid(x), "probabilities"),
    "log softmax": (lambda g, x: g.LogSoftmax(x), "log_probabilities"),
    "log of softmax": (lambda g, x: g.Log(g.Softmax(x)), "log_probabilities"),
    "exp of log softmax": (lambda g, x: g.Exp(g.LogSoftmax(x)), "probabilities"),
}


def assert_rows_agree(model, proto):
    images = random_images(model.network.input_shape)
    assert (
        relative_error(run_network(model.network, images), peer_answers(proto, images)) < TOLERANCE
    )


@pytest.mark.parametrize(("ending", "kind"), ENDINGS.values(), ids=ENDINGS)
def test_the_output_and_the_features_are_known_whatever_the_ending(ending, kind):
    g = Graph([1, 3, 6, 6])
    x = g.Relu(g.convolution("x", 3, 8))
    model = import_onnx(g.model(ending(g, g.classifier(x, 8))), "model")
    assert model.output_kind == kind
    assert_rows_agree(model.features(), g.model(g.GlobalAveragePool(x)))


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        (lambda g, a, b: g.Mean(g.Softmax(a), g.Softmax(b)), "probabilities"),
        (lambda g, a, b: g.Div(g.Add(g.Softmax(a), g.Softmax(b)), 2.0), "probabilities"),
        (lambda g, a, b: g.Clip(g.Softmax(a), 1e-7, 1.0), "probabilities"),
        (lambda g, a, b: g.Mean(a, b), "logits"),
    ],
)
def test_averaged_or_clipped_probabilities_stay_probabilities(ending, kind):
    g = Graph([1, 3, 6, 6])
    members = g.classifier("x", 3), g.classifier("x", 3)
    assert import_onnx(g.model(ending(g, *members)), "model").output_kind == kind


def test_features_follow_all_but_the_last_fully_connected_layer():
    proto = onnx_families.alexnet()
    features = import_onnx(proto, "model").features()
    proto.graph.output[0].name = proto.graph.node[-2].input[0]
    assert_rows_agree(features, proto)


def test_a_classifier_before_the_pooling_has_its_input_pooled():
    g = Graph([1, 3, 6, 6])
    x = g.Relu(g.convolution("x", 3, 8))
    model = import_onnx(g.model(g.GlobalAveragePool(g.Relu(g.convolution(x, 8, 5, 1)))), "model")
    assert_rows_agree(model.features(), g.model(g.GlobalAveragePool(x)))


def test_a_model_without_its_classifier_has_its_output_as_features():
    g = Graph([1, 3, 6, 6])
    proto = g.model(g.GlobalAveragePool(g.Relu(g.convolution("x", 3, 8))))
    assert_rows_agree(import_onnx(proto, "model").features(), proto)


@pytest.mark.parametrize(
    "body",
    [lambda g: g.MatMul(g.Flatten("x"), g.weights(108, 5)), lambda g: g.convolution("x", 3, 8)],
)
def test_a_model_with_nothing_before_a_classifier_has_no_features(body):
    g = Graph([1, 3, 6, 6])
    with pytest.raises(InputError, match="no features"):
        import_onnx(g.model(body(g)), "model").features()


def test_a_model_is_cut_at_a_layer():
    model = load_model(DIGITS)
    cut = model.cut_at("relu1")
    assert (cut.network.output_shape, len(cut.network.layers)) == ((16, 8, 8), 1)
    assert cut.class_names is None
    with pytest.raises(InputError, match="no layer named 'relu9'"):
        model.cut_at("relu9")


def test_the_fingerprint_follows_the_content_and_not_the_place():
    proto = onnx.load(DIGITS)
    original = load_model(DIGITS)
    assert import_onnx(proto, "elsewhere").fingerprint == original.fingerprint
    fingerprints = {original.fingerprint, original.features().fingerprint}
    proto.graph.node[4].op_type = "AveragePool"
    fingerprints.add(import_onnx(proto, "model").fingerprint)
    weights = proto.graph.initializer[2]
    weights.raw_data = weights.raw_data[:9000] + bytes(4) + weights.raw_data[9004:]
    fingerprints.add(import_onnx(proto, "model").fingerprint)
    assert len(fingerprints) == 4


def test_the_description_is_plain_and_counts_right():
    description = describe_model(load_model(DIGITS))
    assert json.loads(json.dumps(description)) == description
    assert description["parameters"] == (16 * 9 + 16) + (32 * 16 * 9 + 32) + (512 * 10 + 10)
    assert description["operations"] == 2 * 64 * (16 * 9 + 32 * 16 * 9) + 4 * 512 + 2 * 5120
    assert description["pooled_activation_bytes"] == 4 * 64 * (16 + 32)
    assert description["layers"][1] == {
        "name": "relu2",
        "kind": "convolution",
        "details": "3x3, pad 1, relu",
        "inputs": ["relu1"],
        "shape": [32, 8, 8],
        "type": "float32",
        "parameters": 4640,
        "operations": 589824,
        "output_bytes": 8192,
    }


def test_the_demo_network_reads_its_held_out_digits():
    model, digits = load_model(DIGITS), load_digits()
    pixels = np.round(digits.images[::5, np.newaxis] * 255 / 16)
    answers = run_network(model.network, pixels * model.preprocessing.scale).argmax(axis=1)
    assert (answers == digits.target[::5]).sum() == 357
    assert model.class_names[7] == "seven"
