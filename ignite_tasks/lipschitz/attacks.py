"""Untargeted L2 attacks on whole batches. The network must be in eval mode."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ignite_tasks.core.errors import UserError
from ignite_tasks.lipschitz.input_range import (
    UNIT_RANGE,
    InputRange,
    check_input_range,
    parse_input_range,
)

Network = Callable[[Tensor], Tensor]
# Returns the adversarial images and their L2 distances; for a failure, the input and infinity.
Attack = Callable[[Network, Tensor, Tensor], tuple[Tensor, Tensor]]

ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-8
ATANH_SCALE = 0.999999  # keeps atanh finite at the limits of the input range


@torch.enable_grad()
def compute_jacobian(network: Network, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits, and their gradients as samples x classes x pixels."""
    images = images.detach().requires_grad_()
    logits = network(images.clone())  # the first layer may work in place
    rows = [torch.autograd.grad(total, images, retain_graph=True)[0] for total in logits.sum(0)]
    return logits.detach(), torch.stack([row.flatten(1) for row in rows], 1)


def _broadcast_per_image(values: Tensor, images: Tensor) -> Tensor:
    return values.view(-1, *[1] * (images.ndim - 1))


def _compute_distances(adversarial: Tensor, images: Tensor, succeeded: Tensor) -> Tensor:
    distances = (adversarial.double() - images.double()).flatten(1).norm(dim=1)
    return distances.where(succeeded, math.inf)


