"""Weighted k-nearest-neighbour accuracy, a measure of features that needs no training."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.data import Subset

from extensions.evaluator import Evaluator
from extensions.triggers import EVERY_EPOCH
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Run, Trainer, Trigger

VOTE_TEMPERATURE = 0.07
QUERY_CHUNK_SIZE = 512


def extract_labelled_features(
    run: Run, dataset: Any, batchsize: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return `model.features` and the label of every readable sample of `dataset`."""

    def extract_batch(model: Any, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return model.features(images), labels

    return run.map(dataset, extract_batch, batchsize)[0]


def compute_knn_accuracy(
    bank: Tensor, bank_labels: Tensor, queries: Tensor, labels: Tensor, neighbours: int = 20
) -> float:
    """Classify `queries` by their nearest rows of `bank`, weighted by exp(cosine / 0.07)."""
    bank, class_count, predictions = normalize(bank), int(bank_labels.max()) + 1, []
    for chunk in normalize(queries).split(QUERY_CHUNK_SIZE):
        cosines, indices = (chunk @ bank.T).topk(min(neighbours, len(bank)))
        votes = chunk.new_zeros(len(chunk), class_count)
        votes.scatter_add_(1, bank_labels[indices], (cosines / VOTE_TEMPERATURE).exp())
        predictions.append(votes.argmax(1))
    return int((torch.cat(predictions) == labels).sum()) / len(labels)


class KNNMonitor(Evaluator):
    """Replaces the default Evaluator, and logs `val/knn_accuracy` if there is a validation set.

    Args:
        bank: A dataset of images and labels, in which the neighbours are searched.
        neighbours: The number of votes per image, limited to the size of the smallest class.
        max_bank: A larger `bank` is reduced to a fixed random subset of this size.
        batchsize: The batch size of feature extraction. None uses that of training.
        trigger: When to evaluate.
    """

    read_only = True
    reads_checkpoints = False

    def __init__(
        self,
        bank: Any,
        neighbours: int = 20,
        max_bank: int = 50_000,
        batchsize: int | None = None,
        trigger: Trigger = EVERY_EPOCH,
    ) -> None:
        super().__init__(trigger=trigger)
        for name, value in (("neighbours", neighbours), ("max_bank", max_bank)):
            if value < 1:
                raise UserError(f"KNNMonitor: {name} must be >= 1, got {name}={value}.")
        self.bank, self.neighbours = bank, neighbours
        self.max_bank, self.batchsize = max_bank, batchsize

    def initialize(self, trainer: Trainer) -> None:
        if trainer.val_set is not None:
            self._subsample_bank()  # lists its directory, so errors appear before the first epoch

    def _subsample_bank(self) -> Any:
        if len(self.bank) > self.max_bank:
            indices = np.random.default_rng(0).permutation(len(self.bank))[: self.max_bank]
            self.bank = Subset(self.bank, np.sort(indices).tolist())
        return self.bank

    def score(self, run: Run, dataset: Any) -> dict[str, float]:
        """Compute `val/knn_accuracy`. With `dataset` bound, it is an experiment's `evaluate`.

        Args:
            run: Provides the model and the device.
            dataset: The images to classify, and their labels.
        """
        bank, bank_labels, queries, labels = (
            tensor.to(run.device)
            for samples in (self._subsample_bank(), dataset)
            for tensor in extract_labelled_features(run, samples, self.batchsize)
        )
        # With more neighbours than a class has members, the larger classes would outvote it.
        neighbours = min(self.neighbours, int(bank_labels.unique(return_counts=True)[1].min()))
        accuracy = compute_knn_accuracy(bank, bank_labels, queries, labels, neighbours)
        return {"val/knn_accuracy": accuracy}

    def compute_scores(self, run: Run, dataset: Any) -> dict[str, float]:
        return self.score(run, dataset)
