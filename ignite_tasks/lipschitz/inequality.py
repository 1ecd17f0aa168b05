"""Radii from sampled gradients, which locate the gap between a certificate and an attack."""

import torch
from torch import Tensor
from torch.nn import functional

from ignite_tasks.lipschitz.attacks import Network, compute_jacobian
from ignite_tasks.lipschitz.certificate import compute_radius

DIRECTION_COUNT = 100


def sample_points_around(image: Tensor, count: int) -> Tensor:
    """Sample `count` points uniformly from the unit sphere around one image."""
    noise = torch.randn(count, image.numel(), dtype=image.dtype, device=image.device)
    return image + functional.normalize(noise).view(count, *image.shape)


def sample_gradient_norms(
    network: Network, images: Tensor, direction_count: int = DIRECTION_COUNT
) -> Tensor:
    """Return, per image and class pair, the largest gradient norm of their logit difference."""
    gradient_norms = []
    for image in images:
        gradients = compute_jacobian(network, sample_points_around(image, direction_count))[
            1
        ].double()
        distances = torch.cdist(gradients, gradients, compute_mode="use_mm_for_euclid_dist")
        gradient_norms.append(distances.amax(0))
    return torch.stack(gradient_norms)


def estimate_radii(logits: Tensor, labels: Tensor, gradient_norms: Tensor) -> tuple[Tensor, Tensor]:
    """Return columns B and C, from the largest norms over all images and those of each image."""
    global_norms, local_norms = (
        gradient_norms.amax(0)[labels],
        gradient_norms[torch.arange(len(labels)), labels],
    )
    return compute_radius(logits, labels, global_norms), compute_radius(logits, labels, local_norms)
