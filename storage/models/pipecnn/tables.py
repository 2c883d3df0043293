"""PipeCNN's tables under its own field names, and the rules that each row must obey by itself."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gatewright.storage.errors import InputError
from gatewright.storage.models.pipecnn.header import Header, Row

LAYER_FIELDS = 25
POOL_BUFFER, LAST_BUFFER = 4, 5
NO_POOL, MAX_POOL, SUBSAMPLE, AVERAGE = range(4)
AVERAGED_SIDE = 7
# Beyond this, the 32-bit sums can overflow.
MOST_TERMS = 131_071
LARGEST_FRACTION = 31
# Within this, the float32 sums of PipeCNN's residual additions are exact.
LARGEST_RESCALING = 8
# PipeCNN's VEC_SIZE and CONV_GP_SIZE_X, as version A sets them.
VECTOR_SIZE, OUTPUTS_PER_WINDOW = 4, 7


class LayerRow(NamedTuple):
    """A row of layer_config, precision_config, eltwise_config and addition_precision_config."""

    layer_type: int
    data_w: int
    data_h: int
    data_n: int
    weight_w: int
    weight_h: int
    weight_n: int
    weight_m: int
    bias_size: int
    memrd_src: int
    conv_x: int
    conv_y: int
    conv_z: int
    conv_stride: int
    conv_padding: int
    conv_split: int
    conv_relu: int
    pool_on: int
    pool_x: int
    pool_y: int
    pool_z: int
    pool_size: int
    pool_stride: int
    lrn_on: int
    memwr_dst: int
    frac_w: int
    frac_din: int
    frac_dout: int
    eltwise_on: int = 0
    eltwise_in_1: int = 0
    eltwise_in_2: int = 0
    eltwise_out: int = 0
    bn_dout: int = 0
    elt_din1: int = 0
    elt_din2: int = 0
    elt_dout: int = 0

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        return self.weight_m, self.weight_n, self.weight_h, self.weight_w

    @property
    def terms(self) -> int:
        return self.weight_n * self.weight_h * self.weight_w

    @property
    def stored_bytes(self) -> int:
        return self.weight_m * self.terms + self.bias_size

    @property
    def shift(self) -> int:
        return self.frac_w + self.frac_din - self.frac_dout

    def buffer_needs(self) -> dict[str, int]:
        """What PipeCNN's WIN_BUF_SIZE and WEIGHT_BUF_SIZE would have to be, in vectors."""
        neighbours = 0 if self.conv_x == 1 else OUTPUTS_PER_WINDOW - 1
        width = self.weight_w + neighbours * self.conv_stride
        return {
            "win_buffer": width * self.weight_h * self.weight_n // VECTOR_SIZE,
            "weight_buffer": self.terms // VECTOR_SIZE,
        }


@dataclass(frozen=True)
class Tables:
    source: str
    layers: list[LayerRow]
    lines: list[int]
    input_shape: tuple[int, int, int]
    output_shape: tuple[int, int, int]
    batch: int
    is_resnet: bool

    @property
    def version(self) -> Literal["A", "B"]:
        """Only version B has a buffer for pooled results."""
        reads_pool = any(layer.memrd_src >= POOL_BUFFER for layer in self.layers)
        return "B" if self.is_resnet or reads_pool else "A"

    @property
    def stored_bytes(self) -> int:
        return sum(layer.stored_bytes for layer in self.layers)

    def is_normalized(self, layer: LayerRow) -> bool:
        return self.is_resnet and layer.layer_type == 0

    def place(self, number: int) -> str:
        return f"{self.source}, layer {number} (line {self.lines[number - 1]})"

    def refusal(self, number: int, cause: str) -> InputError:
        return InputError(f"{self.place(number)}: {cause}. Correct the table.")


def read_tables(header: Header) -> Tables:
    rows = _rows(header, "layer_config", LAYER_FIELDS, 1)
    is_resnet = header.has("eltwise_config") or header.has("addition_precision_config")
    widths = {"precision_config": 3}
    if is_resnet:
        widths |= {"eltwise_config": 4, "addition_precision_config": 4}
    others = [_rows(header, name, width, len(rows)) for name, width in widths.items()]
    layers = [
        LayerRow(*(value for part in parts for value in part.values))
        for parts in zip(rows, *others, strict=False)
    ]
    width, height, channels, *batch = _sizes(header, "input_config")
    output_width, output_height, outputs = _sizes(header, "output_config")[:3]
    tables = Tables(
        source=header.source,
        layers=layers,
        lines=[row.line for row in rows],
        input_shape=(channels, height, width),
        output_shape=(outputs, output_height, output_width),
        batch=max([1, *batch[:1]]),
        is_resnet=is_resnet,
    )
    for number, layer in enumerate(layers, 1):
        cause = _out_of_range(layer, is_resnet) or _contradiction(layer, is_resnet)
        if cause:
            raise tables.refusal(number, cause)
    return tables


