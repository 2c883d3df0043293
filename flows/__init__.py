"""Gatewright's public interface: the names in `__all__`, and nothing else.

Each is imported on first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gatewright.flows.device_list import devices as devices
    from gatewright.flows.estimator import LogisticRegression as LogisticRegression
    from gatewright.flows.exporting import export as export
    from gatewright.flows.inference.api import infer as infer
    from gatewright.flows.inference.result import InferResult as InferResult
    from gatewright.flows.inspection import inspect as inspect
    from gatewright.flows.prediction.api import predict as predict
    from gatewright.flows.prediction.stages import PredictResult as PredictResult
    from gatewright.flows.quantization.api import quantize as quantize
    from gatewright.flows.quantization.result import QuantizeResult as QuantizeResult
    from gatewright.flows.sharding import shard as shard
    from gatewright.flows.training.api import train as train
    from gatewright.flows.training.result import TrainResult as TrainResult
    from gatewright.flows.walsh import dyadic_convolve as dyadic_convolve
    from gatewright.flows.walsh import walsh_transform as walsh_transform
    from gatewright.storage.errors import GatewrightError as GatewrightError
    from gatewright.storage.errors import InputError as InputError
    from gatewright.storage.errors import RunError as RunError

_MODULES = {
    "GatewrightError": "gatewright.storage.errors",
    "InferResult": "gatewright.flows.inference.result",
    "InputError": "gatewright.storage.errors",
    "LogisticRegression": "gatewright.flows.estimator",
    "PredictResult": "gatewright.flows.prediction.stages",
    "QuantizeResult": "gatewright.flows.quantization.result",
    "RunError": "gatewright.storage.errors",
    "TrainResult": "gatewright.flows.training.result",
    "devices": "gatewright.flows.device_list",
    "dyadic_convolve": "gatewright.flows.walsh",
    "infer": "gatewright.flows.inference.api",
    "export": "gatewright.flows.exporting",
    "inspect": "gatewright.flows.inspection",
    "predict": "gatewright.flows.prediction.api",
    "quantize": "gatewright.flows.quantization.api",
    "shard": "gatewright.flows.sharding",
    "train": "gatewright.flows.training.api",
    "walsh_transform": "gatewright.flows.walsh",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
