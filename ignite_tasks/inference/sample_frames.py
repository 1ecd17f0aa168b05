"""Reads single samples of a dataset again, as frames for a contact sheet."""

from typing import Any

import torch
from torch import Tensor

from extensions.pictures import select_sheet_frames
from ignite_tasks.core.batches import apply_device_transform, list_leaves, move_to_device
from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.data.reading import collate_samples


def read_sample_frames(
    adapter: DatasetAdapter, key: Any, device: torch.device, frame_count: int = 1
) -> Tensor | None:
    """The model's input as uint8 T x 3 x H x W, or None if it is no image and no clip."""
    if adapter.is_stream:
        return None
    (batch,), _ = collate_samples(adapter, [adapter.dataset[key]], 1)
    batch = apply_device_transform(adapter.on_device, move_to_device(batch, device))
    preview = adapter.preview and adapter.preview(*batch)
    frames = preview[0][0] if preview else _rescale_input(list_leaves(batch)[0])
    return None if frames is None else select_sheet_frames(frames, frame_count)


def _rescale_input(inputs: Any) -> Tensor | None:
    """Without `preview` the normalisation is unknown, so the value range is stretched to 0-255."""
    if not isinstance(inputs, Tensor) or inputs.ndim not in (4, 5) or inputs.shape[1] not in (1, 3):
        return None
    frames = (inputs if inputs.ndim == 4 else inputs[0].transpose(0, 1)).float()
    frames = frames - frames.min()
    return (255 * frames / frames.max().clamp(min=1e-12)).expand(-1, 3, -1, -1)
