"""Find the fastest tile for each convolution of a network."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from functools import partial

import numpy as np

from gatewright.accel.network.budget import plan_budget
from gatewright.accel.network.check import check_device_for
from gatewright.accel.network.opencl_engine import OpenCLEngine
from gatewright.accel.opencl import Runtime
from gatewright.accel.tuning.timing import (
    DEFAULT,
    WORTHWHILE,
    Progress,
    Trial,
    Tuning,
    best_seconds,
)
from gatewright.kernels.network.graph import Network
from gatewright.kernels.network.opencl.choices import layer_shape, tile_choices
from gatewright.storage.errors import DeviceError

HEAT_ROUNDS, FINAL_ROUNDS = 5, 9


def tune_network(
    network: Network,
    runtime: Runtime,
    memory_bytes: int,
    batch_size: int | None,
    progress: Progress,
) -> Tuning:
    """Each tile runs in every layer that can take it, and each shape of layer keeps its best."""
    check_device_for(network, runtime.device, runtime)
    batch = plan_budget(network, runtime, memory_bytes, batch_size, keep_all=False).batch_size
    shapes, choices = {}, {}
    for layer in network.layers:
        if tiles := tile_choices(layer, runtime.target):
            shapes[layer.output] = shape = layer_shape(layer, network, batch)
            choices[shape] = tiles
    images = np.random.default_rng(0).standard_normal((batch, *network.input_shape), np.float32)

    def open_with(tiles: Mapping[str, str]) -> closing[OpenCLEngine]:
        return closing(OpenCLEngine(network, runtime, memory_bytes, batch, False, tiles))

    def require_same(engine: OpenCLEngine) -> None:
        # Tiles never change the order of a sum.
        if not np.array_equal(engine.run(images), expected, equal_nan=True):
            raise DeviceError(f"{runtime.device} gives other outputs than with the default tiles.")

    with open_with({}) as default:
        expected = default.run(images)
        shares, faults = {DEFAULT: 1.0}, {}
        winners, best_shares = dict.fromkeys(choices, DEFAULT), dict.fromkeys(choices, WORTHWHILE)
        names = list(dict.fromkeys(name for tiles in choices.values() for name in tiles))
        for done, name in enumerate(names):
            progress(done, len(names))
            try:
                with open_with(dict.fromkeys(choices, name)) as engine:
                    require_same(engine)
                    own, usual = _best_layer_seconds(engine, default)
            except DeviceError as error:
                faults[name] = str(error)
                continue
            shares[name] = sum(own.values()) / sum(usual.values())
            own, usual = (_by_shape(seconds, shapes) for seconds in (own, usual))
            for shape, tiles in choices.items():
                if name in tiles and own[shape] / usual[shape] < best_shares[shape]:
                    winners[shape], best_shares[shape] = name, own[shape] / usual[shape]
        progress(len(names), len(names))

        with open_with(winners) as tuned:
            require_same(tuned)
            race = {DEFAULT: partial(default.run, images), "tuned": partial(tuned.run, images)}
            final = best_seconds(race, FINAL_ROUNDS)
    if final["tuned"] >= final[DEFAULT]:
        winners = dict.fromkeys(choices, DEFAULT)
    seconds = {name: share * final[DEFAULT] for name, share in shares.items()}
    trials = [Trial(name, seconds.get(name), faults.get(name)) for name in (DEFAULT, *names)]
    title = f"{len(shapes):,} convolutions of {len(choices):,} shapes, {batch:,} images at a time"
    return Tuning(title, trials, winners, final[DEFAULT], min(final.values()))


def _best_layer_seconds(*engines: OpenCLEngine) -> list[dict[str, float]]:
    """The engines take turns."""
    rounds = [[engine.layer_seconds() for engine in engines] for _ in range(HEAT_ROUNDS)]
    return [
        {layer: min(run[layer] for run in runs) for layer in runs[0]}
        for runs in zip(*rounds, strict=True)
    ]


def _by_shape(seconds: Mapping[str, float], shapes: Mapping[str, str]) -> dict[str, float]:
    totals: defaultdict[str, float] = defaultdict(float)
    for layer, shape in shapes.items():
        totals[shape] += seconds[layer]
    return totals
