"""Generating FPGA designs, and describing bitstreams."""

from typing import Any

from gatewright.accel.fpga.build_folder import BuildManifest, choose_sites, write_build_folder
from gatewright.accel.fpga.interfaces import gradient_kernels
from gatewright.kernels.hls import gradient_design
from gatewright.kernels.hls.cards import CARDS, Resources
from gatewright.kernels.hls.gradient_bench import BENCH_SOURCE, bench_files
from gatewright.kernels.hls.gradient_design import GradientDesign, estimated_cycles
from gatewright.kernels.logistic.problem import Problem
from gatewright.storage.errors import InputError
from gatewright.storage.locations import Location
from gatewright.storage.xclbin import read_xclbin

ESTIMATE_BASIS = "Estimates from the design's parameters. Nothing was synthesised or measured."
ROWS_WITHOUT_DATASET = 1_000_000


def generate_design(
    out: Location,
    *,
    card: str,
    dataset: Location | None = None,
    features: int | None = None,
    classes: int | None = None,
    units: int | None = None,
    platform: str | None = None,
    overwrite: bool = False,
) -> BuildManifest:
    """Write a build folder for the gradient kernel. Given limits may exceed the dataset's."""
    if platform is not None and not (platform.strip() and platform.isprintable()):
        raise InputError(f"--platform {platform!r} is not the name or path of a platform.")
    preset = CARDS[card]
    rows, workload = _workload(dataset, features, classes)
    # With --loss ovr, even two classes have a row of coefficients each.
    outputs = classes or max(2, workload.outputs)
    design = GradientDesign.covering(features or workload.features, outputs)
    needed = design.estimated_resources()
    sites = choose_sites(preset, needed, units)
    source = design.source()
    manifest = BuildManifest(
        kernel=source.function,
        source=source.main_file,
        bench=BENCH_SOURCE,
        card=preset.title,
        platform=platform or preset.platform,
        clock_mhz=preset.clock_mhz,
        banks=[site.bank for site in sites],
        estimates=_estimates(needed, workload, rows, len(sites)),
    )
    inputs = [] if dataset is None else [dataset]
    write_build_folder(
        out, source, sites, manifest, bench_files(design), overwrite=overwrite, sources=inputs
    )
    return manifest


def describe_bitstream(location: Location) -> dict[str, Any]:
    bitstream = read_xclbin(location)
    units = [
        {
            "kernel": unit.kernel,
            "name": unit.name,
            "arguments": [port.name for port in unit.ports],
            "banks": {bank.name: bank.size_bytes for bank in unit.banks},
        }
        for unit in bitstream.units
    ]
    facts = {"platform": bitstream.platform, "target": bitstream.target, "id": bitstream.id}
    try:
        kernels = gradient_kernels(bitstream)
    except InputError as error:
        return facts | {"interface": None, "unusable": str(error), "units": units}
    return facts | {
        "interface": kernels.interface,
        "max_features": kernels.limits.max_features,
        "max_classes": kernels.limits.max_outputs,
        "units": units,
    }


def _workload(
    dataset: Location | None, features: int | None, classes: int | None
) -> tuple[int, Problem]:
    """The rows and shape that the time is estimated for."""
    if dataset is None:
        if features is None or classes is None:
            raise InputError("Name a dataset to size the design for, or --features and --classes.")
        return ROWS_WITHOUT_DATASET, _default_model(features, classes, holds_bytes=False)
    from gatewright.storage.tables.dataset import Dataset

    opened = Dataset.open(dataset)
    opened.require_trainable()
    manifest = opened.manifest
    present = len(opened.schema.classes)
    for name, given, least in (
        ("features", features, manifest.features),
        ("classes", classes, present),
    ):
        if given is not None and given < least:
            raise InputError(
                f"--{name} {given} is less than the {least:,} of {dataset}. Raise it, or omit it."
            )
    holds_bytes = manifest.dtype == "uint8"
    return manifest.rows, _default_model(manifest.features, present, holds_bytes=holds_bytes)


def _default_model(features: int, classes: int, *, holds_bytes: bool) -> Problem:
    return Problem(
        features,
        outputs=1 if classes == 2 else classes,
        link="sigmoid" if classes == 2 else "softmax",
        row_type="uint8" if holds_bytes else "float32",
        gradient_bound=1.0,
    )


def _estimates(needed: Resources, workload: Problem, rows: int, units: int) -> dict[str, Any]:
    return {
        "basis": ESTIMATE_BASIS,
        "each_unit": needed._asdict()
        | {"multipliers": gradient_design.MULTIPLIERS, "memory_bytes": needed.memory_bytes},
        "rows": rows,
        "cycles_per_iteration": estimated_cycles(workload, rows, units),
    }
