"""Float64 scores of rows, on a device where it can and on the host otherwise."""

from typing import Any

import numpy as np
import numpy.typing as npt

from gatewright.accel.devices import Device
from gatewright.accel.opencl import Runtime
from gatewright.kernels.logistic import reference
from gatewright.kernels.logistic.plan import round_up
from gatewright.kernels.logistic.problem import Floats
from gatewright.kernels.sources import program_text
from gatewright.storage.errors import DeviceError

VALUE_TYPES = {"uint8": "uchar", "float32": "float", "float64": "double"}
GROUP_ITEMS = 64
CHECKED_ROWS = 8


class Scorer:
    def __init__(self, parameters: Floats, device: Device, runtime: Runtime | None) -> None:
        self._parameters = parameters
        self._device = device
        has_float64 = device.handle is not None and "cl_khr_fp64" in device.handle.extensions
        self.runtime = runtime if has_float64 and device.kind in ("cpu", "gpu") else None
        self._on_device = None if self.runtime is None else self.runtime.upload(parameters)

    def scores(self, values: npt.NDArray[Any]) -> Floats:
        runtime = self.runtime
        if runtime is None or len(values) == 0:
            return reference.logits(values, self._parameters)
        constants = {"VALUE": VALUE_TYPES[values.dtype.name]}
        kernel = runtime.kernel(program_text("logistic/scores.cl", constants=constants), "scores")
        result = np.empty((len(values), len(self._parameters)))
        output = runtime.allocate(result.nbytes)
        group = min(GROUP_ITEMS, runtime.target.max_group_items or 1)
        runtime.launch(
            kernel,
            (round_up(result.size, group),),
            (group,),
            rows := runtime.upload(values),
            *map(np.int32, values.shape),
            self._on_device,
            np.int32(len(self._parameters)),
            output,
        )
        runtime.read(output, result)
        rows.release()
        self._check(values[-CHECKED_ROWS:], result[-CHECKED_ROWS:])
        return result

    def _check(self, values: npt.NDArray[Any], result: Floats) -> None:
        sizes = reference.logits(np.abs(values), np.abs(self._parameters))
        if not np.all(np.abs(result - reference.logits(values, self._parameters)) <= 1e-10 * sizes):
            raise DeviceError(
                f"{self._device} computes wrong scores. Update its driver, or choose another "
                "with --device."
            )
