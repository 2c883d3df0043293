"""The engines of an opened OpenCL device. Each is imported when a job first needs it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gatewright.accel.backend import Ability, Accelerator, Progress, Tuning
from gatewright.accel.backends.opencl.compilers import Compilers, compilers_for
from gatewright.accel.backends.opencl.gradient_engine import (
    OpenCLFolds,
    OpenCLGradient,
    chosen_plan,
)
from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.accel.backends.opencl.sample_engine import OpenCLSample, has_room
from gatewright.accel.backends.opencl.sparse_engine import OpenCLSparse, program_checks
from gatewright.accel.backends.opencl.speculation import SpeculativeGradient
from gatewright.accel.backends.opencl.stored_rows import VALUE_TYPES, StoredRows
from gatewright.accel.backends.opencl.tile_store import GRADIENTS, NETWORKS, storing
from gatewright.accel.backends.opencl.walsh import OpenCLWalsh
from gatewright.accel.checks import Check, fold_check, own_shape_check, sample_checks
from gatewright.accel.engines import DenseScorer, FoldEngine, GradientEngine, Limits, NetworkEngine
from gatewright.accel.threads import in_thread
from gatewright.kernels.logistic.known_answer import narrow_twin
from gatewright.kernels.logistic.moments import ColumnKernel
from gatewright.kernels.logistic.plan import round_up
from gatewright.kernels.logistic.problem import Floats, Problem
from gatewright.kernels.logistic.sample_products import SampleProducts, Singles
from gatewright.kernels.logistic.scaling import ScaleRows
from gatewright.kernels.logistic.sparse_plan import SparsePlan
from gatewright.kernels.network.graph import Network
from gatewright.kernels.sources import program_text
from gatewright.storage.images.device_pictures import JpegDecoder

SCORING_GROUP_ITEMS = 64


class OpenCLAccelerator(Accelerator):
    def __init__(self, runtime: Runtime, cores: int = 1) -> None:
        super().__init__(runtime.device, cores)
        self.runtime = runtime
        self._compilers: Compilers | None = None
        self._proven: set[tuple[str, Problem]] = set()
        self._sample_is_proven = False
        is_card = self.device.is_card and not self.device.is_integrated
        self.takes_sample = is_card and has_room(runtime.target)

    def gradient_engine(self, problem: Problem, tilings: Mapping[str, str]) -> OpenCLGradient:
        plan, tiling = chosen_plan(problem, self.runtime, tilings)
        speculates = self.takes_sample and Ability.SCORES in self.device.abilities
        kind = SpeculativeGradient if speculates else OpenCLGradient
        return kind(self.runtime, plan, self.cores, tiling)

    def open_sparse(self, problem: Problem, tilings: Mapping[str, str]) -> OpenCLSparse:
        plan, tiling = chosen_plan(problem, self.runtime, tilings)
        assert isinstance(plan, SparsePlan)
        checks = program_checks(self.runtime, plan, self.cores)
        self.require(self._once(plan.tiling, narrow_twin(problem), checks))
        return OpenCLSparse(self.runtime, plan, self.cores, tiling)

    def open_folds(self, problem: Problem, tilings: Mapping[str, str]) -> FoldEngine:
        if problem.sparse:
            return self.open_sparse(problem, tilings)
        engine = OpenCLFolds(self.runtime, problem, self.cores, tilings)
        self.require([fold_check(lambda: engine, problem), own_shape_check(engine.single)])
        return engine

    def gradient_checks(self, engine: GradientEngine) -> Iterator[Check]:
        return self._once(engine.configuration, engine.problem, map(own_shape_check, [engine]))

    def _once(self, kernel: str, problem: Problem, checks: Iterable[Check]) -> Iterator[Check]:
        """A program that has passed them is not checked again for other data."""
        program = kernel, replace(problem, gradient_bound=1, column_exponents=())
        if program not in self._proven:
            yield from checks
            self._proven.add(program)  # not reached if one fails

    def scorer(self, parameters: Floats) -> DenseScorer:
        runtime, on_device = self.runtime, self.runtime.upload(parameters)
        group = min(SCORING_GROUP_ITEMS, runtime.target.max_group_items or 1)

        def scores(values: NDArray[Any]) -> Floats:
            constants = {"VALUE": VALUE_TYPES[values.dtype.name]}
            text = program_text("logistic/scores.cl", constants=constants)
            result = np.empty((len(values), len(parameters)))
            rows, output = runtime.upload(values), runtime.allocate(result.nbytes)
            arguments = (rows, *map(np.int32, values.shape), on_device, np.int32(len(parameters)))
            items = round_up(result.size, group)
            runtime.launch(runtime.kernel(text, "scores"), (items,), (group,), *arguments, output)
            runtime.read(output, result)
            rows.release()
            return result

        return scores

    def column_kernel(self) -> ColumnKernel | None:
        return StoredRows(self.runtime).measure if Ability.SCORES in self.device.abilities else None

    def scaling_kernel(self) -> ScaleRows | None:
        return StoredRows(self.runtime).scaled if Ability.SCORES in self.device.abilities else None

    def open_sample(self, values: Singles) -> SampleProducts:
        if not has_room(self.runtime.target):
            return super().open_sample(values)
        if not self._sample_is_proven:
            self.require(sample_checks(partial(OpenCLSample, self.runtime)))
            self._sample_is_proven = True
        return OpenCLSample(self.runtime, values)

    def checked_network(self, network: Network, limits: Limits) -> NetworkEngine:
        if self.cores == 1:
            return super().checked_network(network, limits)
        try:
            with compilers_for(self.runtime, network, self.cores) as self._compilers:
                # The checks take as long as laying out the weights, so both go on at once.
                checking = in_thread(self.require, self.network_checks(network, limits))
                try:
                    return self.network_engine(network, limits)
                finally:
                    checking.result()
        finally:
            self._compilers = None

    def network_engine(self, network: Network, limits: Limits) -> NetworkEngine:
        from gatewright.accel.backends.opencl.network_engine import OpenCLNetwork

        return OpenCLNetwork(network, self.runtime, limits, None, self._compilers, self.cores)

    def jpeg_decoder(self, memory_bytes: int) -> JpegDecoder:
        from gatewright.accel.backends.opencl.jpeg_decoder import OpenCLJpegDecoder

        return OpenCLJpegDecoder(self.runtime, memory_bytes)

    def walsh_engine(self) -> OpenCLWalsh:
        return OpenCLWalsh(self.runtime)

    def tune_gradient(self, problem: Problem, rows: int | None, progress: Progress) -> Tuning:
        from gatewright.accel.backends.opencl.tuning import tune_gradient

        work = (problem, self.runtime, self.cores, rows, progress)
        return storing(self.device, GRADIENTS, lambda: tune_gradient(*work))

    def tune_network(self, network: Network, limits: Limits, progress: Progress) -> Tuning:
        from gatewright.accel.backends.opencl.tuning import tune_network

        self.device.require_precision(network.precision)
        self.require(self.network_checks(network, limits))
        work = (network, self.runtime, limits, progress)
        return storing(self.device, NETWORKS, lambda: tune_network(*work))
