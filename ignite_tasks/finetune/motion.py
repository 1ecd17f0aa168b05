"""Fixed descriptors of the motion in a few frames, which an image backbone cannot see.

Local histograms of optical flow and of its gradients follow Wang et al., "Dense trajectories and
motion boundary descriptors for action recognition" (IJCV 2013). Random features, pooled where the
motion is, take the place of that paper's codebook, so nothing has to be fitted.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ignite_tasks.data.image_views import to_greyscale
from ignite_tasks.finetune.flow import build_pixel_grid, compute_gradients, estimate_flow

RUN_LENGTH = 5  # frames, which give two temporal cells of two flow fields each
FRAME_SIDE, CELL_COUNT = 80, 20  # per side
PATCH_CELLS, PATCH_STRIDE = 3, 2
HISTOGRAM_BINS = 32  # 2 temporal cells x 2 signs x (4 directions + 4 gradients)
POSITION_COUNT, PROJECTION_COUNT, STATISTIC_COUNT = 4, 512, 10
MIN_ENERGY = 1e-3  # below it, motion is noise
MIN_VARIANCE = 3e-3  # of the moving region's coordinates, which range from -1 to 1
TYPICAL_LOG_SPREAD = -1.3


def build_resize_matrix(source_side: int, target_side: int) -> Tensor:
    """Return M, so that M @ image @ M.T is an antialiased resize that ONNX reproduces exactly."""
    identity = torch.eye(source_side)[None, None]
    size = target_side, source_side
    return functional.interpolate(identity, size, mode="bilinear", antialias=True)[0, 0]


def normalize_energy(energy: Tensor) -> Tensor:
    """Return pooling weights that sum to 1 over H x W. Without motion, they are uniform."""
    weights = (energy + MIN_ENERGY).square()
    return weights / weights.sum((-2, -1), keepdim=True)


class MotionDescriptor(nn.Module):
    """Describes runs of RUN_LENGTH frames. It has no trainable parameters.

    Args:
        side: The side of the frames, in pixels.
        is_mirror_invariant: Whether a run and its mirror image get the same description.
    """

    resize: Tensor
    projection: Tensor

    def __init__(self, side: int, is_mirror_invariant: bool) -> None:
        super().__init__()
        self.is_mirror_invariant = is_mirror_invariant
        self.register_buffer("resize", build_resize_matrix(side, FRAME_SIDE), persistent=False)
        shape = HISTOGRAM_BINS * PATCH_CELLS**2 + POSITION_COUNT, PROJECTION_COUNT
        # The same for every seed, so that all runs share their cached features.
        generator = torch.Generator().manual_seed(0)
        self.register_buffer("projection", torch.randn(shape, generator=generator))

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return the descriptions, B x R x D, and the motion energy, B x R x cells x cells.

        Args:
            frames: B x 3 x R x RUN_LENGTH x H x W, from 0 to 255: R runs from each of B videos.
        """
        grey = self.resize @ to_greyscale(frames)[:, 0] @ self.resize.T / 255
        shape = -1, 1, FRAME_SIDE, FRAME_SIDE
        flow = estimate_flow(grey[:, :, :-1].reshape(shape), grey[:, :, 1:].reshape(shape))
        samples = flow[..., 1::3, 1::3].flatten(2).sort(2).values
        camera = samples[..., samples.shape[2] // 2]  # the median
        flow = flow - camera[..., None, None]
        flow = flow / (flow.square().sum(1, keepdim=True) + 0.01) ** 0.25
        energy = functional.avg_pool2d(flow.square().sum(1, keepdim=True), 2)
        energy = energy.reshape(-1, grey.shape[1], RUN_LENGTH - 1, CELL_COUNT, CELL_COUNT).mean(2)
        features, region = self._encode_flow(flow, energy)
        camera = (camera.sign() * camera.abs().sqrt()).reshape(-1, RUN_LENGTH - 1, 2)
        if self.is_mirror_invariant:
            mirrored = torch.cat([-flow[:, :1], flow[:, 1:]], 1).flip(3)
            features = (features + self._encode_flow(mirrored, energy.flip(3))[0]) / 2
            region = torch.cat([region[:, :1].abs(), region[:, 1:]], 1)
        drift = camera.mean(1).abs() if self.is_mirror_invariant else camera.mean(1)
        levels = torch.stack([energy.mean((2, 3)), energy.amax((2, 3))], 2).flatten(0, 1)
        statistics = [region, (levels + MIN_ENERGY).log(), drift, compute_deviation(camera)]
        descriptions = torch.cat([(features + 1e-6).sqrt(), *statistics], 1)
        return descriptions.unflatten(0, (-1, grey.shape[1])), energy

    def _encode_flow(self, flow: Tensor, energy: Tensor) -> tuple[Tensor, Tensor]:
        """Return each run's pooled random features, and the center and log spread of its motion."""
        grid = build_pixel_grid(energy)
        weights = normalize_energy(energy) + normalize_energy(energy.mean(1, keepdim=True))
        weights = weights.flatten(0, 1)[:, None] / 2
        center = (weights * grid).sum((2, 3))
        spread = ((weights * grid.square()).sum((2, 3)) - center.square() + MIN_VARIANCE).sqrt()
        patch_grid = grid[:, ::PATCH_STRIDE, ::PATCH_STRIDE].flatten(1).T
        offsets = ((patch_grid - center[:, None]) / spread[:, None]).clamp(-2, 2) / 4
        sizes = ((spread.log() - TYPICAL_LOG_SPREAD) / 2)[:, None].expand_as(offsets)

        window: dict[str, Any] = {"stride": PATCH_STRIDE, "padding": PATCH_CELLS // 2}
        window["kernel_size"] = PATCH_CELLS
        patches = functional.unfold(_compute_histograms(flow), **window).transpose(1, 2)
        patches = functional.normalize(patches - patches.mean(2, keepdim=True), dim=2, eps=1e-3)
        local = torch.cat([patches, offsets[..., :1].abs(), offsets[..., 1:], sizes], 2)
        responses = functional.normalize(local, dim=2) @ self.projection
        shares = functional.avg_pool2d(energy.flatten(0, 1)[:, None], **window).flatten(2)
        shares = shares / (shares.sum(2, keepdim=True) + MIN_ENERGY)
        features = torch.cat([shares @ (responses - 1).relu(), shares @ (-responses - 1).relu()], 2)
        return features[:, 0], torch.cat([center, spread.log()], 1)


def _compute_histograms(flow: Tensor) -> Tensor:
    """Return runs x HISTOGRAM_BINS x cells x cells, from the flow fields of all runs."""
    horizontal, vertical = flow.chunk(2, 1)
    diagonals = (horizontal + vertical) * 0.5**0.5, (horizontal - vertical) * 0.5**0.5
    components = torch.cat([flow, *diagonals, *(2 * part for part in compute_gradients(flow))], 1)
    cells = functional.avg_pool2d(torch.cat([components.relu(), (-components).relu()], 1), 2)
    cells = cells.unflatten(0, (-1, 2)).mean(1)
    return (cells.reshape(-1, HISTOGRAM_BINS, CELL_COUNT, CELL_COUNT) + 1e-6).sqrt()


def compute_deviation(values: Tensor) -> Tensor:
    """The standard deviation along dimension 1, with a finite gradient at 0."""
    return ((values - values.mean(1, keepdim=True)).square().mean(1) + 1e-8).sqrt()
