"""Triton kernels for conv(relu(bn(x))) with a k x 1 x 1 kernel.

Activations are contiguous rows x channels matrices, with rows ordered by clip, frame and pixel.
`normalization` is 3 x channels in float32: the mean, the scale and the bias, so that
bn(x) = (x - mean) * scale + bias. Subtracting the mean first keeps the precision when it is large.

Tile sizes depend only on the shapes, and no kernel uses atomics, so results are reproducible.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _load_vector(table, index, channels, CHANNELS: tl.constexpr):
    """Load part of row `index` of a table of per-channel values, shaped to broadcast over rows."""
    return tl.load(table + index * CHANNELS + channels)[None, :]


@triton.jit
def _load_tile(matrix, rows, is_valid, channels, CHANNELS: tl.constexpr):
    offsets = rows.to(tl.int64)[:, None] * CHANNELS + channels[None, :]
    return tl.load(matrix + offsets, mask=is_valid[:, None], other=0.0)


@triton.jit
def _store_tile(matrix, tile, rows, is_valid, channels, CHANNELS: tl.constexpr):
    offsets = rows.to(tl.int64)[:, None] * CHANNELS + channels[None, :]
    tl.store(matrix + offsets, tile.to(matrix.dtype.element_ty), mask=is_valid[:, None])


@triton.jit
def _store_pair(table, tile_index, first, second, channels, CHANNELS: tl.constexpr):
    """Store two per-channel reductions of a row tile in a tiles x 2 x channels table."""
    start = table + tile_index.to(tl.int64) * 2 * CHANNELS + channels
    tl.store(start, first)
    tl.store(start + CHANNELS, second)


@triton.jit
def _shift_rows(rows, is_valid, frame_offset, FRAMES: tl.constexpr, PIXELS: tl.constexpr):
    """Return the rows `frame_offset` frames later, and whether each is inside its clip."""
    frame = rows // PIXELS % FRAMES + frame_offset
    return rows + frame_offset * PIXELS, is_valid & (frame >= 0) & (frame < FRAMES)


@triton.jit
def _normalize_tile(tile, normalization, channels, CHANNELS: tl.constexpr):
    """Return x - mean and bn(x), in float32."""
    centered = tile.to(tl.float32) - _load_vector(normalization, 0, channels, CHANNELS)
    scaled = centered * _load_vector(normalization, 1, channels, CHANNELS)
    return centered, scaled + _load_vector(normalization, 2, channels, CHANNELS)


@triton.jit
def _load_activations(x, normalization, rows, is_valid, channels, CHANNELS: tl.constexpr):
    """Return relu(bn(x)) in the dtype of x. Invalid rows are the convolution's zero padding."""
    tile = _load_tile(x, rows, is_valid, channels, CHANNELS)
    _, normalized = _normalize_tile(tile, normalization, channels, CHANNELS)
    # The comparison is false for NaN, which therefore propagates as it does through torch.relu.
    return tl.where((normalized <= 0) | ~is_valid[:, None], 0.0, normalized).to(tile.dtype)


