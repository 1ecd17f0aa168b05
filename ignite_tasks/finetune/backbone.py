"""A pretrained image or video model, with the input size and normalisation that it expects."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from ignite_tasks.core.errors import DataError, RunError, UserError
from ignite_tasks.core.import_context import get_import_context
from ignite_tasks.data.learned import Learned
from ignite_tasks.finetune.libraries import LIBRARIES, resolve_backbone_name

BLOCK_NAME = re.compile(r"(.*?\d+\.(?:[a-z_]+\.\d+\.)?)")


class Backbone(nn.Module):
    """Maps RGB values from 0 to 255 to features.

    A run stores the architecture, so that its later commands neither download nor read `name`.

    Args:
        name: `timm/NAME`, `torchvision/NAME`, a Hugging Face name, or a directory that timm or
            transformers has saved.
        size: The side of the input in pixels. The default is the model's own.

    Attributes:
        clip_length: The number of frames that a video model takes, or None for an image model.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, size: int | None = None) -> None:
        super().__init__()
        if size is not None and (not isinstance(size, int) or size < 1):
            raise UserError(f"`size` must be an integer >= 1 or None, got size={size!r}.")
        self.name, self._loaded = str(name), list[nn.Module]()
        description = Learned("backbone", self._load_pretrained).value
        if description["name"] != self.name:
            raise UserError(
                f"This run has backbone={description['name']}. Start a new run for {self.name}."
            )
        self._library = LIBRARIES[description["library"]]
        if not self._loaded and not get_import_context().restores_weights:
            self._load_pretrained()  # the run has started, but has no snapshot yet
        self.model = (
            self._loaded.pop()
            if self._loaded
            else self._library.build_untrained(description["config"])
        )
        self.size, self.clip_length = size or description["size"], description["clip_length"]
        shape = (3, 1, 1, 1) if self.clip_length else (3, 1, 1)
        for key in ("mean", "std"):
            self.register_buffer(key, 255 * torch.tensor(description[key]).view(shape))
        self.eval()

    def _load_pretrained(self) -> dict[str, Any]:
        library, model_name = resolve_backbone_name(self.name)
        try:
            # Whether a backbone is loaded or built must not change the random state.
            with torch.random.fork_rng(devices=[]):
                model, description = LIBRARIES[library].load_pretrained(model_name)
        except RunError:
            raise
        except Exception as error:  # each library, and each version of it, has its own classes
            reason = str(error).strip().partition("\n")[0]
            raise DataError(f"{library} could not load backbone={self.name}: {reason}") from None
        self._loaded.append(model)
        return {"name": self.name, "library": library, **description}

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the global features and the feature map, if any, of N x 3 (x T) x H x W."""
        return self._library.run_model(self.model, (pixels - self.mean) / self.std)

    @torch.no_grad()
    def compute_probe_output(self) -> tuple[Tensor, Tensor | None]:
        """Return the output for one input, after checking that the model is usable."""
        shape = (1, 3, *([self.clip_length] if self.clip_length else []), self.size, self.size)
        pixels = torch.linspace(0, 255, torch.Size(shape).numel()).view(shape)
        try:
            output, repeated = self(pixels), self(pixels)
        except (RuntimeError, ValueError, AssertionError, TypeError, AttributeError) as error:
            raise UserError(
                f"backbone={self.name} gives no features for an input of shape {list(shape)}: "
                f"{error}"
            ) from None
        if not torch.allclose(output[0], repeated[0], atol=1e-4, equal_nan=True):
            raise UserError(f"backbone={self.name} is random in eval mode, as a masked model is.")
        return output

    def list_layers(self) -> list[list[nn.Parameter]]:
        """Group the parameters by block, from the input to the output.

        Parameters that precede the first numbered block form the first group. Later ones outside
        any block, such as a final normalisation, join the block before them.
        """
        layers: dict[str, list[nn.Parameter]] = {}
        key = ""
        for name, parameter in self.model.named_parameters():
            key = match[1] if (match := BLOCK_NAME.match(name)) else key
            layers.setdefault(key, []).append(parameter)
        return list(layers.values())
