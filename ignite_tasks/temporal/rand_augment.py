"""RandAugment (Cubuk et al., 2020) for clips: all frames get the same operations."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

from ignite_tasks.core.errors import UserError

MAX_LEVEL = 10
FILL = (128, 128, 128)


class OperationParameters(NamedTuple):
    strength: float  # 0 to 1
    sign: int
    resample: Image.Resampling

    @property
    def signed_strength(self) -> float:
        return self.sign * self.strength


Operation = Callable[[Image.Image, OperationParameters], Image.Image]


def _rotate_image(image: Image.Image, parameters: OperationParameters) -> Image.Image:
    return image.rotate(30 * parameters.signed_strength, parameters.resample, fillcolor=FILL)


def _posterize_image(image: Image.Image, parameters: OperationParameters) -> Image.Image:
    bits = max(1, 4 - int(4 * parameters.strength))  # 0 bits would give a black image
    return ImageOps.posterize(image, bits)


def _solarize_image(image: Image.Image, parameters: OperationParameters) -> Image.Image:
    return ImageOps.solarize(image, 256 - int(256 * parameters.strength))


def _add_shadow_offset(image: Image.Image, parameters: OperationParameters) -> Image.Image:
    return image.point(
        [value + int(110 * parameters.strength) * (value < 128) for value in range(256)] * 3
    )


def _build_enhancement(enhancer: Any) -> Operation:
    return lambda image, parameters: enhancer(image).enhance(1 + 0.9 * parameters.signed_strength)


def _build_affine_operation(
    shear: tuple[float, float] = (0, 0), shift: tuple[float, float] = (0, 0)
) -> Operation:
    def transform_image(image: Image.Image, parameters: OperationParameters) -> Image.Image:
        shear_x, shear_y, shift_x, shift_y = (
            limit * parameters.signed_strength for limit in (*shear, *shift)
        )
        matrix = 1, shear_x, shift_x * image.width, shear_y, 1, shift_y * image.height
        return image.transform(
            image.size, Image.Transform.AFFINE, matrix, parameters.resample, fillcolor=FILL
        )

    return transform_image


OPERATIONS: dict[str, Operation] = {
    "auto_contrast": lambda image, parameters: ImageOps.autocontrast(image),
    "equalize": lambda image, parameters: ImageOps.equalize(image),
    "invert": lambda image, parameters: ImageOps.invert(image),
    "rotate": _rotate_image,
    "posterize": _posterize_image,
    "solarize": _solarize_image,
    "solarize_add": _add_shadow_offset,
    "colour": _build_enhancement(ImageEnhance.Color),
    "contrast": _build_enhancement(ImageEnhance.Contrast),
    "brightness": _build_enhancement(ImageEnhance.Brightness),
    "sharpness": _build_enhancement(ImageEnhance.Sharpness),
    "shear_x": _build_affine_operation(shear=(0.3, 0)),
    "shear_y": _build_affine_operation(shear=(0, 0.3)),
    "translate_x": _build_affine_operation(shift=(0.45, 0)),
    "translate_y": _build_affine_operation(shift=(0, 0.45)),
}


@dataclass(frozen=True)
class RandAugment:
    """Applies randomly chosen image operations to all frames of a clip.

    Args:
        probability: The probability that a clip is augmented.
        count: The number of operations applied to an augmented clip.
        level: The mean magnitude. Sampled magnitudes are clamped to [0, 10].
        noise: The standard deviation of the magnitude.
    """

    probability: float = 0.5
    count: int = 2
    level: float = 20.0
    noise: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.probability <= 1:
            raise UserError(
                f"RandAugment: probability must be in [0, 1], got probability={self.probability}."
            )

    def sample_operations(self, rng: random.Random) -> list[tuple[str, OperationParameters]]:
        if rng.random() >= self.probability:
            return []
        sign, steps = rng.choice((-1, 1)), []
        for name in rng.choices(list(OPERATIONS), k=self.count):
            level = min(max(rng.gauss(self.level, self.noise), 0), MAX_LEVEL)
            resample = rng.choice((Image.Resampling.BILINEAR, Image.Resampling.BICUBIC))
            steps.append((name, OperationParameters(level / MAX_LEVEL, sign, resample)))
        return steps

    def __call__(self, frames: Tensor, rng: random.Random) -> Tensor:
        """Augment uint8 RGB `frames` of T x H x W x 3, with random numbers from `rng`."""
        steps = self.sample_operations(rng)
        if not steps:
            return frames
        images = [Image.fromarray(frame) for frame in frames.numpy()]
        for name, parameters in steps:
            images = [OPERATIONS[name](image, parameters) for image in images]
        return torch.from_numpy(np.stack([np.asarray(image) for image in images]))