@triton.jit
def forward_kernel(
    x,
    normalization,
    weight,
    residual,
    y,
    tile_moments,
    row_count,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    FRAMES: tl.constexpr,
    PIXELS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROW_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
):
    """Store y = conv(relu(bn(x))) + residual. `weight` is taps x inputs x outputs.

    `tile_moments` receives each row tile's mean of y, and its sum of squared deviations from that
    mean. `residual` and `tile_moments` may be None.
    """
    tile_index = tl.program_id(0) // (OUTPUTS // OUTPUT_TILE)
    rows = tile_index * ROW_TILE + tl.arange(0, ROW_TILE)
    outputs = tl.program_id(0) % (OUTPUTS // OUTPUT_TILE) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    is_valid = rows < row_count

    result = tl.zeros((ROW_TILE, OUTPUT_TILE), tl.float32)
    for start in range(0, TAPS * INPUTS, INPUT_TILE):
        inputs = start % INPUTS + tl.arange(0, INPUT_TILE)
        sources, is_inside = _shift_rows(
            rows, is_valid, start // INPUTS - TAPS // 2, FRAMES, PIXELS
        )
        activations = _load_activations(x, normalization, sources, is_inside, inputs, INPUTS)
        weight_rows = start + tl.arange(0, INPUT_TILE)
        weight_tile = tl.load(weight + weight_rows[:, None] * OUTPUTS + outputs[None, :])
        result = tl.dot(activations, weight_tile, result, input_precision=PRECISION)
    if residual is not None:
        result += _load_tile(residual, rows, is_valid, outputs, OUTPUTS).to(tl.float32)
    _store_tile(y, result, rows, is_valid, outputs, OUTPUTS)

    if tile_moments is not None:
        stored = result.to(y.dtype.element_ty).to(tl.float32)  # invalid rows are 0
        mean = tl.sum(stored, 0) / tl.minimum(row_count - tile_index * ROW_TILE, ROW_TILE)
        deviations = tl.where(is_valid[:, None], stored - mean[None, :], 0.0)
        squares = tl.sum(deviations * deviations, 0)
        _store_pair(tile_moments, tile_index, mean, squares, outputs, OUTPUTS)


@triton.jit
def input_gradient_kernel(
    x,
    normalization,
    weight,
    y_gradient,
    correction,
    skip_gradient,
    x_gradient,
    tile_sums,
    row_count,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    FRAMES: tl.constexpr,
    PIXELS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROW_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
):
    """Compute g, the gradient of bn(x). `weight` is taps x outputs x inputs.

    `tile_sums` receives each row tile's sums of g and of g * (x - mean). `x_gradient` receives
    g * scale + correction[0] + correction[1] * (x - mean) + skip_gradient. Each of `correction`,
    `skip_gradient`, `x_gradient` and `tile_sums` may be None.
    """
    tile_index = tl.program_id(0) // (INPUTS // INPUT_TILE)
    rows = tile_index * ROW_TILE + tl.arange(0, ROW_TILE)
    inputs = tl.program_id(0) % (INPUTS // INPUT_TILE) * INPUT_TILE + tl.arange(0, INPUT_TILE)
    is_valid = rows < row_count

    gradient = tl.zeros((ROW_TILE, INPUT_TILE), tl.float32)
    for start in range(0, TAPS * OUTPUTS, OUTPUT_TILE):
        outputs = start % OUTPUTS + tl.arange(0, OUTPUT_TILE)
        sources, is_inside = _shift_rows(
            rows, is_valid, TAPS // 2 - start // OUTPUTS, FRAMES, PIXELS
        )
        y_tile = _load_tile(y_gradient, sources, is_inside, outputs, OUTPUTS)
        weight_rows = start + tl.arange(0, OUTPUT_TILE)
        weight_tile = tl.load(weight + weight_rows[:, None] * INPUTS + inputs[None, :])
        gradient = tl.dot(y_tile, weight_tile, gradient, input_precision=PRECISION)
    x_tile = _load_tile(x, rows, is_valid, inputs, INPUTS)
    centered, normalized = _normalize_tile(x_tile, normalization, inputs, INPUTS)
    gradient = tl.where(normalized <= 0, 0.0, gradient)

    if tile_sums is not None:
        products = tl.sum(gradient * centered, 0)
        _store_pair(tile_sums, tile_index, tl.sum(gradient, 0), products, inputs, INPUTS)
    if x_gradient is not None:
        gradient *= _load_vector(normalization, 1, inputs, INPUTS)
        if correction is not None:
            gradient += _load_vector(correction, 0, inputs, INPUTS)
            gradient += _load_vector(correction, 1, inputs, INPUTS) * centered
        if skip_gradient is not None:
            gradient += _load_tile(skip_gradient, rows, is_valid, inputs, INPUTS).to(tl.float32)
        _store_tile(x_gradient, gradient, rows, is_valid, inputs, INPUTS)


@triton.jit
def weight_gradient_kernel(
    x,
    normalization,
    y_gradient,
    partial_gradients,
    row_count,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    FRAMES: tl.constexpr,
    PIXELS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROW_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
):
    """Store the weight's gradient over each split of the rows, as splits x taps x inputs x outputs.

    Axis 0 of the grid is the weight tile, and axis 1 is the split.
    """
    start = tl.program_id(0) // (OUTPUTS // OUTPUT_TILE) * INPUT_TILE
    inputs = start % INPUTS + tl.arange(0, INPUT_TILE)
    outputs = tl.program_id(0) % (OUTPUTS // OUTPUT_TILE) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    split = tl.program_id(1)

    gradient = tl.zeros((INPUT_TILE, OUTPUT_TILE), tl.float32)
    for first_row in range(split * ROW_TILE, row_count, tl.num_programs(1) * ROW_TILE):
        rows = first_row + tl.arange(0, ROW_TILE)
        sources, is_inside = _shift_rows(
            rows, rows < row_count, start // INPUTS - TAPS // 2, FRAMES, PIXELS
        )
        activations = _load_activations(x, normalization, sources, is_inside, inputs, INPUTS)
        y_tile = _load_tile(y_gradient, rows, is_inside, outputs, OUTPUTS)
        gradient = tl.dot(tl.trans(activations), y_tile, gradient, input_precision=PRECISION)
    weight_rows = split * TAPS * INPUTS + start + tl.arange(0, INPUT_TILE)
    tl.store(partial_gradients + weight_rows[:, None] * OUTPUTS + outputs[None, :], gradient)
