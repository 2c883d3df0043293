"""PipeCNN folders made from tables of figures, and its arithmetic written out step by step."""

import csv
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gatewright.storage.models.pipecnn.tables import LayerRow

CASES = Path(__file__).parents[1] / "fixtures" / "pipecnn"
STATISTICS = ("mean", "var", "alpha", "beta")


def read_figures(file):
    """The rows of one of the standard tables, such as alexnet.csv."""
    with file.open() as lines:
        rows = list(csv.DictReader(lines))
    return [SimpleNamespace(**{name: int(text) for name, text in row.items()}) for row in rows]


def row(width, channels, filters, size=1, *, resnet=False, **changes):
    """A row for a square map, with stride 1."""
    side = width - size + 1 + 2 * changes.get("conv_padding", 0)
    fields = dict.fromkeys(LayerRow._fields[: None if resnet else 28], 0)
    fields |= {"data_w": width, "data_h": width, "data_n": channels, "weight_n": channels}
    fields |= {"weight_w": size, "weight_h": size, "conv_x": side, "conv_y": side}
    fields |= {"weight_m": filters, "bias_size": filters, "conv_z": filters, "conv_stride": 1}
    return SimpleNamespace(**fields | {"frac_w": 7} | changes)


def header_text(rows, batch=1):
    def table(name, start, stop):
        lines = [", ".join(map(str, list(vars(row).values())[start:stop])) for row in rows]
        return f"{name}[][{stop - start}] = {{\n" + "".join(f"{{{x}}},\n" for x in lines) + "};\n"

    first, last, side = rows[0], rows[-1], int(batch**0.5)
    width, height = (last.pool_x, last.pool_y) if last.pool_on else (last.conv_x, last.conv_y)
    text = table("unsigned layer_config", 0, 25) + table("char precision_config", 25, 28)
    if hasattr(first, "eltwise_on"):
        text += table("unsigned eltwise_config", 28, 32)
        text += table("char addition_precision_config", 32, 36)
    sizes = f"{first.data_w}, {first.data_h}, {first.data_n}, {batch}"
    outputs = f"{width // side}, {height // side}, {last.conv_z}"
    return (
        text
        + f"unsigned input_config[4] = {{{sizes}}};\nunsigned output_config[3] = {{{outputs}}};\n"
    )


def write_folder(folder, rows, *, batch=1, seed=0):
    """Random weights that keep each layer's values spread out, and a random image.dat."""
    random = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "layer_config.h").write_text(header_text(rows, batch))
    with (folder / "weights.dat").open("wb") as file:
        for row in rows:
            terms = row.weight_n * row.weight_h * row.weight_w
            gain = 2.0 ** (row.frac_w + row.frac_din - row.frac_dout)
            limit = int(np.clip(2.4 * gain / terms**0.5, 1, 127))
            file.write(random.integers(-limit, limit + 1, row.weight_m * terms, np.int8))
            file.write(random.integers(-128, 128, row.bias_size, np.int8))
    shape = (rows[0].data_n, rows[0].data_h, rows[0].data_w)
    (folder / "image.dat").write_bytes(random.integers(-128, 128, shape, np.int8))
    if hasattr(rows[0], "eltwise_on"):
        parts = [_statistics(row, random) for row in rows if row.layer_type == 0]
        for name, values in zip(STATISTICS, np.hstack(parts), strict=True):
            (folder / f"{name}.data").write_bytes(values.astype("<f4"))
    return folder


def _statistics(row, random):
    deviation, unit = 40 * 2.0**-row.frac_dout, 2.0**-row.bn_dout
    centred, positive = (
        random.normal(size=(2, row.weight_m)),
        random.uniform(0.5, 1.5, (2, row.weight_m)),
    )
    mean, variance = centred[0] * deviation / 4, positive[0] * deviation**2
    return np.array([mean, variance, positive[1] * 25 * unit, centred[1] * 8 * unit])


def read_image(folder, shape):
    return np.fromfile(folder / "image.dat", np.int8).reshape(1, *shape)


def run_resnet(folder, rows):
    """Version B's buffer program for the folder's image, with none of the product's code."""
    stored = np.fromfile(folder / "weights.dat", np.int8)
    statistics = np.array([np.fromfile(folder / f"{name}.data", "<f4") for name in STATISTICS])
    buffers = {0: read_image(folder, (rows[0].data_n, rows[0].data_h, rows[0].data_w))[0]}
    two, half = np.float32(2), np.float32(0.5)
    for row in rows:
        count = row.weight_m * row.weight_n * row.weight_h * row.weight_w
        weights, biases, stored = np.split(stored, [count, count + row.bias_size])
        x = convolve(row, buffers[row.memrd_src], weights, biases).astype(np.float32)
        if row.layer_type == 0:
            own, statistics = np.split(statistics, [row.weight_m], axis=1)
            mean, variance, alpha, beta = own[:, :, None, None]
            x = ((x * two**-row.frac_dout - mean) * (1 / np.sqrt(variance))) * alpha + beta
            x = x * two**row.bn_dout
            x = np.trunc(np.clip(np.where(x >= 0, x + half, x - half), -128, 127))
        x = buffers[row.memwr_dst] = np.maximum(x, 0) if row.conv_relu else x
        if row.pool_on == 1:
            padded = np.pad(x, [(0, 0), (0, 1), (0, 1)], constant_values=-128)
            windows = sliding_window_view(padded, (row.pool_size,) * 2, axis=(1, 2))
            x = buffers[4] = windows[:, :: row.pool_stride, :: row.pool_stride].max(axis=(3, 4))
        if row.eltwise_on:
            x = buffers[row.eltwise_in_1] * two ** (row.elt_dout - row.elt_din1)
            x = np.maximum(0, x + buffers[row.eltwise_in_2] * two ** (row.elt_dout - row.elt_din2))
            if row.pool_on == 2:
                x = x[:, :: row.pool_stride, :: row.pool_stride]
            if row.pool_on == 3:
                x = x.sum(axis=(1, 2), keepdims=True) * np.float32(1 / 49)
            x = buffers[row.eltwise_out] = np.trunc(np.minimum(x + half, 127))
    return x.astype(np.int8).ravel()


def convolve(row, x, weights, biases):
    """Without ReLU or split."""
    padded = np.pad(x.astype(np.float64), [(0, 0), *[(row.conv_padding,) * 2] * 2])
    windows = sliding_window_view(padded, (row.weight_h, row.weight_w), axis=(1, 2))
    windows = windows[:, :: row.conv_stride, :: row.conv_stride]
    filters = weights.reshape(row.weight_m, row.weight_n, row.weight_h, row.weight_w)
    sums = np.tensordot(filters.astype(np.float64), windows, ([1, 2, 3], [0, 3, 4]))
    s, t = row.frac_w + row.frac_din - row.frac_dout, row.frac_w - row.frac_dout
    q = np.floor(sums / 2**s + 0.5)
    b = np.floor(biases / 2**t + 0.5)[:, None, None] if t >= 1 else 0
    return np.where(q > 127, 127, np.where(q < -128, -128, (q + b + 128) % 256 - 128))