@dataclass
class DeepFool:
    """Steps to the nearest linearised boundary (Moosavi-Dezfooli, Fawzi and Frossard, 2016).

    `attack(network, images, labels)` returns the adversarial images and their L2 distances.

    Args:
        steps: The maximum number of steps.
        overshoot: The factor by which each step exceeds the distance to the boundary.
        clip: Whether each step is clamped to `input_range`.
        input_range: The lowest and highest valid input value. With `clip`, others are an error.
    """

    steps: int = 50
    overshoot: float = 1.02
    clip: bool = True
    input_range: InputRange = UNIT_RANGE

    def __post_init__(self) -> None:
        self.input_range = parse_input_range(self.input_range)

    @torch.no_grad()
    def __call__(self, network: Network, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if self.clip:
            check_input_range(images, self.input_range, "DeepFool")
        adversarial = images.clone()
        succeeded = network(adversarial.clone()).argmax(1) != labels
        for _ in range(self.steps):
            active = (~succeeded).nonzero().squeeze(1)
            if not len(active):
                break
            updated = self._step_to_boundary(network, adversarial[active], labels[active])
            adversarial[active] = updated
            succeeded[active] = network(updated).argmax(1) != labels[active]
        adversarial = adversarial.where(_broadcast_per_image(succeeded, images), images)
        return adversarial, _compute_distances(adversarial, images, succeeded)

    def _step_to_boundary(self, network: Network, images: Tensor, labels: Tensor) -> Tensor:
        logits, gradients = compute_jacobian(network, images)
        rows = torch.arange(len(images), device=images.device)
        margins = (logits - logits[rows, labels].unsqueeze(1)).abs()
        normals = gradients - gradients[rows, labels].unsqueeze(1)
        norms = normals.norm(dim=2)
        nearest = rows, (margins / norms).where(norms > 0, math.inf).argmin(1)
        scale = self.overshoot * (margins[nearest] + 1e-4) / norms[nearest].square()
        scale = scale.where(scale.isfinite(), 0)  # all gradients may be zero
        updated = images + (scale.unsqueeze(1) * normals[nearest]).view(images.shape)
        return updated.clamp(*self.input_range) if self.clip else updated


@dataclass
class CarliniWagner:
    """Carlini and Wagner's L2 attack (2017). It can be captured in a CUDA graph.

    `attack(network, images, labels)` returns the adversarial images and their L2 distances.

    Args:
        steps: The number of Adam steps per round.
        rounds: The number of rounds of the binary search for the weight.
        weight: The weight of the logit loss in the first round, for inputs rescaled to [0, 1].
        confidence: The margin by which another class must exceed the label; the paper's kappa.
        lr: Adam's learning rate.
        input_range: The lowest and highest valid input value. Others are an error.
    """

    steps: int = 100
    rounds: int = 9
    weight: float = 1e-3
    confidence: float = 0.0
    lr: float = 0.01
    input_range: InputRange = UNIT_RANGE

    def __post_init__(self) -> None:
        for name in ("steps", "rounds", "weight", "lr"):
            if not (value := getattr(self, name)) > 0:
                raise UserError(f"CarliniWagner: {name} must be > 0, got {name}={value}.")
        if not self.confidence >= 0:
            raise UserError(
                f"CarliniWagner: confidence must be >= 0, got confidence={self.confidence}."
            )
        self.input_range = parse_input_range(self.input_range)

    @torch.no_grad()
    def __call__(self, network: Network, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        check_input_range(images, self.input_range, "CarliniWagner")
        best_images = images.clone()
        best_errors = images.new_full(labels.shape, math.inf)  # squared distances
        best_errors.masked_fill_(self._compute_margin(network(images.clone()), labels) < 0, 0)
        # Squared distances grow with the square of the input range, so the weight must too.
        range_width = self.input_range[1] - self.input_range[0]
        weight = torch.full_like(best_errors, self.weight * range_width**2)
        low, high = torch.zeros_like(weight), torch.full_like(weight, math.inf)
        for _ in range(self.rounds):
            succeeded = self._run_round(network, images, labels, weight, best_images, best_errors)
            low, high = low.where(succeeded, weight), weight.where(succeeded, high)
            weight = torch.where(high.isfinite(), (low + high) / 2, weight * 10)
        return best_images, _compute_distances(best_images, images, best_errors.isfinite())

    def _compute_margin(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The result is negative if another logit exceeds the label's by over `confidence`."""
        label_columns = labels.unsqueeze(1)
        highest_other = logits.scatter(1, label_columns, -math.inf).amax(1)
        return logits.gather(1, label_columns).squeeze(1) - highest_other + self.confidence

    def _run_round(
        self,
        network: Network,
        images: Tensor,
        labels: Tensor,
        weight: Tensor,
        best_images: Tensor,
        best_errors: Tensor,
    ) -> Tensor:
        """Return which images were misclassified. Updates `best_images` and `best_errors`."""
        low, high = self.input_range
        center, half_width = (low + high) / 2, (high - low) / 2
        rescaled = ((images - center) / half_width).clamp(-1, 1)
        omega = torch.atanh(ATANH_SCALE * rescaled).requires_grad_()
        moments = torch.zeros_like(images), torch.zeros_like(images)
        succeeded = torch.zeros_like(labels, dtype=torch.bool)
        for step in range(1, self.steps + 2):  # the extra pass evaluates the last step
            with torch.enable_grad():
                adversarial = omega.tanh() * half_width + center
                errors = (adversarial - images).square().flatten(1).sum(1)
                margin = self._compute_margin(network(adversarial.clone()), labels)
                loss = (errors + weight * margin.relu()).sum()
            is_misclassified = margin < 0
            is_closer = is_misclassified & (errors < best_errors)
            succeeded |= is_misclassified
            torch.where(is_closer, errors, best_errors, out=best_errors)
            image_mask = _broadcast_per_image(is_closer, images)
            torch.where(image_mask, adversarial, best_images, out=best_images)
            if step <= self.steps:
                self._apply_adam_step(omega, torch.autograd.grad(loss, omega)[0], moments, step)
        return succeeded

    def _apply_adam_step(
        self, omega: Tensor, gradient: Tensor, moments: tuple[Tensor, Tensor], step: int
    ) -> None:
        """Implemented here, because a torch optimizer cannot be created inside a CUDA graph."""
        (beta1, beta2), (first_moment, second_moment) = ADAM_BETAS, moments
        first_moment.lerp_(gradient, 1 - beta1)
        second_moment.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        denominator = (second_moment / (1 - beta2**step)).sqrt_().add_(ADAM_EPSILON)
        omega.addcdiv_(first_moment, denominator, value=-self.lr / (1 - beta1**step))
