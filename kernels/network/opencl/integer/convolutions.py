"""The launches of an 8-bit convolution: depthwise, Winograd's, or a product."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gatewright.kernels.network.graph import (
    ByteConvolution,
    Requantization,
    Shape,
    Window,
    is_depthwise,
)
from gatewright.kernels.network.opencl.integer import tiles, weights, winograd
from gatewright.kernels.network.opencl.integer.programs import (
    integer_program,
    lines_program,
    product_program,
    quads_program,
    rescaling_argument,
    simple_program,
    wraps,
)
from gatewright.kernels.network.opencl.integer.weights import Weights
from gatewright.kernels.network.opencl.launches import (
    Argument,
    Launch,
    Rows,
    Scratch,
    Tensor,
    by_value,
    window_argument,
)
from gatewright.kernels.network.opencl.layout import padded
from gatewright.kernels.network.opencl.staged.tiles import StagedTile, staged_panels, staged_terms
from gatewright.kernels.network.opencl.tiles import (
    ceil_div,
    cpu_blocks,
    items_per_group,
    lanes,
    round_up,
)
from gatewright.kernels.target import Target

NARROWEST_CPU_GROUP = 32


@dataclass(frozen=True, eq=False)
class _Product:
    """What the product reads, which may be a padded or unfolded copy of the layer's input."""

    layer: ByteConvolution
    source: Tensor | Scratch
    source_shape: Shape
    window: Window
    filters: Weights
    """(groups, outputs, depth)."""

    @property
    def inputs(self) -> int:
        """The bytes of one group in a pixel of the source."""
        return self.source_shape[0] // len(self.filters)

    @property
    def pixels_per_image(self) -> int:
        return math.prod(self.layer.shape[1:])


def convolution_launches(
    layer: ByteConvolution, input_shape: Shape, target: Target, batch_size: int
) -> Iterator[Launch]:
    if is_depthwise(layer):
        launch = _depthwise_3x3 if is_usual_depthwise(layer, target) else _depthwise
        yield launch(layer, input_shape, target)
        return
    if winograd.uses_winograd(layer, target):
        yield winograd.winograd_launch(layer, input_shape, target)
        return
    rows = weights.filter_rows(layer, _groups_to_merge(layer, target))
    filters = padded(rows, tiles.unit_bytes(target)).reshape(*rows.shape[:2], -1)
    product = _Product(layer, Tensor(layer.inputs[0]), input_shape, layer.window, filters)
    if shape := _padded_shape(layer, input_shape, target):
        scratch = Scratch(layer.output, 0, convolution_scratch_bytes(layer, input_shape, target))
        window = replace(layer.window, pads=(0, 0, 0, 0))
        product = replace(product, source=scratch, source_shape=shape, window=window)
        yield _pad(product, input_shape, target)
    elif shape := _unfolded_shape(layer, input_shape, target):
        scratch = Scratch(layer.output, 0, math.prod(shape))
        product = replace(product, source=scratch, source_shape=shape, window=_column(layer.window))
        yield _unfold(product, input_shape, target)
    yield _on_gpu(product, target, batch_size) if target.is_gpu else _on_cpu(product, target)


def convolution_scratch_bytes(layer: ByteConvolution, input_shape: Shape, target: Target) -> int:
    """For each image."""
    if shape := _padded_shape(layer, input_shape, target):
        return math.prod(shape) + tiles.unit_bytes(target)
    shape = _unfolded_shape(layer, input_shape, target)
    return math.prod(shape) if shape else 0


def convolution_weight_bytes(layer: ByteConvolution, target: Target) -> int:
    """What the device holds for the layer, but for padding."""
    if winograd.uses_winograd(layer, target):
        return winograd.winograd_weight_bytes(layer)
    return layer.weights.size * (4 if is_depthwise(layer) else _groups_to_merge(layer, target))


