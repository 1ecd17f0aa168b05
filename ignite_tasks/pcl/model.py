"""Momentum contrast, with ProtoNCE once ClusterRefresh has supplied clusters."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from extensions.cluster_refresh import UNASSIGNED, Clustering
from ignite_tasks.core.errors import UserError
from ignite_tasks.core.tensors import clone_for_backward
from ignite_tasks.data.image_views import denormalize_pixels
from ignite_tasks.pcl import encoders, losses, shuffled_bn
from ignite_tasks.pcl.layers import replace_unreliable_layers
from ignite_tasks.pcl.quality import compute_quality_term

UNKNOWN = -1  # the label or image index of a queued key that has none


class PCL(nn.Module):
    """Called as `model(query_views, key_views, indices)`, with `labels` in a labelled warm-up.

    `indices` are the images' indices in the training set. The state dict uses the keys of the
    published checkpoints. The clusters are not in it, because ClusterRefresh saves them.

    Args:
        arch: The name of a torchvision classifier, or a module that ends in a linear layer.
        mlp: Whether the projection head has two layers instead of one.
        dimensions: The size of the embeddings.
        negatives: The length of the key queue, and the maximum number of negative prototypes.
        key_momentum: The fraction of its weights that the key encoder keeps in each forward pass.
        temperature: The temperature of InfoNCE, and the mean concentration of the prototypes.
        bn_groups: The number of independently normalised groups in a batch, over all ranks.
        mask_duplicates: Whether an image's own prototype is excluded from its negatives.
        mask_same_class: Whether queued keys of the query's class are excluded in the warm-up.
        log_quality: Whether to log myPCL's PSNR and SSIM term as `quality`.
        mask_same_image: Whether queued keys of the query's own image are excluded.
    """

    queue: Tensor
    queue_ptr: Tensor
    queue_labels: Tensor
    queue_indices: Tensor
    assignments: Tensor
    prototypes: Tensor
    concentrations: Tensor

    def __init__(
        self,
        arch: str | nn.Module = "resnet50",
        *,
        mlp: bool = False,
        dimensions: int = 128,
        negatives: int = 16384,
        key_momentum: float = 0.999,
        temperature: float = 0.2,
        bn_groups: int = 8,
        mask_duplicates: bool = True,
        mask_same_class: bool = False,
        log_quality: bool = False,
        mask_same_image: bool = True,
    ) -> None:
        super().__init__()
        counts = {"dimensions": dimensions, "negatives": negatives, "bn_groups": bn_groups}
        for name, count in counts.items():
            if not isinstance(count, int) or count < 1:
                raise UserError(f"PCL: {name} must be an integer >= 1, got {name}={count!r}.")
        if not temperature > 0:
            raise UserError(f"PCL: temperature must be > 0, got {temperature=}.")
        if not 0 <= key_momentum <= 1:
            raise UserError(f"PCL: key_momentum must be in [0, 1], got {key_momentum=}.")
        self.negatives, self.key_momentum, self.temperature = negatives, key_momentum, temperature
        self.mask_duplicates, self.mask_same_class = mask_duplicates, mask_same_class
        self.mask_same_image, self.log_quality = mask_same_image, log_quality
        self.cluster_counts: tuple[int, ...] = ()

        self.encoder_q = encoders.build_backbone(arch)
        self.head, feature_count = encoders.find_head(self.encoder_q)
        projection = encoders.build_projection_head(feature_count, dimensions, mlp)
        self.encoder_q.set_submodule(self.head, projection)
        shuffled_bn.group_batch_norm(self.encoder_q, bn_groups)
        replace_unreliable_layers(self.encoder_q)
        self.encoder_q.to(memory_format=torch.channels_last)
        self.encoder_k = copy.deepcopy(self.encoder_q).requires_grad_(False)

        self.register_buffer("queue", normalize(torch.randn(dimensions, negatives), dim=0))
        self.register_buffer("queue_ptr", torch.zeros(1, dtype=torch.int64))
        self.register_buffer("queue_labels", torch.full((negatives,), UNKNOWN), mask_same_class)
        self.register_buffer("queue_indices", torch.full((negatives,), UNKNOWN), mask_same_image)
        self.reserve_clusters((), 0)
        # These buffers are identical on all ranks, and too large to broadcast in each update.
        self._ddp_params_and_buffers_to_ignore = list(self._buffers)

    def forward(
        self, query_views: Tensor, key_views: Tensor, indices: Tensor, labels: Tensor | None = None
    ) -> dict[str, Any]:
        with torch.no_grad():
            if self.training:
                self.update_key_encoder()
            keys, all_keys, batch_sizes = shuffled_bn.encode_shuffled(self.encoder_k, key_views)
        queries = self.encoder_q(query_views).float()
        with torch.autocast(queries.device.type, enabled=False):
            values = self.compute_losses(normalize(queries), normalize(keys), indices, labels)
            if self.log_quality and "proto_loss" in values:
                pixels = denormalize_pixels(query_views), denormalize_pixels(key_views)
                values["quality"] = compute_quality_term(*pixels), values["proto_loss"][1]
        if self.training:
            # Warm-up indices refer to the labelled set, so they must not mask training images.
            tags = indices if labels is None else labels
            if len(batch_sizes) > 1:
                tags = shuffled_bn.gather_rows(tags, batch_sizes)
            if labels is None:
                self.enqueue_keys(normalize(all_keys), indices=tags)
            else:
                self.enqueue_keys(normalize(all_keys), labels=tags)
        return values

    def compute_losses(
        self, queries: Tensor, keys: Tensor, indices: Tensor, labels: Tensor | None = None
    ) -> dict[str, Any]:
        """Return the losses and accuracies for unit-length `queries` and `keys`."""
        # The queue is copied, because the backward pass runs after this batch has been enqueued.
        mask = None
        if labels is None and self.mask_same_image:
            mask = indices[:, None] == clone_for_backward(self.queue_indices)
        elif labels is not None and self.mask_same_class:
            mask = labels[:, None] == clone_for_backward(self.queue_labels)
        queue = clone_for_backward(self.queue)
        logits = losses.compute_instance_logits(queries, keys, queue, self.temperature, mask)
        sample_losses, correct = losses.compute_loss_and_accuracy(logits, torch.zeros_like(indices))
        loss = sample_losses.mean()
        values: dict[str, Any] = {"loss": loss, "instance_loss": loss, "accuracy": correct.mean()}
        if self.cluster_counts and labels is None:
            proto_loss, accuracy, weight = self._compute_proto_nce(queries, indices)
            values["loss"] = loss + proto_loss
            values |= {"proto_loss": (proto_loss, weight), "proto_accuracy": (accuracy, weight)}
        return values

    def _compute_proto_nce(self, queries: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean loss and accuracy of the images that have a cluster, and their count.

        Before the first clustering the count is 0, so the loss is 0 and is not logged. One compiled
        or captured graph therefore serves both phases.
        """
        assignments, counts = self.assignments[:, indices], self.cluster_counts
        targets = torch.arange(len(queries), device=queries.device)
        results = []
        for positives, prototypes, concentrations in zip(
            assignments, self.prototypes.split(counts), self.concentrations.split(counts)
        ):
            negatives = losses.sample_negative_clusters(positives, len(prototypes), self.negatives)
            logits = losses.compute_prototype_logits(
                queries, positives, negatives, prototypes, concentrations, self.mask_duplicates
            )
            results.append(torch.stack(losses.compute_loss_and_accuracy(logits, targets)))
        assigned = (assignments[0] != UNASSIGNED).float()
        means = (torch.stack(results).mean(0) * assigned).sum(1) / assigned.sum().clamp_min(1)
        return means[0], means[1], assigned.sum()

    @torch.no_grad()
    def update_key_encoder(self) -> None:
        """Move the key encoder's parameters towards the query encoder's by 1 - key_momentum."""
        key, query = list(self.encoder_k.parameters()), list(self.encoder_q.parameters())
        torch._foreach_lerp_(key, query, 1 - self.key_momentum)  # type: ignore[arg-type]

    @torch.no_grad()
    def enqueue_keys(
        self, keys: Tensor, labels: Tensor | None = None, indices: Tensor | None = None
    ) -> None:
        """Overwrite the oldest entries of the queue with `keys`, their labels and image indices."""
        keys = keys[-self.negatives :]
        slots = (self.queue_ptr + torch.arange(len(keys), device=keys.device)) % self.negatives
        self.queue.index_copy_(1, slots, keys.T)
        for buffer, tags in ((self.queue_labels, labels), (self.queue_indices, indices)):
            tags = torch.full_like(slots, UNKNOWN) if tags is None else tags[-len(keys) :].long()
            buffer.index_copy_(0, slots, tags)
        self.queue_ptr.copy_((self.queue_ptr + len(keys)) % self.negatives)

    def embed(self, images: Tensor, *_: Tensor) -> Tensor:
        """Return the key encoder's unit-length embeddings, which ClusterRefresh clusters."""
        return normalize(self.encoder_k(images).float())

    def features(self, images: Tensor) -> Tensor:
        """Return the output of the query backbone, which every evaluation uses."""
        return encoders.extract_features(self.encoder_q, self.head, images)

    def reserve_clusters(self, counts: Sequence[int], samples: int) -> None:
        """Allocate the buffers for one clustering of `samples` images per entry of `counts`."""
        self.cluster_counts = tuple(counts)
        buffers = {
            "assignments": self.queue_ptr.new_full((len(counts), samples), UNASSIGNED),
            "prototypes": self.queue.new_zeros(sum(counts), len(self.queue)),
            "concentrations": self.queue.new_ones(sum(counts)),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def set_clusters(self, clusterings: Sequence[Clustering]) -> None:
        """Copy `clusterings` into the buffers that `reserve_clusters` allocated."""
        assignments, prototypes, concentrations = zip(*clusterings)
        self.assignments.copy_(torch.stack(assignments))
        self.prototypes.copy_(torch.cat(prototypes))
        self.concentrations.copy_(torch.cat(concentrations))

    def exported_weights(self) -> dict[str, Tensor]:
        """Return the query backbone under torchvision's keys, without the projection head."""
        return encoders.remove_head(self.encoder_q.state_dict(), self.head)

    def adapt_weights(self, state: dict[str, Any]) -> dict[str, Any]:
        """Convert a file's tensors to this model's keys.

        A queue of another shape, the queue's labels or indices if this model does not mask by
        them, and a bare backbone's classifier are dropped. Unknown tensors are returned, so that
        the loader can reject them.

        Args:
            state: A pre-training checkpoint, its query encoder alone, or a bare backbone.
        """
        query: dict[str, Any] = encoders.extract_query_encoder(state)
        if not query:
            head_keys = self.encoder_q.state_dict().keys() - self.exported_weights().keys()
            query, state = encoders.remove_head(state, self.head) | dict.fromkeys(head_keys), {}
        adapted = {
            prefix + key: value
            for prefix in (encoders.QUERY_PREFIX, encoders.KEY_PREFIX)
            for key, value in query.items()
        }
        adapted |= {key: value for key, value in state.items() if key not in encoders.QUEUE_KEYS}
        has_matching_queue = "queue" in state and state["queue"].shape == self.queue.shape
        for key, initial in self.state_dict().items():
            if key in encoders.QUEUE_KEYS:
                adapted[key] = state.get(key, initial) if has_matching_queue else initial
        return adapted

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Accept a state dict in the published layout, which records no image indices."""
        key = f"{prefix}queue_indices"
        if self.mask_same_image:
            state.setdefault(key, torch.full_like(self.queue_indices, UNKNOWN))
        else:
            state.pop(key, None)
        super()._load_from_state_dict(state, prefix, *arguments)
