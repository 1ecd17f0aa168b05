"""Dense optical flow in plain tensor operations, so that it runs on any device and in ONNX."""

import torch
from torch import Tensor
from torch.nn import functional

PYRAMID_LEVELS = 3
WINDOW_RADIUS = 2
REGULARIZATION = 1e-4  # pulls the flow towards its coarser estimate where there is no texture


def compute_gradients(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the central differences of N x C x H x W along x and along y."""
    padded = functional.pad(images, (1, 1, 1, 1), mode="replicate")
    along_x = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    return along_x / 2, (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]) / 2


def estimate_flow(first: Tensor, second: Tensor) -> Tensor:
    """Pyramidal Lucas-Kanade, with one step per level.

    Args:
        first: Greyscale frames in [0, 1], N x 1 x H x W. The sides are multiples of 8.
        second: The frames that follow them.

    Returns:
        The motion along x and y in pixels of the input, at half its size: N x 2 x H/2 x W/2.
    """
    pyramid = [torch.cat([first, second], 1)]
    for _ in range(PYRAMID_LEVELS - 1):
        pyramid.append(functional.avg_pool2d(pyramid[-1], 2))
    flow = None
    for level in reversed(pyramid):
        source, target = level.chunk(2, 1)
        if flow is not None:
            flow = 2 * functional.interpolate(flow, scale_factor=2.0, mode="bilinear")
            dense = functional.interpolate(flow, scale_factor=2.0, mode="bilinear")
            target = _warp_images(target, dense)
        step = _solve_step(source, target)
        flow = step if flow is None else flow + step
    assert flow is not None
    return flow


def _solve_step(source: Tensor, target: Tensor) -> Tensor:
    dx, dy = compute_gradients((source + target) / 2)
    dt = target - source
    products = functional.avg_pool2d(torch.cat([dx * dx, dx * dy, dy * dy, dx * dt, dy * dt], 1), 2)
    window = products.new_full((5, 1, 3, 3), 1 / 9)
    xx, xy, yy, xt, yt = functional.conv2d(products, window, padding=1, groups=5).chunk(5, 1)
    xx, yy = xx + REGULARIZATION, yy + REGULARIZATION
    step = torch.cat([xy * yt - yy * xt, xy * xt - xx * yt], 1) / (xx * yy - xy * xy)
    return step.clamp(-WINDOW_RADIUS, WINDOW_RADIUS)


def build_pixel_grid(images: Tensor) -> Tensor:
    """Return the x and y of each pixel's center, 2 x H x W, from -1 to 1."""
    y, x = (
        (2 * torch.arange(side, device=images.device, dtype=images.dtype) + 1) / side - 1
        for side in images.shape[-2:]
    )
    return torch.stack(torch.meshgrid(x, y, indexing="xy"))


def _warp_images(images: Tensor, flow: Tensor) -> Tensor:
    grid = build_pixel_grid(images) + 2 * flow / images.shape[-1]
    return functional.grid_sample(
        images, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False
    )