def _groups_to_merge(layer: ByteConvolution, target: Target) -> int:
    narrowest = StagedTile.warp_channels if target.is_gpu else NARROWEST_CPU_GROUP
    most = max(1, narrowest // (layer.shape[0] // layer.groups))
    return max(count for count in range(1, most + 1) if layer.groups % count == 0)


def _padded_shape(layer: ByteConvolution, input_shape: Shape, target: Target) -> Shape | None:
    """That of pad_cpu.cl's output, where it spares a CPU the unfolding.

    Each row of a window is then a run of bytes, and those just past its end meet zero weights.
    """
    window, channels = layer.window, input_shape[0]
    rows_are_runs = layer.groups == 1 and window.dilations[1] == 1
    if target.is_gpu or not rows_are_runs or channels % tiles.unit_bytes(target) == 0:
        return None
    ends = (int(window.cells(axis, layer.shape[axis + 1]).max()) + 1 for axis in range(2))
    height, width = map(max, ends, input_shape[1:])
    return channels, window.pads[0] + height, window.pads[1] + width


def _pad(product: _Product, input_shape: Shape, target: Target) -> Launch:
    layer, (channels, lines, _) = product.layer, product.source_shape
    return Rows(target, lines, channels).launch(
        lines_program(target),
        "pad",
        Tensor(layer.inputs[0]),
        product.source,
        window_argument(layer.window, input_shape, product.source_shape),
        by_value(channels),
        by_value(layer.padding),
    )


def _unfolded_shape(layer: ByteConvolution, input_shape: Shape, target: Target) -> Shape | None:
    """That of unfold.cl's output, where the layer needs it."""
    groups, unit = layer.groups // _groups_to_merge(layer, target), tiles.unit_bytes(target)
    inputs = input_shape[0] // groups
    if inputs % unit == 0 or is_depthwise(layer):
        return None
    return groups * round_up(layer.window.size[1] * inputs, unit), input_shape[1], layer.shape[2]


def _column(window: Window) -> Window:
    """What is left of a window once its rows are unfolded."""
    top, _, bottom, _ = window.pads
    size, stride, dilation = window.size[0], window.strides[0], window.dilations[0]
    return Window((size, 1), (stride, 1), (top, 0, bottom, 0), (dilation, 1))


def _unfold(product: _Product, input_shape: Shape, target: Target) -> Launch:
    layer, groups = product.layer, len(product.filters)
    sharers = layer.shape[2] if target.is_gpu else 1
    group, per_image = items_per_group(target), input_shape[1] * sharers
    arguments = (
        Tensor(layer.inputs[0]),
        product.source,
        window_argument(layer.window, input_shape, layer.shape),
        by_value(groups, input_shape[0] // groups, product.inputs, sharers, layer.padding),
    )
    return Launch(
        simple_program(target),
        "unfold",
        arguments,
        (group,),
        lambda images: (round_up(images * per_image, group),),
    )


def _on_cpu(product: _Product, target: Target) -> Launch:
    groups, outputs, _ = product.filters.shape
    tile, width = tiles.cpu_tile(target, outputs), tiles.cpu_lanes(target)
    panels = weights.cpu_panels(product.filters, tile.vectors * width)
    arguments = (product.source, panels, *_rest(product, tile.vectors * width, width))
    count, per_image = panels.shape[1], product.pixels_per_image
    pixel_bytes = product.inputs * math.prod(product.window.strides)

    def items(images: int) -> tuple[int, ...]:
        blocks = cpu_blocks(target, tile, images * per_image, pixel_bytes, groups * count)
        return count, blocks, groups

    if product.window == Window():
        program = product_program(target, tile, "pointwise_cpu.cl")
        return Launch(program, "byte_pointwise", arguments, (1, 1, 1), items)
    program = product_program(target, tile, "product_cpu.cl")
    padding = np.full(product.window.size[1] * product.inputs, product.layer.padding, np.uint8)
    return Launch(program, "byte_product", (*arguments, padding), (1, 1, 1), items)


def _on_gpu(product: _Product, target: Target, batch_size: int) -> Launch:
    (groups, outputs, _), per_image = product.filters.shape, product.pixels_per_image
    tile = tiles.gpu_tile(target, batch_size * per_image, outputs, groups)
    files: tuple[str, ...]
    if tiles.has_tensor_cores(target):
        files = ("../staged/warps_nvidia.cl", "fragments.cl", "../staged/multiply_warps.cl")
    else:
        files = ("../staged/warps_portable.cl", "multiply_portable.cl")
    program = integer_program(
        target,
        "product.cl",
        "../staged/stages.cl",
        *files,
        "../staged/tile.cl",
        "product_gpu.cl",
        SUM="int",
        **tile.constants,
        WRAPS=wraps(product.layer),
    )
    panels = staged_panels(product.filters, tile)
    rest = _rest(product, tile.channels, lanes(target))
    step, _, width = product.source_shape
    terms = staged_terms(product.window, width, step, product.inputs, tile)
    arguments = (product.source, panels, *rest, terms)
    count = panels.shape[1]

    def items(images: int) -> tuple[int, ...]:
        return ceil_div(images * per_image, tile.pixels) * count * tile.items, groups

    return Launch(program, "byte_product", arguments, (tile.items, 1), items)


def _rest(product: _Product, panel: int, vector: int) -> tuple[Argument, ...]:
    """The arguments that follow the weights in both kernels."""
    layer, (groups, outputs, depth) = product.layer, product.filters.shape
    sizes = (ceil_div(outputs, panel), depth, product.inputs, outputs)
    steps = (product.source_shape[0], layer.shape[0])
    return (
        weights.scales(layer, layer.bias, groups, panel, vector),
        Tensor(layer.inputs[-1]),
        Tensor(layer.output),
        window_argument(product.window, product.source_shape, layer.shape),
        by_value(*sizes, *steps, product.window == Window(), layer.padding),
        rescaling_argument(layer),
    )


def _depthwise(layer: ByteConvolution, input_shape: Shape, target: Target) -> Launch:
    rows, width = Rows.of_pixels(target, layer.shape), lanes(target)
    cells = layer.weights.reshape(layer.groups, -1).T.astype(np.int32)
    bias = layer.bias + layer.padding * cells.sum(axis=0, dtype=np.int32)
    return rows.launch(
        simple_program(target),
        "byte_depthwise",
        Tensor(layer.inputs[0]),
        padded(cells, width).reshape(len(cells), -1, width).swapaxes(0, 1),
        weights.scales(layer, bias, 1, width, width),
        Tensor(layer.inputs[-1]),
        Tensor(layer.output),
        rows.argument,
        window_argument(layer.window, input_shape, layer.shape),
        rescaling_argument(layer),
        by_value(layer.padding),
    )


def is_usual_depthwise(layer: ByteConvolution, target: Target) -> bool:
    """Whether depthwise_3x3_cpu.cl takes this layer."""
    window = layer.window
    slides = window.size == (3, 3) and window.strides[1] <= 2 and window.dilations[1] == 1
    is_plain = isinstance(layer.rescaling, Requantization) and len(layer.inputs) == 1
    return not target.is_gpu and is_depthwise(layer) and slides and is_plain and not wraps(layer)


def _depthwise_3x3(layer: ByteConvolution, input_shape: Shape, target: Target) -> Launch:
    ends = (Tensor(layer.inputs[0]), Tensor(layer.output))
    arguments = (*ends, *depthwise_3x3_arguments(layer, input_shape, target))
    program, lines = quads_program(target, "depthwise_3x3_cpu.cl"), layer.shape[1]
    return Launch(program, "byte_depthwise_3x3", arguments, (1,), lambda images: (images * lines,))


def depthwise_3x3_arguments(
    layer: ByteConvolution, input_shape: Shape, target: Target
) -> tuple[Argument, ...]:
    """Those that follow the tensors."""
    width = tiles.cpu_lanes(target)
    columns = padded(layer.weights[:, 0].swapaxes(1, 2), 4).reshape(1, layer.groups, -1)
    return (
        weights.cpu_panels(columns, 4 * width),
        weights.scales(layer, layer.bias, 1, 4 * width, width),
        window_argument(layer.window, input_shape, layer.shape),
        rescaling_argument(layer),
        by_value(layer.groups),
        np.full(layer.groups * input_shape[2], layer.padding, np.uint8),
    )
