"""Augmentation of whole batches, B x C x H x W in [0, 1], with random parameters per image.

No function synchronizes the device or samples on the host, so all can be compiled and captured.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ignite_tasks.core.errors import check_choice

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LUMA = (0.299, 0.587, 0.114)
ASPECTS = (3 / 4, 4 / 3)
BLUR_RADIUS = 6  # three times the largest sigma

View = Callable[[Tensor], Tensor]


def to_unit(pixels: Tensor) -> Tensor:
    """Convert B x H x W x C uint8 pixels to channels-last B x C x H x W floats in [0, 1]."""
    return pixels.permute(0, 3, 1, 2) / 255


def normalize_pixels(images: Tensor) -> Tensor:
    result = (images - _build_channel_constants(MEAN, images)) / _build_channel_constants(
        STD, images
    )
    return result.contiguous(memory_format=torch.channels_last)


def denormalize_pixels(images: Tensor) -> Tensor:
    return images * _build_channel_constants(STD, images) + _build_channel_constants(MEAN, images)


def _build_channel_constants(values: Sequence[float], images: Tensor) -> Tensor:
    """Return C x 1 x 1 values, filled on the device because a CUDA graph cannot copy from host."""
    used = values[: images.shape[1]]
    return torch.stack([images.new_full((1, 1), value) for value in used])


def _sample_uniform(images: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    return low + (high - low) * torch.rand(len(images), 1, 1, 1, device=images.device)


def apply_with_probability(probability: float, transformed: Tensor, images: Tensor) -> Tensor:
    """Select `transformed` instead of `images` with `probability`, independently per image."""
    return torch.where(_sample_uniform(images) < probability, transformed, images)


def to_greyscale(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    return LUMA[0] * images[:, :1] + LUMA[1] * images[:, 1:2] + LUMA[2] * images[:, 2:]


def flip_randomly(images: Tensor) -> Tensor:
    return apply_with_probability(0.5, images.flip(3), images)


def shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate each image's hue by `turns`, B x 1 x 1 x 1, in fractions of the colour circle."""
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    green_or_blue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue_sectors = torch.where(value == red, green - blue, green_or_blue) / chroma.clamp_min(1e-8)
    position = (hue_sectors + 6 * turns + _build_channel_constants((5, 3, 1), images)) % 6
    return value - chroma * position.minimum(4 - position).clamp(0, 1)


def adjust_colours(images: Tensor, amounts: Tensor, order: Tensor) -> Tensor:
    """Adjust brightness, contrast, saturation and hue.

    Args:
        images: B x C x H x W, in [0, 1].
        amounts: B x 4: the brightness, contrast and saturation factors, and the hue shift.
        order: B x 4: for each image, the column indices of `amounts` in order of application.
    """
    operations = order[:, :, None, None, None]
    factors = amounts.gather(1, order)[:, :, None, None, None]
    after_hue = (operations == 3).cumsum(1) > 0

    def apply_blend(images: Tensor, position: int, active: Tensor) -> Tensor:
        """Blend with black (brightness), the mean luma (contrast) or the luma (saturation)."""
        operation, factor, luma = (
            operations[:, position],
            factors[:, position].where(active, 1.0),
            to_greyscale(images),
        )
        target = luma * (operation == 2) + luma.mean((2, 3), keepdim=True) * (operation == 1)
        return (images * factor + target * (1 - factor)).clamp(0, 1)

    for position in range(3):
        images = apply_blend(images, position, ~after_hue[:, position])
    images = shift_hue(images, amounts[:, 3, None, None, None])
    for position in range(1, 4):
        images = apply_blend(images, position, after_hue[:, position - 1])
    return images


def apply_colour_jitter(images: Tensor, strength: float, hue: float) -> Tensor:
    """Apply torchvision's ColorJitter(strength, strength, strength, hue)."""
    draws = torch.rand(2, len(images), 4, device=images.device) * 2 - 1
    amounts = torch.cat([1 + strength * draws[0, :, :3], hue * draws[0, :, 3:]], dim=1)
    return adjust_colours(images, amounts, draws[1].argsort(1))


def apply_blur(images: Tensor, sigmas: Tensor, radius: int = BLUR_RADIUS) -> Tensor:
    """Apply a Gaussian blur with one sigma per image, replicating the border pixels."""
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernels = (-0.5 * (offsets / sigmas.view(-1, 1)) ** 2).softmax(1)
    kernels = kernels.repeat_interleave(images.shape[1], dim=0)
    planes = functional.pad(images, (radius,) * 4, "replicate").flatten(0, 1)[None]
    for kernel in (kernels[:, None, None, :], kernels[:, None, :, None]):
        planes = functional.conv2d(planes, kernel, groups=len(kernels))
    return planes.reshape(images.shape)


def _apply_affine(images: Tensor, matrix: Sequence[Tensor], mode: str, padding: str) -> Tensor:
    affine = torch.stack(list(matrix), dim=-1).view(-1, 2, 3)
    grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, mode, padding, align_corners=False)


def rotate(images: Tensor, degrees: Tensor) -> Tensor:
    """Rotate square images anticlockwise, and fill the corners with black."""
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    zero = torch.zeros_like(cos)
    return _apply_affine(images, [cos, -sin, zero, sin, cos, zero], "nearest", "zeros")


def crop_resized_randomly(images: Tensor, min_area: float) -> Tensor:
    """Crop square images randomly, and resize the crops to the size of the input."""
    area, aspect = (
        _sample_uniform(images, min_area),
        _sample_uniform(images, *map(math.log, ASPECTS)).exp(),
    )
    width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
    x, y = (1 - width) * _sample_uniform(images, -1), (1 - height) * _sample_uniform(images, -1)
    zero = torch.zeros_like(x)
    return _apply_affine(images, [width, zero, x, zero, height, y], "bilinear", "border")


def augment_v1(images: Tensor) -> Tensor:
    return flip_randomly(
        apply_colour_jitter(apply_with_probability(0.2, to_greyscale(images), images), 0.4, hue=0.4)
    )


def augment_v2(images: Tensor) -> Tensor:
    images = apply_with_probability(0.8, apply_colour_jitter(images, 0.4, hue=0.1), images)
    images = apply_with_probability(0.2, to_greyscale(images), images)
    return flip_randomly(
        apply_with_probability(0.5, apply_blur(images, _sample_uniform(images, 0.1, 2.0)), images)
    )


def rotate_randomly(images: Tensor) -> Tensor:
    return rotate(images, _sample_uniform(images, -90, 90))


VIEWS: dict[str, View] = {"v1": augment_v1, "v2": augment_v2, "rotate": rotate_randomly}


def resolve_view(view: str | View) -> View:
    """Look up a name in VIEWS. A function is returned unchanged."""
    return view if callable(view) else VIEWS[check_choice("views", view, VIEWS)]
