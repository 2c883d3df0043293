"""The interface of InAccel's Gradients.xclbin: unweighted one-vs-rest gradients, and no loss.

labels     int32 [rows], where rows is a multiple of 8; any more would be ignored
data       float32 [rows][features, a constant 1, zeros up to a multiple of 16]
weights    float32 [classes][as a row], the intercept opposite the constant
gradients  float32, shaped like the weights
"""

import re

from gatewright.kernels.hls.design import Argument, KernelSource, source_files

KERNEL_NAME = re.compile(r"Gradients(_\d+)?")
MAX_FEATURES = 2047
MAX_CLASSES = 64
ROWS_AT_ONCE = 8
ARGUMENTS = (
    Argument("labels", "buffer"),
    Argument("data", "buffer"),
    Argument("weights", "buffer"),
    Argument("gradients", "buffer"),
    Argument("numClasses", "int32"),
    Argument("numFeatures", "int32"),
    Argument("chunkSize", "int32"),
)


def model_source() -> KernelSource:
    """What the simulator runs in place of InAccel's kernel."""
    name = "inaccel_model.cpp"
    return KernelSource("Gradients", ARGUMENTS, name, source_files(name))
