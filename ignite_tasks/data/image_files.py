"""Finding, decoding and cropping image files. Pixels are uint8, H x W x 3."""

import math
import os
import random
import struct
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from ignite_tasks.core.errors import BadSample
from ignite_tasks.data.files import walk_directory
from ignite_tasks.data.image_views import ASPECTS

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif"),
    *(".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm"),
)
UNSUPPORTED_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".jxl", ".jxr", ".jpe", ".jp2", ".j2k", ".jpx", ".jpf", ".mpo"),
    *(".apng", ".dib", ".ico", ".pbm", ".pnm", ".pam", ".pfm", ".pcx", ".tga", ".qoi", ".dds"),
    *(".psd", ".xcf", ".svg", ".eps", ".exr", ".hdr", ".dcm", ".fits", ".raw", ".dng", ".arw"),
    *(".cr2", ".cr3", ".crw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw"),
)
MAX_CROP_ATTEMPTS = 10
MAX_RESIZED_ASPECT = 8  # a longer image is cropped before it is resized
MIN_WHITE_LEVEL = 17  # of 255; 12-bit data in a 16-bit file stays below it
EXIF_ORIENTATION, TIFF_BITS, TIFF_SAMPLE_FORMAT = 0x0112, 258, 339
ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def list_images(directory: Path, unsupported: list[str] | None = None) -> list[str]:
    """Return the images at any depth, sorted by name. A linked directory counts once.

    Args:
        directory: The root of the search.
        unsupported: Receives the paths of images in formats that cannot be read.
    """
    images_by_directory: dict[str, list[str]] = {}
    for prefix, names in walk_directory(directory):
        parent = os.path.join(directory, prefix)
        images = [parent + name for name in names if name.lower().endswith(SUFFIXES)]
        images_by_directory.setdefault(os.path.realpath(parent), images)
        if unsupported is not None and len(images) < len(names):
            unsupported += [parent + n for n in names if n.lower().endswith(UNSUPPORTED_SUFFIXES)]
    return [path for images in images_by_directory.values() for path in images]


def open_image(
    path: str | Path, min_side: int | None = None, backdrop: str = "white"
) -> Image.Image:
    """Return the upright RGB image, or raise BadSample.

    Args:
        path: The image file.
        min_side: Lets a large JPEG decode at a reduced scale whose sides are at least this long.
        backdrop: The color behind transparent pixels.
    """
    try:
        with Image.open(path) as image:
            if min_side:
                image.draft(None, (min_side, min_side))
            image.load()  # applies and removes a TIFF's orientation
            transposition = ORIENTATIONS.get(_read_orientation(image))
            rgb = _convert_to_rgb(image, backdrop)
            return rgb if transposition is None else rgb.transpose(transposition)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = "not a readable image" if unknown else getattr(error, "strerror", None) or error
        raise BadSample(path, reason) from None


def read_image(path: str | Path, min_side: int | None = None) -> Tensor:
    return torch.from_numpy(np.array(open_image(path, min_side)))


def _read_orientation(image: Image.Image) -> int:
    """ImageOps.exif_transpose also serializes the other tags, and fails on a mistyped one."""
    try:
        orientation = image.getexif().get(EXIF_ORIENTATION)
    except (struct.error, SyntaxError, TypeError, ValueError):  # viewers ignore damaged EXIF too
        return 1
    return orientation if isinstance(orientation, int) else 1


def _convert_to_rgb(image: Image.Image, backdrop: str) -> Image.Image:
    tags = getattr(image, "tag_v2", {})
    is_signed = 2 in tags.get(TIFF_SAMPLE_FORMAT, ())
    # Pillow scales a PGM of any depth to 16 bits, in mode I.
    if image.mode == "F" or is_signed or (image.mode == "I" and image.format != "PPM"):
        kind = "floating-point" if image.mode == "F" else "signed or 32-bit integer"
        raise ValueError(f"{kind} pixels have no known range; save 8 or 16 unsigned bits")
    if image.mode.startswith("I"):  # convert() would clip these to white
        pixels, bit_count = np.asarray(image), tags.get(TIFF_BITS, (16,))[0]
        levels = (pixels * (255 / (2**bit_count - 1))).round().clip(0, 255).astype(np.uint8)
        if levels.max() < MIN_WHITE_LEVEL and pixels.max() > pixels.min():
            raise ValueError(
                f"its {bit_count}-bit values end at {pixels.max()}, so it would be nearly black; "
                "rescale it to the full range"
            )
        image = Image.fromarray(levels)
    if image.has_transparency_data:  # the color under a transparent pixel is arbitrary
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, backdrop), image.convert("RGBA")
        )
    return image if image.mode == "RGB" else image.convert("RGB")


def resize_image(pixels: Tensor, height: int, width: int) -> Tensor:
    batch = pixels.contiguous()[None].permute(0, 3, 1, 2)
    resized = functional.interpolate(batch, (height, width), mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0)


def crop_center(pixels: Tensor, short_side: int, size: int) -> Tensor:
    """Resize the short side to `short_side`, and return the central `size` x `size` pixels."""
    limit = MAX_RESIZED_ASPECT * min(pixels.shape[:2])
    top, left = (max(0, side - limit) // 2 for side in pixels.shape[:2])
    pixels = pixels[top : len(pixels) - top, left : pixels.shape[1] - left]
    height, width = (side * short_side // min(pixels.shape[:2]) for side in pixels.shape[:2])
    top, left = round((height - size) / 2), round((width - size) / 2)
    return resize_image(pixels, height, width)[top : top + size, left : left + size]


def sample_crop_box(height: int, width: int, min_area: float) -> tuple[int, int, int, int]:
    """Top, left, height and width, distributed as torchvision's RandomResizedCrop has them."""
    for _ in range(MAX_CROP_ATTEMPTS):
        area = height * width * random.uniform(min_area, 1)
        aspect = math.exp(random.uniform(*map(math.log, ASPECTS)))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return (
                random.randint(0, height - rows),
                random.randint(0, width - columns),
                rows,
                columns,
            )
    rows, columns = min(height, round(width / ASPECTS[0])), min(width, round(height * ASPECTS[1]))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def read_random_crops(path: str | Path, size: int, min_area: float, count: int = 1) -> list[Tensor]:
    """Independent crops from one decode."""
    pixels = read_image(path, math.ceil(size / math.sqrt(min_area * ASPECTS[0])))
    boxes = [sample_crop_box(pixels.shape[0], pixels.shape[1], min_area) for _ in range(count)]
    return [resize_image(pixels[y : y + h, x : x + w], size, size) for y, x, h, w in boxes]
