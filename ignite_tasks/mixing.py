"""Mixup and CutMix. Every random number is drawn on the device, so an update can be captured."""

import torch
from torch import Tensor

from ignite_tasks.core.errors import UserError


def mix_batch(inputs: Tensor, mixup: float, cutmix: float) -> tuple[Tensor, Tensor]:
    """Mix each sample with the one before it.

    Args:
        inputs: A batch. For CutMix, its last two dimensions are the height and the width.
        mixup: The parameter of Mixup's Beta distribution, or 0.
        cutmix: The same for CutMix. With both, each is used for half of the batches.

    Returns:
        The mixed batch, and the fraction of each sample that is still its own.
    """
    if inputs.dtype == torch.uint8:
        inputs = inputs.float()
    if not inputs.is_floating_point() or cutmix and inputs.ndim < 4:
        raise UserError(
            "Classifier: mixup needs float or uint8 inputs, and cutmix needs images or clips, got "
            f"{inputs.dtype} of shape {list(inputs.shape)}."
        )
    weights = _sample_beta(mixup, inputs.device) if mixup else None
    if cutmix:
        mask = _sample_box_mask(inputs, _sample_beta(cutmix, inputs.device))
        uses_box = torch.rand((), device=inputs.device) < 0.5
        weights = mask if weights is None else torch.where(uses_box, mask, weights)
    assert weights is not None
    return torch.lerp(inputs.roll(1, 0), inputs, weights.to(inputs.dtype)), weights.mean()


def _sample_beta(alpha: float, device: torch.device) -> Tensor:
    concentration = torch.full((), float(alpha), device=device)
    # Validating the arguments would synchronize with the device.
    return torch.distributions.Beta(concentration, concentration, validate_args=False).sample()


def _sample_box_mask(inputs: Tensor, kept_fraction: Tensor) -> Tensor:
    """Return H x W ones, with zeros in a random box that the image's border may cut off."""
    half_side, is_inside = (1 - kept_fraction).sqrt() / 2, []
    for length in inputs.shape[-2:]:
        centers = (torch.arange(length, device=inputs.device) + 0.5) / length
        is_inside.append((centers - torch.rand((), device=inputs.device)).abs() < half_side)
    return 1 - (is_inside[0][:, None] & is_inside[1]).float()
