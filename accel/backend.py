"""The protocol between a back end and everything above it.

A back end lists `Device`s. Opening one gives an `Accelerator`, which opens engines. The back end
supplies the engines; the known-answer checks that they pass before they get work are applied here.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, ClassVar, Protocol

import numpy as np

from gatewright.accel import checks
from gatewright.accel.checks import Check
from gatewright.accel.dense_tiles import (
    NARROWEST_TILE_NOTE,
    USUAL_TILE_FEATURES,
    DenseTiles,
    narrowest_tile,
    tile_problem,
)
from gatewright.accel.engines import (
    DenseScorer,
    FoldEngine,
    GradientEngine,
    Limits,
    ModelsInTurn,
    NetworkEngine,
    Scorer,
    WalshEngine,
)
from gatewright.kernels.logistic import reference
from gatewright.kernels.logistic.moments import ColumnKernel
from gatewright.kernels.logistic.problem import Floats, Problem
from gatewright.kernels.logistic.sample_products import SampleProducts, Singles
from gatewright.kernels.logistic.scaling import ScaleRows
from gatewright.kernels.network.graph import Attention, Convolution, LayerNorm, Network, Precision
from gatewright.storage.errors import DeviceError, InputError
from gatewright.storage.images.device_pictures import JpegDecoder
from gatewright.storage.wording import setting
from gatewright.storage.xclbin import Xclbin

INSTALL_EMULATOR = 'To add a CPU emulator, run pip install ".[cpu]" in the Gatewright folder'
PROBE = Problem(features=40, outputs=3, link="softmax", row_type="float32", gradient_bound=1e3)
# The rest is left to the runtime and the working buffers.
SHARE_OF_CARD_MEMORY = 0.8
Progress = Callable[[int, int], None]
"""Told how many candidates are done, and how many there are."""


class Ability(enum.Enum):
    """The values finish the sentence "This device has no ..."."""

    GRADIENTS = "gradient kernel"
    SCORES = "kernel for float64 scores"
    FLOAT_NETWORKS = "kernels for float32 networks"
    HALF_NETWORKS = "kernels for float16 networks"
    BYTE_NETWORKS = "kernels for 8-bit networks"
    JPEG = "JPEG decoder"
    WALSH = "Walsh kernel"
    TUNING = "tiles to tune"


class Backend(Protocol):
    """The module that a line of `devices.KINDS` names."""

    def list_devices(self, kind: str) -> list["Device"]:
        """Best first. Their ids are `kind:0`, `kind:1` and so on."""

    def how_to_get(self, kind: str) -> str | None:
        """The remedy for a machine that has none."""


@dataclass(frozen=True)
class Device(ABC):
    """One listed device, which may not work. Its id is the same in every process of a machine."""

    id: str
    name: str
    runtime: str
    abilities: frozenset[Ability]
    _: KW_ONLY
    compute_units: int = 1
    memory_bytes: int = 0
    """0 if it does not say."""
    is_card: bool = False
    """Whether its like are separate hardware. Two CPU runtimes are one processor."""
    is_integrated: bool = False
    has_own_memory: bool = False
    """Whether its buffers take none of the process's memory."""
    is_worth_polling: bool = False
    """Whether it answers so soon, and leaves the cores so idle, that waiting should spin."""
    is_unlimited: bool = False
    """Whether there are as many as are asked for, of which only the first is listed."""
    bitstream: Xclbin | None = field(default=None, repr=False, compare=False)
    has_kernels: ClassVar[bool] = True
    """False if it computes with the very code that the checks compare with."""

    @abstractmethod
    def open(self, cores: int = 1) -> "Accelerator":
        """`cores` is how many of the host's it may keep busy."""

    def memory_share(self, host_bytes: float, seats: int, sharers: int) -> float:
        """For one of the machine's `seats` workers, of which `sharers` use this device."""
        return min(host_bytes, self.memory_bytes or host_bytes) / seats

    def require_ready(self) -> None:  # noqa: B027 - most devices need nothing
        """Raise `InputError` for a mistake that shows without opening the device."""

    def require(self, ability: Ability) -> None:
        if ability not in self.abilities:
            raise InputError(f"{self} has no {ability.value}. Choose another {setting('device')}.")

    def require_precision(self, precision: Precision) -> None:
        if precision == "float16" and Ability.HALF_NETWORKS not in self.abilities:
            raise InputError(
                f"{self} has no {Ability.HALF_NETWORKS.value}, which need an NVIDIA GPU of "
                f"compute capability 8.0 or later. Choose another {setting('device')}, or pass "
                f"{setting('precision', 'float32')}."
            )

    @property
    def kind(self) -> str:
        return self.id.partition(":")[0]

    def __str__(self) -> str:
        return f"{self.id} ({self.name}, {self.runtime})"


