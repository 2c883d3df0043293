"""The one reference device."""

from collections.abc import Mapping

import psutil

from gatewright.accel.backend import Ability, Accelerator, Device
from gatewright.accel.backends.reference.engines import (
    NumPyFolds,
    NumPyGradient,
    NumPyNetwork,
    NumPySparse,
    NumPyWalsh,
)
from gatewright.accel.engines import FoldEngine, Limits
from gatewright.kernels.logistic.problem import Problem
from gatewright.kernels.network.graph import Network

ABILITIES = frozenset(Ability) - {
    Ability.SCORES,
    Ability.HALF_NETWORKS,
    Ability.JPEG,
    Ability.TUNING,
}


class NumPyDevice(Device):
    has_kernels = False

    def open(self, cores: int = 1) -> Accelerator:
        return NumPyAccelerator(self, cores)


class NumPyAccelerator(Accelerator):
    def gradient_engine(self, problem: Problem, tilings: Mapping[str, str]) -> NumPyGradient:
        return NumPyGradient(problem)

    def open_sparse(self, problem: Problem, tilings: Mapping[str, str]) -> NumPySparse:
        return NumPySparse(problem)

    def open_folds(self, problem: Problem, tilings: Mapping[str, str]) -> FoldEngine:
        return NumPySparse(problem) if problem.sparse else NumPyFolds(problem)

    def network_engine(self, network: Network, limits: Limits) -> NumPyNetwork:
        return NumPyNetwork(network, limits)

    def walsh_engine(self) -> NumPyWalsh:
        return NumPyWalsh()


def list_devices(kind: str) -> list[Device]:
    memory = psutil.virtual_memory().total
    return [NumPyDevice(kind, "NumPy", "float64", ABILITIES, memory_bytes=memory)]


def how_to_get(kind: str) -> None:
    return None
