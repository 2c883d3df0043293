"""Pretrained ResNets as ONNX files, written from their weights with none of the product's code."""

from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

RESNET_18 = "timm/resnet18.a1_in1k"
RESNET_50 = "timm/resnet50.a1_in1k"
MICROSOFT_RESNET_50 = "microsoft/resnet-50"


def timm_unit(stage, block, unit):
    """The names of a convolution and its normalisation. Unit None is the shortcut."""
    prefix = f"layer{stage + 1}.{block}"
    if unit is None:
        return f"{prefix}.downsample.0", f"{prefix}.downsample.1"
    return f"{prefix}.conv{unit + 1}", f"{prefix}.bn{unit + 1}"


def microsoft_unit(stage, block, unit):
    part = "shortcut" if unit is None else f"layer.{unit}"
    prefix = f"resnet.encoder.stages.{stage}.layers.{block}.{part}"
    return f"{prefix}.convolution", f"{prefix}.normalization"


def resnet_onnx(model_id, folder):
    """Writes one of the three models above into a folder, with a free batch; returns the path."""
    path = Path(folder) / f"{model_id.replace('/', '--')}.onnx"
    if not path.exists():
        weights = load_file(hf_hub_download(model_id, "model.safetensors"))
        onnx.save(resnet_model(weights), path)
    return path


def resnet_model(weights, size=224):
    """A standard ResNet of any depth, from weights under timm's names or Microsoft's."""
    nodes = []

    def node(operator, *inputs, **attributes):
        nodes.append(helper.make_node(operator, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def unit(x, names, stride):
        convolution, normalization = names
        kernel = f"{convolution}.weight"
        x = node("Conv", x, kernel, strides=[stride] * 2, pads=[weights[kernel].shape[2] // 2] * 4)
        statistics = ("weight", "bias", "running_mean", "running_var")
        return node("BatchNormalization", x, *(f"{normalization}.{name}" for name in statistics))

    def exists(names):
        return f"{names[0]}.weight" in weights

    if "fc.weight" in weights:
        stem, names, classifier = ("conv1", "bn1"), timm_unit, "fc"
    else:
        stem = [f"resnet.embedder.embedder.{part}" for part in ("convolution", "normalization")]
        names, classifier = microsoft_unit, "classifier.1"
    x = node("Relu", unit("images", stem, 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in range(4):
        block = 0
        while exists(names(stage, block, 0)):
            stride = 2 if stage and not block else 1
            strides = [1, stride, 1] if exists(names(stage, block, 2)) else [stride, 1]
            branch = unit(x, names(stage, block, 0), strides[0])
            for index in range(1, len(strides)):
                branch = unit(node("Relu", branch), names(stage, block, index), strides[index])
            if exists(names(stage, block, None)):
                x = unit(x, names(stage, block, None), stride)
            x = node("Relu", node("Add", branch, x))
            block += 1
    x = node("Flatten", node("GlobalAveragePool", x))
    logits = node("Gemm", x, f"{classifier}.weight", f"{classifier}.bias", transB=1)

    used = sorted({name for step in nodes for name in step.input} & weights.keys())
    classes = len(weights[f"{classifier}.bias"])
    graph = helper.make_graph(
        nodes,
        "resnet",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, size, size])],
        [helper.make_tensor_value_info(logits, TensorProto.FLOAT, ["batch", classes])],
        [numpy_helper.from_array(weights[name], name) for name in used],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
