"""Linear maps, each with an estimate of its norm for training and an upper bound to certify."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_input

from ignite_tasks.core.errors import UserError, check_choice
from ignite_tasks.core.tensors import clone_for_backward

METHODS = ("fourier", "exact", "power")
MAX_MATRIX_ENTRIES = 2**26  # 512 MiB in float64
POWER_STARTS, POWER_STEPS = 128, 5000


def check_method(method: str) -> str:
    return check_choice("method", method, METHODS)


class Operator(Protocol):
    """A linear map. `apply_forward` and `apply_adjoint` take batches."""

    def apply_forward(self, x: Tensor) -> Tensor: ...

    def apply_adjoint(self, y: Tensor) -> Tensor: ...

    def compute_upper_bound(self, method: str) -> Tensor: ...


def run_power_step(operator: Operator, vector: Tensor, start: Tensor | None = None) -> Tensor:
    """Map the unit `vector`, or `start`, and advance `vector` in place by one power iteration.

    The result's length is a LOWER bound on the operator's norm, so it must never certify.
    """
    start = clone_for_backward(vector) if start is None else start
    output = operator.apply_forward(start)
    with torch.no_grad():
        next_vector = operator.apply_adjoint(output)
        length = torch.linalg.vector_norm(next_vector)
        # A temporarily zero operator must not zero the vector, which could never recover.
        vector.copy_(torch.where(length > 0, next_vector / length, start))
    return output


def sample_unit_vector(*shape: int) -> Tensor:
    vector = torch.randn(1, *shape)
    return vector / vector.norm()


@dataclass
class Diagonal:
    """Multiplication of each channel by its gain."""

    gains: Tensor

    def apply_forward(self, x: Tensor) -> Tensor:
        return x * self.gains

    def apply_adjoint(self, y: Tensor) -> Tensor:
        return self.apply_forward(y)

    def compute_upper_bound(self, method: str) -> Tensor:
        return self.gains.double().abs().max()


@dataclass
class Matrix:
    """Multiplication by an outputs x inputs weight."""

    weight: Tensor

    def apply_forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)

    def apply_adjoint(self, y: Tensor) -> Tensor:
        return y @ self.weight

    def compute_upper_bound(self, method: str) -> Tensor:
        return _compute_spectral_norm(self.weight.double())


@dataclass
class Convolution:
    """A zero-padded 2D convolution of inputs of a fixed shape."""

    weight: Tensor
    shape: tuple[int, ...]  # of one input: channels, height, width
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1

    def apply_forward(self, x: Tensor) -> Tensor:
        geometry = self.stride, self.padding, self.dilation, self.groups
        return functional.conv2d(x, self.weight.to(x.dtype), None, *geometry)

    def apply_adjoint(self, y: Tensor) -> Tensor:
        # With a stride, the output size does not determine the input size, so it is passed.
        geometry = self.stride, self.padding, self.dilation, self.groups
        size = (y.shape[0], *self.shape)
        return conv2d_input(size, self.weight.to(y.dtype), y, *geometry)

    def compute_upper_bound(self, method: str) -> Tensor:
        bounds = {
            "fourier": self.compute_fourier_bound,
            "exact": self.compute_exact_norm,
            "power": self.compute_power_bound,
        }
        return bounds[method]()

    def compute_fourier_bound(self) -> Tensor:
        """Return the norm of a circular convolution of which this one is a submatrix."""
        (stride_y, stride_x), (dilation_y, dilation_x) = self.stride, self.dilation
        rows, columns = (
            math.ceil((size + 2 * padding) / stride)
            for size, padding, stride in zip(self.shape[1:], self.padding, self.stride)
        )
        outputs, inputs, height, width = self.weight.shape
        size = outputs, inputs, rows * stride_y, columns * stride_x
        kernel = self.weight.new_zeros(size, dtype=torch.float64)
        kernel[..., : height * dilation_y : dilation_y, : width * dilation_x : dilation_x] = (
            self.weight
        )
        phases = kernel.view(self.groups, -1, inputs, rows, stride_y, columns, stride_x)
        # The kernel is real, so the other half of the spectrum has the same singular values.
        spectrum = torch.fft.rfft2(phases, dim=(3, 5))
        return _compute_spectral_norm(spectrum.permute(0, 3, 5, 1, 2, 4, 6).flatten(4))

    def compute_exact_norm(self) -> Tensor:
        """Return the largest singular value of the materialised matrix."""
        inputs = math.prod(self.shape)
        outputs = self.apply_forward(self.weight.new_zeros(1, *self.shape)).numel()
        if inputs * max(inputs, outputs) > MAX_MATRIX_ENTRIES:
            raise UserError(
                f"A convolution from {inputs} to {outputs} values is too large for method='exact', "
                f"whose limit is {MAX_MATRIX_ENTRIES} matrix entries. Use method='fourier'."
            )
        basis = torch.eye(inputs, dtype=torch.float64, device=self.weight.device)
        return _compute_spectral_norm(self.apply_forward(basis.view(-1, *self.shape)).flatten(1))

    @torch.no_grad()
    def compute_power_bound(self, starts: int = POWER_STARTS, steps: int = POWER_STEPS) -> Tensor:
        """Return the paper's bound, which holds only with high probability over the starts."""
        generator = torch.Generator().manual_seed(0)
        vectors = torch.randn(starts, *self.shape, dtype=torch.float64, generator=generator)
        vectors = vectors.to(self.weight.device)
        length = previous_length = vectors.flatten(1).norm(dim=1)
        for _ in range(steps):
            vectors = vectors / length.clamp(min=1e-300).view(-1, 1, 1, 1)
            vectors = self.apply_adjoint(self.apply_forward(vectors))
            previous_length, length = length, vectors.flatten(1).norm(dim=1)
        change = (length - previous_length).abs() * math.prod(self.shape)
        return (length + (change + (change * (4 * length + change)).sqrt()) / 2).max().sqrt()


def _compute_spectral_norm(matrices: Tensor) -> Tensor:
    if matrices.requires_grad:  # the square root below has no gradient at 0
        return torch.linalg.svdvals(matrices).max()
    # The Gram matrix loses precision in the small singular values, but not in the largest.
    wide = matrices if matrices.shape[-2] <= matrices.shape[-1] else matrices.mH
    return torch.linalg.eigvalsh(wide @ wide.mH).max().clamp_min(0).sqrt()
