"""Per-patch motion direction labels, computed from Farneback optical flow."""

import numpy as np
import torch
from torch import Tensor

from ignite_tasks.core.errors import import_extra

DIRECTIONS = 8
FLOW_CLASSES = 1 + DIRECTIONS  # class 0 is a still patch
STILL_THRESHOLD_RATIO = 0.01  # relative to the range of flow magnitudes in a frame pair
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
FARNEBACK = {
    "pyr_scale": 0.5,
    "levels": 3,
    "winsize": 15,
    "iterations": 3,
    "poly_n": 5,
    "poly_sigma": 1.2,
    "flags": 0,
}


def flow_labels(frames: Tensor, patch: int = 16, floor: float = 0.0) -> Tensor:
    """Compute the motion direction of each patch between consecutive frames.

    Args:
        frames: uint8 RGB frames, T x H x W x 3.
        patch: The side length of a patch in pixels.
        floor: The flow magnitude in pixels below which a patch is labelled as still.

    Returns:
        (T - 1) x N labels: 0 for a still patch, and 1 to 8 for a direction.
    """
    return torch.from_numpy(compute_direction_labels(compute_patch_flow(frames, patch), floor))


def compute_patch_flow(frames: Tensor, patch: int) -> np.ndarray:
    """Return the mean (dx, dy) of each patch to the next frame, (T - 1) x N x 2."""
    cv2 = import_extra("cv2", "temporal")
    cv2.setNumThreads(0)  # the loader processes already use all cores
    # 128 times the luma of pixels that are normalized to [-1, 1]
    to_grey = np.array([[*(LUMA * 128 / 127.5), -128]], np.float32)
    grey = np.stack([cv2.transform(frame.astype(np.float32), to_grey) for frame in frames.numpy()])
    grid = grey.shape[2] // patch, grey.shape[1] // patch
    means = []
    for earlier, later in zip(grey, grey[1:]):
        flow = cv2.calcOpticalFlowFarneback(earlier, later, None, **FARNEBACK)
        means.append(cv2.resize(flow, grid, interpolation=cv2.INTER_AREA).reshape(-1, 2))
    return np.stack(means)


def compute_direction_labels(flow: np.ndarray, floor: float = 0.0) -> np.ndarray:
    """Return each flow vector's octant, 1 to 8 clockwise from the right, or 0 if it is still."""
    dx, dy = flow[..., 0], flow[..., 1]
    magnitude, angle = np.hypot(dx, dy), np.degrees(np.arctan2(dy, dx)) % 360
    labels = np.minimum(1 + angle // (360 / DIRECTIONS), DIRECTIONS).astype(np.int64)
    relative_length = magnitude - magnitude.min(-1, keepdims=True)
    length_range = relative_length.max(-1, keepdims=True)
    still = (
        (relative_length < STILL_THRESHOLD_RATIO * length_range)
        | (length_range == 0)
        | (magnitude < floor)
    )
    return np.where(still, 0, labels)
