"""Which of a bitstream's kernels the host can drive, and what each of them can do."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gatewright.kernels.hls import gradient_design, inaccel
from gatewright.kernels.hls.design import Argument, KernelSource
from gatewright.kernels.hls.gradient_design import INTERFACE_VERSION, GradientDesign
from gatewright.kernels.logistic.problem import Problem
from gatewright.storage.errors import InputError
from gatewright.storage.xclbin import Unit, Xclbin

BUILD_ONE = "Make one with `gatewright fpga generate` and `gatewright fpga build`."
OWN_KERNEL = "or build Gatewright's own kernel with `gatewright fpga generate`."


@dataclass(frozen=True)
class GradientKernels:
    """The compute units of a bitstream that share one gradient interface and its limits."""

    bitstream: Xclbin
    units: tuple[Unit, ...]
    limits: GradientDesign
    is_inaccel: bool

    @property
    def interface(self) -> str:
        return "InAccel Gradients" if self.is_inaccel else f"Gatewright v{INTERFACE_VERSION}"

    @property
    def capacity_bytes(self) -> int:
        """Units get equal shares of the rows, so the one with the least memory sets it."""
        banks = [unit.ports[1 if self.is_inaccel else 0].banks for unit in self.units]
        sharers = Counter(bank for own in banks for bank in own)
        least = min(sum(bank.size_bytes // sharers[bank] for bank in own) for own in banks)
        return least * len(self.units)

    def simulation_source(self) -> KernelSource:
        return inaccel.model_source() if self.is_inaccel else self.limits.source()

    def require(self, problem: Problem) -> None:
        name, limits = self.bitstream.source, self.limits
        if not limits.holds(problem):
            sizes = f"--features {problem.features} --classes {max(2, problem.outputs)}"
            raise InputError(
                f"{name} takes at most {limits.max_features:,} features and "
                f"{limits.max_outputs:,} rows of coefficients, but this model has "
                f"{problem.features:,} and {problem.outputs:,}. Build a larger design with "
                f"`gatewright fpga generate {sizes}`, or choose another --device."
            )
        if self.is_inaccel and problem.link == "softmax":
            raise InputError(
                f"{name} holds InAccel's kernel, which has no softmax. "
                f"Pass --loss ovr, {OWN_KERNEL}"
            )
        if self.is_inaccel and problem.weighted:
            raise InputError(
                f"{name} holds InAccel's kernel, which has no row weights. Train without "
                f"--weight and --class-weight, {OWN_KERNEL}"
            )


def gradient_kernels(bitstream: Xclbin) -> GradientKernels:
    for unit in bitstream.units:
        if name := gradient_design.KERNEL_NAME.fullmatch(unit.kernel):
            if int(name["version"]) != INTERFACE_VERSION:
                raise InputError(
                    f"{bitstream.source} has version {name['version']} of the gradient kernel, "
                    f"and this Gatewright drives version {INTERFACE_VERSION}. Upgrade Gatewright, "
                    "or generate and build the design again."
                )
            units = tuple(other for other in bitstream.units if other.kernel == unit.kernel)
            _require_signature(bitstream, units, gradient_design.ARGUMENTS)
            limits = GradientDesign(int(name["features"]), int(name["outputs"]))
            return GradientKernels(bitstream, units, limits, is_inaccel=False)
    units = tuple(unit for unit in bitstream.units if inaccel.KERNEL_NAME.fullmatch(unit.kernel))
    if not units:
        held = ", ".join(dict.fromkeys(repr(unit.kernel) for unit in bitstream.units)) or "none"
        raise InputError(
            f"{bitstream.source} has neither Gatewright's gradient kernel nor InAccel's "
            f"(its kernels: {held}). {BUILD_ONE}"
        )
    _require_signature(bitstream, units, inaccel.ARGUMENTS)
    limits = GradientDesign(inaccel.MAX_FEATURES, inaccel.MAX_CLASSES)
    return GradientKernels(bitstream, units, limits, is_inaccel=True)


def _require_signature(
    bitstream: Xclbin, units: Sequence[Unit], arguments: Sequence[Argument]
) -> None:
    expected = ["buffer" if kind == "buffer" else "4 bytes" for _, kind in arguments]
    for unit in units:
        found = ["buffer" if port.is_buffer else f"{port.size_bytes} bytes" for port in unit.ports]
        if found != expected:
            raise InputError(
                f"The kernel {unit.kernel} in {bitstream.source} takes ({', '.join(found)}), "
                f"not ({', '.join(expected)}), so it is another design. {BUILD_ONE}"
            )
        for port in unit.ports:
            if port.is_buffer and not port.banks:
                raise InputError(
                    f"In {bitstream.source}, '{port.name}' of {unit.name} is wired to no memory "
                    "bank. Link it again with an `sp` line for that argument."
                )