@dataclass(frozen=True)
class Trial:
    tiles: str
    seconds: float | None = None
    fault: str | None = None
    """Why the tiles were rejected."""


@dataclass(frozen=True)
class Tuning:
    shape: str
    trials: list[Trial]
    """The default's is the first."""
    winners: dict[str, str]
    default_seconds: float
    tuned_seconds: float
    """Both from a last race, in which they took turns."""
    store: str = ""
    """Where the winners are kept."""


class Accelerator:
    """An opened device. It neither survives `fork` nor can be pickled."""

    takes_sample = False
    """Whether it does a large preconditioner's arithmetic sooner than the host's BLAS."""

    def __init__(self, device: Device, cores: int = 1) -> None:
        self.device = device
        self.cores = cores
        self._column_errors: dict[tuple[np.dtype[Any], bool], float] = {}

    # What jobs call. Each engine has given a known answer.

    def open_gradient(
        self, problem: Problem, tilings: Mapping[str, str] | None = None
    ) -> GradientEngine:
        """`tilings` are those that the job has agreed on, for each family of devices."""
        self.device.require(Ability.GRADIENTS)
        if problem.sparse:
            return self.open_sparse(problem, tilings or {})
        engine = self.gradient_engine(problem, tilings or {})
        self.require(self.gradient_checks(engine))
        return engine

    def open_sparse(self, problem: Problem, tilings: Mapping[str, str]) -> GradientEngine:
        """For a sparse problem. A back end that has kernels for one overrides it."""
        try:
            features = self.most_features(narrowest_tile(problem))
        except InputError as error:
            raise InputError(f"{error.message} {NARROWEST_TILE_NOTE}") from error
        tile = tile_problem(problem, features)
        return DenseTiles(problem, self.open_gradient(tile, tilings), self.device.kind)

    def open_folds(self, problem: Problem, tilings: Mapping[str, str]) -> FoldEngine:
        """For a problem with folds. A back end that can share a pass among models overrides it."""
        return ModelsInTurn(problem, self.open_gradient(problem.single, tilings))

    def open_scorer(self, parameters: Floats) -> Scorer:
        """Every batch is spot-checked. A device that has no float64 leaves it to the host."""
        if Ability.SCORES not in self.device.abilities:
            return lambda values: reference.logits(values, parameters)
        return checks.spot_checked(self.scorer(parameters), parameters, self.device)

    def open_columns(self, dtype: np.dtype[Any], weighted: bool) -> ColumnKernel | None:
        """For the statistics of such rows. The host does them unless a kernel gives its very bits,
        which a compiler that fuses products with sums would not."""
        measure = self.column_kernel()
        if measure is not None and (dtype, weighted) not in self._column_errors:
            check = checks.columns_check(measure, dtype, weighted)
            self._column_errors[dtype, weighted] = check.require(self.device)
        return None if self._column_errors.get((dtype, weighted)) else measure

    def open_sample(self, values: Singles) -> SampleProducts:
        """A back end that has kernels for these products overrides it."""
        return SampleProducts(values)

    def open_network(
        self,
        network: Network,
        *,
        memory_bytes: int,
        batch_size: int | None = None,
        keep_activations: bool = False,
    ) -> NetworkEngine:
        if batch_size is not None and batch_size < 1:
            raise InputError(f"The batch size must be at least 1, not {batch_size}.")
        self.device.require_precision(network.precision)
        return self.checked_network(network, Limits(memory_bytes, batch_size, keep_activations))

    def checked_network(self, network: Network, limits: Limits) -> NetworkEngine:
        self.require(self.network_checks(network, limits))
        return self.network_engine(network, limits)

    def open_jpeg_decoder(self, memory_bytes: int) -> JpegDecoder | None:
        """None unless it gives the very pixels of the installed Pillow, which then decodes."""
        from gatewright.accel.jpeg_check import jpeg_check

        with suppress(DeviceError):
            decoder = self.jpeg_decoder(memory_bytes)
            self.require([jpeg_check(lambda: decoder)])
            return decoder
        return None

    def open_walsh(self) -> WalshEngine:
        self.device.require(Ability.WALSH)
        engine = self.walsh_engine()
        self.require([checks.convolution_check(engine, 12, 12)])
        return engine

    def require(self, cases: Iterable[Check]) -> None:
        for check in cases if self.device.has_kernels else ():
            check.require(self.device)

    # What a back end supplies: one for each of its device's abilities.

    def gradient_engine(self, problem: Problem, tilings: Mapping[str, str]) -> GradientEngine:
        raise NotImplementedError

    def most_features(self, problem: Problem) -> int:
        """Of the dense kernel that would take this problem, or `InputError` if none can."""
        return max(problem.features, USUAL_TILE_FEATURES)

    def scorer(self, parameters: Floats) -> DenseScorer:
        raise NotImplementedError

    def column_kernel(self) -> ColumnKernel | None:
        return None

    def scaling_kernel(self) -> ScaleRows | None:
        return None

    def jpeg_decoder(self, memory_bytes: int) -> JpegDecoder:
        raise NotImplementedError

    def network_engine(self, network: Network, limits: Limits) -> NetworkEngine:
        raise NotImplementedError

    def walsh_engine(self) -> WalshEngine:
        raise NotImplementedError

    def tune_gradient(self, problem: Problem, rows: int | None, progress: Progress) -> Tuning:
        """`rows` is how many the device will hold, if that is known."""
        raise NotImplementedError

    def tune_network(self, network: Network, limits: Limits, progress: Progress) -> Tuning:
        raise NotImplementedError

    # Which cases are checked. Circuits of a fixed size bring their own.

    def prove(self) -> None:
        """Before a worker takes any job."""
        if Ability.GRADIENTS in self.device.abilities:
            self.open_gradient(PROBE)

    def gradient_checks(self, engine: GradientEngine) -> Iterable[Check]:
        yield checks.own_shape_check(engine)

    def network_checks(self, network: Network, limits: Limits) -> Iterable[Check]:
        """Of the kinds of layer that `network` has."""
        is_8_bit = bool(network.encodings)
        self.device.require(Ability.BYTE_NETWORKS if is_8_bit else Ability.FLOAT_NETWORKS)
        has_floats = not is_8_bit or any(isinstance(each, Convolution) for each in network.layers)
        has_tokens = any(isinstance(each, Attention | LayerNorm) for each in network.layers)
        wanted: dict[Callable[[checks.OpenNetwork], Check], bool] = {
            checks.byte_network_check: is_8_bit,
            partial(checks.float_network_check, precision=network.precision): has_floats,
            partial(checks.token_network_check, precision=network.precision): has_tokens,
        }
        return (check(self.network_engine) for check in wanted if wanted[check])

    def own_suite(self) -> Iterable[Check] | None:
        """What `verify` runs, in place of the usual checks of each ability."""
        return None
