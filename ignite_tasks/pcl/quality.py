"""myPCL's quality term. It depends only on the pixels, so it has no gradient and is only logged."""

import torch
from torch import Tensor

from ignite_tasks.data.image_views import apply_blur

WINDOW_RADIUS, WINDOW_SIGMA = 5, 1.5
C1, C2 = 0.01**2, 0.03**2


def compute_ssim(first: Tensor, second: Tensor) -> Tensor:
    """Return the SSIM of each pair of images in [0, 1], over unpadded 11 x 11 Gaussian windows."""
    radius = min(WINDOW_RADIUS, (min(first.shape[2:]) - 1) // 2)
    sigmas = first.new_full((len(first),), WINDOW_SIGMA)

    def compute_local_mean(images: Tensor) -> Tensor:
        return apply_blur(images, sigmas, radius)[..., radius:-radius, radius:-radius]

    first_mean, second_mean = compute_local_mean(first), compute_local_mean(second)
    covariance = compute_local_mean(first * second) - first_mean * second_mean
    variances = compute_local_mean(first**2 + second**2) - first_mean**2 - second_mean**2
    numerator = (2 * first_mean * second_mean + C1) * (2 * covariance + C2)
    denominator = (first_mean**2 + second_mean**2 + C1) * (variances + C2)
    return (numerator / denominator).mean((1, 2, 3))


def compute_quality_term(queries: Tensor, keys: Tensor) -> Tensor:
    """Compare each key view with the query view of another, randomly chosen image."""
    count, device = len(keys), keys.device
    shifts = torch.randint(1, max(2, count), (count,), device=device)
    others = queries[(torch.arange(count, device=device) + shifts) % count]
    psnr = -10 * (keys - others).square().mean((1, 2, 3)).log10()
    return (((50 - psnr) / 20).clamp(0, 1) + 1 - compute_ssim(keys, others)).mean()
