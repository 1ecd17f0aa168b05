"""The classification loss and TIME's order, debias and flow losses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ignite_tasks.classifier import compute_accuracies
from ignite_tasks.core.errors import UserError, check_choice
from ignite_tasks.temporal.backbone import Backbone


class TimeLoss(nn.Module):
    """Computes the training loss, called as `model(clips, labels, flow_labels)`.

    In evaluation mode it computes only the classification loss. A term with a weight of 0 is not
    computed and adds no head to the network.

    Args:
        network: The backbone, to which the auxiliary heads are added.
        order: The weight of the frame order loss.
        debias: The weight of the loss that makes predictions on shuffled frames uniform.
        flow: The weight of the flow direction loss.
        smoothing: The label smoothing of the order, flow and built-in classification losses.
        loss_function: The classification loss: "cross_entropy", "bce" (binary cross entropy on
            the logits, for class indices or multi-hot labels), or a function of logits and labels.
    """

    def __init__(
        self,
        network: Backbone,
        order: float = 1.0,
        debias: float = 1.0,
        flow: float = 1.0,
        smoothing: float = 0.2,
        loss_function: str | Callable[[Tensor, Tensor], Tensor] = "cross_entropy",
    ) -> None:
        super().__init__()
        weights = {"order": order, "debias": debias, "flow": flow}
        for name, weight in weights.items():
            if not weight >= 0:
                raise UserError(f"TimeLoss: {name} must be >= 0, got {name}={weight}.")
            if weight and network.shape.frames < 2:
                raise UserError(f"TimeLoss: {name}={weight} requires frames >= 2, got frames=1.")
        if not 0 <= smoothing < 1:
            raise UserError(f"TimeLoss: smoothing must be in [0, 1), got smoothing={smoothing}.")
        if isinstance(loss_function, str) or not callable(loss_function):
            check_choice("loss_function", loss_function, ("cross_entropy", "bce"))
        self.network, self.smoothing, self.loss_function = network, smoothing, loss_function
        self.weights = {name: weight for name, weight in weights.items() if weight}
        if order:
            network.add_order_head()
        if flow:
            network.add_flow_head()

    def forward(
        self, clips: Tensor, labels: Tensor, flow: Tensor | None = None
    ) -> dict[str, Tensor]:
        return self.forward_with_predictions(clips, labels, flow)[0]

    def forward_with_predictions(
        self, clips: Tensor, labels: Tensor, flow: Tensor | None = None
    ) -> tuple[dict[str, Tensor], tuple[Tensor, Tensor]]:
        """Return the output of `forward`, and the logits and labels for an evaluator's metrics."""
        weights, batch_size = self.weights if self.training else {}, len(clips)
        if "debias" in weights:  # samples are independent, so one forward pass serves both orders
            clips = torch.cat([clips, shuffle_clip_frames(clips)])
        all_logits, patches = self.network.classify_clips(clips)
        logits, patches = all_logits[:batch_size].float(), patches[:batch_size]
        terms = {}
        if "order" in weights:
            order_logits = self.network.compute_order_logits(patches)
            indices = torch.arange(patches.shape[1], device=clips.device).expand(batch_size, -1)
            terms["order"] = self._compute_cross_entropy(order_logits, indices)
        if "debias" in weights:
            terms["debias"] = compute_debias_loss(all_logits[batch_size:])
        if "flow" in weights:
            if flow is None:
                raise UserError(
                    f"TimeLoss: flow={weights['flow']} needs flow labels. Pass flow_patch to the "
                    "training SegmentClips, or set flow=0."
                )
            terms["flow"] = self._compute_cross_entropy(
                self.network.compute_flow_logits(patches), flow
            )
        class_loss = self._compute_class_loss(logits, labels)
        values = {
            "loss": sum((weights[name] * term for name, term in terms.items()), class_loss),
            **({"class_loss": class_loss} if terms else {}),
            **{f"{name}_loss": term for name, term in terms.items()},
        }
        if _are_class_indices(labels):
            values |= compute_accuracies(logits, labels, topk=5)
        return values, (logits, labels)

    def _compute_class_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if callable(self.loss_function):
            return self.loss_function(logits, labels)
        has_indices = _are_class_indices(labels)
        if self.loss_function == "cross_entropy" and has_indices:
            return self._compute_cross_entropy(logits, labels)
        if self.loss_function == "bce" and (has_indices or labels.shape == logits.shape):
            class_count = logits.shape[1]
            targets = functional.one_hot(labels, class_count) if has_indices else labels
            targets = (1 - self.smoothing) * targets.to(logits) + self.smoothing / class_count
            return functional.binary_cross_entropy_with_logits(logits, targets)
        raise UserError(
            f"TimeLoss: loss_function={self.loss_function!r} does not accept {labels.dtype} labels "
            f"of shape {list(labels.shape)}. Multi-hot labels require loss_function='bce'."
        )

    def _compute_cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(
            logits.flatten(0, -2).float(), labels.flatten(), label_smoothing=self.smoothing
        )

    def adapt_weights(self, state: dict[str, Any]) -> dict[str, Any]:
        """Delegate to the network, so that a run's own weights are also resized to other clips."""
        return {
            f"network.{key}": tensor for key, tensor in self.network.adapt_weights(state).items()
        }


def _are_class_indices(labels: Tensor) -> bool:
    return labels.ndim == 1 and not labels.is_floating_point()


def shuffle_clip_frames(clips: Tensor) -> Tensor:
    """Apply one frame permutation to the batch, sampled on the device for CUDA graph capture."""
    return clips.index_select(2, torch.rand(clips.shape[2], device=clips.device).argsort())


def compute_debias_loss(logits: Tensor) -> Tensor:
    """Return the cross entropy between `logits` and the uniform distribution."""
    return -logits.float().log_softmax(-1).mean()
