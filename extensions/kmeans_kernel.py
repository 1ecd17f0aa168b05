"""Nearest centroids in one Triton kernel, which never writes the score matrix to memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

ROWS, COLUMNS = 128, 64  # points and centroids in a tile


@triton.jit
def _find_nearest_kernel(  # type: ignore[no-untyped-def]
    points,
    centroids,
    offsets,
    result,
    centroid_count,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    features = tl.arange(0, WIDTH)
    point_tile = tl.load(points + rows[:, None] * WIDTH + features[None, :])
    best_score = tl.full((ROWS,), float("-inf"), tl.float32)
    best_index = tl.zeros((ROWS,), tl.int32)
    for start in range(0, centroid_count, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        centroid_tile = tl.load(centroids + columns[None, :] * WIDTH + features[:, None])
        scores = tl.dot(point_tile, centroid_tile) + tl.load(offsets + columns)[None, :]
        tile_best, index = tl.max(scores, axis=1, return_indices=True)
        best_index = tl.where(tile_best > best_score, start + index, best_index)
        best_score = tl.maximum(tile_best, best_score)
    tl.store(result + rows, best_index)


def find_nearest_with_triton(points: Tensor, centroids: Tensor) -> Tensor:
    """Return each point's nearest centroid, from float16 products accumulated in float32."""
    width = max(16, triton.next_power_of_2(points.shape[1]))
    scale = points.abs().amax().clamp_min(1e-30)  # keeps any data within float16's range

    def pad_to_tiles(values: Tensor, multiple: int) -> Tensor:
        padding = 0, width - values.shape[1], 0, -len(values) % multiple
        return functional.pad((values / scale).half(), padding).contiguous()

    padded_points, padded_centroids = pad_to_tiles(points, ROWS), pad_to_tiles(centroids, COLUMNS)
    offsets = -0.5 * padded_centroids.float().square().sum(1)
    offsets[len(centroids) :] = -torch.inf
    result = torch.empty(len(padded_points), dtype=torch.int32, device=points.device)
    launch = _find_nearest_kernel[(len(padded_points) // ROWS,)]
    launch(
        padded_points,
        padded_centroids,
        offsets,
        result,
        len(padded_centroids),
        width,
        ROWS,
        COLUMNS,
        num_stages=2,
    )
    return result[: len(points)].long()
