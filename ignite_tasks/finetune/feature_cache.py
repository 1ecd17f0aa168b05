"""The extension that runs the backbone over the data before the first update."""

import copy
import random
import time
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils.data import Dataset

from extensions.extension import PRIORITY_GUARD, Extension
from extensions.input_sheet import save_input_sheet
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Trainer
from ignite_tasks.core.tensors import build_loaded_mask, get_network
from ignite_tasks.finetune.datasets import SnippetDataset
from ignite_tasks.finetune.feature_store import FeatureStore

CPU_FRAMES_PER_THREAD, GPU_FRAMES_PER_BATCH = 16, 128  # backbone frames in one batch
STATISTICS_SAMPLE_COUNT, CHECK_SAMPLE_COUNT = 1000, 4
SHEET_SAMPLE_COUNT = 12
PROGRESS_SECONDS = 30


class FixedViews(Dataset[tuple[Tensor, Any]]):
    """One view of some samples, which depends only on the sample's name and on `view`.

    View 0 has no augmentation. The others do not depend on the run's seed either, so that runs
    with other seeds find their features in the store.
    """

    fixed_files = True

    def __init__(self, dataset: SnippetDataset, view: int, indices: list[int]) -> None:
        self.dataset, self.view, self.indices = copy.copy(dataset), view, indices
        self.dataset.features, self.records = None, dataset.records
        if view == 0:
            self.dataset.split = "val"
        self.on_device, self.preview = self.dataset.on_device, self.dataset.preview

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> tuple[Tensor, Any]:
        index, records = self.indices[position], self.records
        random.seed(ascii((records.name(index), self.view)))
        clip = self.dataset.load(records.path(index), 0, records.get_segment(index))
        return clip, torch.tensor(records.labels[index])

    def describe(self, position: int) -> str:
        return str(self.records.path(self.indices[position]))


class FeatureCache(Extension):
    """Prepares a `FinetuneNetwork` and its datasets when training starts or resumes.

    It gives the head the mean and the deviation of the training features. If the backbone is
    frozen, it also replaces the datasets' pixels with their features.

    Args:
        views: The number of cached views of each training sample. The first has no augmentation.
            The default is 1.
    """

    priority = PRIORITY_GUARD  # before EMA copies the head's buffers
    read_only = True  # it changes the datasets in `initialize`, before the loaders start
    reads_checkpoints = False

    def __init__(self, views: int | None = None) -> None:
        views = 1 if views is None else views
        if not isinstance(views, int) or views < 1:
            raise UserError(f"`views` must be an integer >= 1, got views={views!r}.")
        self.views = views
        self._store: FeatureStore | None = None
        self._thread_count: int | None = None

    def initialize(self, trainer: Trainer) -> None:
        network: Any = get_network(trainer.model)
        train_set, start_time = trainer.train_set, time.monotonic()
        if trainer.rank == 0:
            print(f"Recipe: {network.describe_recipe(self.views)}", flush=True)
        if trainer.is_check or not network.is_frozen:
            if not network.has_statistics:
                count = CHECK_SAMPLE_COUNT if trainer.is_check else STATISTICS_SAMPLE_COUNT
                views = FixedViews(train_set, 0, _select_evenly(len(train_set), count))
                features, _ = trainer.map(
                    views,
                    lambda _, pixels, labels: network.encoder(pixels).float(),
                    _compute_batch_size(trainer),
                )
                network.fit_statistics(features)
            return
        self._store = None
        self._cache_features(trainer, train_set, self.views)
        if trainer.val_set is not None:
            self._cache_features(trainer, trainer.val_set, 1)
        readable = [index for index in range(len(train_set)) if index not in train_set.unreadable]
        if not network.has_statistics:
            network.fit_statistics(train_set.features[readable].flatten(0, 1))
        assert self._store
        computed_count = sum(trainer.gather(self._store.computed_count))
        if trainer.rank == 0:
            seconds = time.monotonic() - start_time
            print(f"Features: {computed_count:,} views computed in {seconds:.0f} s")
            print(f"Feature cache: {self._store.directory}", flush=True)
            self._save_inputs(trainer, FixedViews(train_set, self.views - 1, readable))
        # A head's operators are so small that threads mostly wait for each other on a busy CPU.
        self._thread_count = torch.get_num_threads()
        torch.set_num_threads(1)

    def finalize(self) -> None:
        if self._thread_count:
            torch.set_num_threads(self._thread_count)

    def _cache_features(self, trainer: Trainer, dataset: SnippetDataset, view_count: int) -> None:
        indices, batch_size = list(range(len(dataset))), _compute_batch_size(trainer)
        dataset.features, dataset.unreadable = None, {}
        name = "training" if dataset.training else "validation"
        progress = _ProgressPrinter(name, view_count * len(indices), trainer)

        def encode_batch(model: Any, pixels: Tensor, _: Tensor) -> Tensor:
            self._store = self._store or FeatureStore(
                model.network.encoder, pixels, trainer.autocast
            )
            features = self._store.encode_batch(pixels)
            progress.add_samples(len(pixels))
            return features

        for view in range(view_count):
            views = FixedViews(dataset, view, indices)
            features, failures = trainer.map(views, encode_batch, batch_size)
            if view == 0:
                cached = _allocate_features((len(dataset), view_count, *features.shape[1:]))
            dataset.unreadable |= {indices[f.key]: (f.name, f.reason) for f in failures}
            indices = torch.tensor(indices)[build_loaded_mask(len(views), failures)].tolist()
            cached[indices, view] = features
        dataset.features = cached

    def _save_inputs(self, trainer: Trainer, views: FixedViews) -> None:
        """The batches hold no pixels, so InputSheet has nothing to draw."""
        samples = [views[index] for index in _select_evenly(len(views), SHEET_SAMPLE_COUNT)]
        batch = views.on_device(*map(torch.stack, zip(*samples)))
        save_input_sheet(trainer, *views.preview(*batch))


class _ProgressPrinter:
    """Prints whole lines, which also suit train.log."""

    def __init__(self, name: str, total: int, trainer: Trainer) -> None:
        self._name, self._total, self._trainer, self._count = name, total, trainer, 0
        self._start_time = self._printed_time = time.monotonic()

    def add_samples(self, count: int) -> None:
        self._count = min(self._total, self._count + count * self._trainer.world_size)
        if (
            self._trainer.rank == 0
            and (now := time.monotonic()) > self._printed_time + PROGRESS_SECONDS
        ):
            self._printed_time = now
            seconds_left = (now - self._start_time) * (self._total / self._count - 1)
            print(
                f"Features: {self._count:,} of {self._total:,} {self._name} views, "
                f"{seconds_left:.0f} s left",
                flush=True,
            )


def _select_evenly(length: int, count: int) -> list[int]:
    return sorted({index * length // count for index in range(count)})


def _compute_batch_size(trainer: Trainer) -> int:
    network: Any = get_network(trainer.model)
    frame_count = trainer.train_set.snippets * (network.encoder.backbone.clip_length or 1)
    if trainer.device.type == "cpu":
        return max(1, CPU_FRAMES_PER_THREAD // frame_count) * torch.get_num_threads()
    return max(1, GPU_FRAMES_PER_BATCH // frame_count)


def _allocate_features(shape: tuple[int, ...]) -> Tensor:
    byte_count = 4 * torch.Size(shape).numel()
    if byte_count > psutil.virtual_memory().available / 2:
        raise UserError(
            f"The cached features would take {byte_count / 2**30:.1f} GiB, over half of the free "
            "memory. Lower `views` or `snippets`, or set freeze_backbone=False."
        )
    return torch.zeros(shape)