def _rows(header: Header, name: str, width: int, least: int) -> list[Row]:
    rows = header.rows(name)
    for number, row in enumerate(rows, 1):
        if len(row.values) != width:
            raise InputError(
                f"{header.source}, layer {number} (line {row.line}): its row of {name} has "
                f"{len(row.values)} numbers, but needs {width}. Correct the table."
            )
    if len(rows) < least:
        raise InputError(
            f"{header.source}: {name} has {len(rows)} rows, but needs {least}, one for each "
            f"layer. Add the row of layer {len(rows) + 1}."
        )
    return rows


def _sizes(header: Header, name: str) -> tuple[int, ...]:
    rows = header.rows(name)
    if len(rows) != 1 or len(rows[0].values) < 3:
        raise InputError(f"{header.source}: {name} must list width, height and channels. Add them.")
    return rows[0].values


def _out_of_range(layer: LayerRow, is_resnet: bool) -> str | None:
    limits = dict.fromkeys(LayerRow._fields[:LAYER_FIELDS], (0, 2**20))
    sizes = [name for name in limits if name.startswith(("data_", "weight_"))]
    limits |= dict.fromkeys([*sizes, "conv_x", "conv_y", "conv_stride"], (1, 2**20))
    if layer.pool_on:
        limits |= dict.fromkeys(["pool_x", "pool_y", "pool_size", "pool_stride"], (1, 2**20))
    limits |= dict.fromkeys(["conv_split", "conv_relu", "lrn_on", "eltwise_on"], (0, 1))
    buffers = ["memrd_src", "memwr_dst", "eltwise_in_1", "eltwise_in_2", "eltwise_out"]
    limits |= dict.fromkeys(buffers, (0, LAST_BUFFER))
    fractions = ["frac_w", "frac_din", "frac_dout", "bn_dout", "elt_din1", "elt_din2", "elt_dout"]
    limits |= dict.fromkeys(fractions, (-LARGEST_FRACTION, LARGEST_FRACTION))
    limits["pool_on"] = (NO_POOL, AVERAGE if is_resnet and layer.eltwise_on else MAX_POOL)
    for name, (low, high) in limits.items():
        if not low <= getattr(layer, name) <= high:
            return f"{name} is {getattr(layer, name)}, but must be from {low} to {high}"
    if layer.terms > MOST_TERMS:
        return f"a filter has {layer.terms} weights, but 32-bit sums hold only {MOST_TERMS}"
    if not 1 <= layer.shift <= 31:
        return f"frac_w + frac_din - frac_dout is {layer.shift}, but must be from 1 to 31"
    if layer.lrn_on and layer.frac_dout > 0:
        return f"frac_dout is {layer.frac_dout}, but LRN needs 0 or less"
    for fraction in (layer.elt_din1, layer.elt_din2) if layer.eltwise_on else ():
        if abs(layer.elt_dout - fraction) > LARGEST_RESCALING:
            return (
                f"elt_dout is {layer.elt_dout} and an elt_din is {fraction}, "
                f"but they may differ by {LARGEST_RESCALING} at most"
            )
    return None


def _contradiction(layer: LayerRow, is_resnet: bool) -> str | None:
    def convolved(length: int, window: int) -> int:
        return (length - window + 2 * layer.conv_padding) // layer.conv_stride + 1

    groups = 1 + layer.conv_split
    if layer.weight_m % groups:
        return f"weight_m is {layer.weight_m}, but conv_split needs 2 equal halves"
    sliding = "the input, filter, padding and stride give"
    implied = [
        ("data_n", layer.weight_n * groups, f"weight_n in {groups} group(s) makes"),
        ("bias_size", layer.weight_m, "weight_m is"),
        ("conv_x", convolved(layer.data_w, layer.weight_w), sliding),
        ("conv_y", convolved(layer.data_h, layer.weight_h), sliding),
        ("conv_z", layer.weight_m, "weight_m is"),
    ]
    if layer.pool_on == AVERAGE:
        implied += [(n, AVERAGED_SIDE, "PipeCNN's average needs") for n in ("conv_x", "conv_y")]
    if layer.pool_on or layer.pool_x or layer.pool_y or layer.pool_z:
        pooling = "the pooling gives" if layer.pool_on else "pooling is off and the map has"
        implied += [
            ("pool_x", _pooled(layer, layer.conv_x, is_resnet), pooling),
            ("pool_y", _pooled(layer, layer.conv_y, is_resnet), pooling),
            ("pool_z", layer.conv_z, "conv_z is"),
        ]
    for name, value, reason in implied:
        if getattr(layer, name) != value:
            return f"{name} is {getattr(layer, name)}, but {reason} {value}"
    return None


def _pooled(layer: LayerRow, length: int, is_resnet: bool) -> int:
    if layer.pool_on == MAX_POOL:
        # ResNet's pooling adds a row and a column.
        return (length + is_resnet - layer.pool_size) // layer.pool_stride + 1
    if layer.pool_on == SUBSAMPLE:
        return (length - 1) // layer.pool_stride + 1
    return 1 if layer.pool_on == AVERAGE else length
