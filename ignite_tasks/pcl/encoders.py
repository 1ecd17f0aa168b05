"""Any torchvision classifier as an encoder: its last linear layer becomes the head."""

from torch import Tensor, nn

from ignite_tasks.core.errors import UserError, format_suggestion
from ignite_tasks.pcl.layers import DeterministicAdaptiveAvgPool2d

HEAD_ATTRIBUTES = ("fc", "classifier", "heads", "head")
ARCHITECTURES_WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")
QUERY_PREFIX, KEY_PREFIX = "encoder_q.", "encoder_k."
QUEUE_KEYS = ("queue", "queue_ptr", "queue_labels", "queue_indices")


def build_backbone(arch: str | nn.Module) -> nn.Module:
    """Build an untrained torchvision model by name. A module is returned unchanged."""
    if isinstance(arch, nn.Module):
        return arch
    from torchvision import models

    if arch not in (model_names := models.list_models(models)):
        raise UserError(
            f"arch={arch!r} is not a torchvision classifier."
            + format_suggestion(str(arch), model_names)
        )
    has_auxiliary_heads = arch in ARCHITECTURES_WITH_AUXILIARY_HEADS
    options = {"aux_logits": False, "init_weights": True} if has_auxiliary_heads else {}
    network = models.get_model(arch, **options)
    if isinstance(network, models.SqueezeNet):  # its classifier is a convolution
        linear = nn.Linear(network.classifier[1].in_channels, network.num_classes)
        network.classifier = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear)
    return network


def find_head(network: nn.Module) -> tuple[str, int]:
    """Return the name of the last linear layer, and its number of input features."""
    layers = [
        (name, module.in_features)
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear) and name.partition(".")[0] in HEAD_ATTRIBUTES
    ]
    if not layers:
        raise UserError(
            f"arch={type(network).__name__} has no nn.Linear under any of the attributes "
            f"{', '.join(HEAD_ATTRIBUTES)}. The network must end in one."
        )
    return layers[-1]


def build_projection_head(feature_count: int, dimensions: int, mlp: bool) -> nn.Module:
    output_layer = nn.Linear(feature_count, dimensions)
    if not mlp:
        return output_layer
    return nn.Sequential(nn.Linear(feature_count, feature_count), nn.ReLU(), output_layer)


def remove_head(state: dict[str, Tensor], head: str) -> dict[str, Tensor]:
    """Return `state` without the entries of the submodule named `head`."""
    return {key: value for key, value in state.items() if not key.startswith(f"{head}.")}


def extract_query_encoder(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a checkpoint's query encoder under torchvision's keys, or {} if it has none."""
    return {
        key.removeprefix(QUERY_PREFIX): value
        for key, value in state.items()
        if key.startswith(QUERY_PREFIX)
    }


def is_pretraining_key(key: str) -> bool:
    """Whether `key` belongs to the encoders or the queue of a PCL checkpoint."""
    return key in QUEUE_KEYS or key.startswith((QUERY_PREFIX, KEY_PREFIX))


def extract_features(network: nn.Module, head: str, images: Tensor) -> Tensor:
    """Return the input of the submodule named `head`, in float32."""
    layer = network.get_submodule(head)
    network.set_submodule(head, nn.Identity())
    try:
        return network(images).float()
    finally:
        network.set_submodule(head, layer)


class SmallConvNet(nn.Module):
    """An encoder of three convolutions, for images of 8 to 32 pixels.

    Args:
        channels: The number of input channels.
        stride: The stride of the first convolution. The other two have stride 2.
        width: The number of channels of the first convolution. Each later one doubles it.
    """

    def __init__(self, channels: int = 1, stride: int = 1, width: int = 32) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for out_channels, layer_stride in ((width, stride), (2 * width, 2), (4 * width, 2)):
            convolution = nn.Conv2d(channels, out_channels, 3, layer_stride, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
            channels = out_channels
        self.layers = nn.Sequential(*layers, DeterministicAdaptiveAvgPool2d(2), nn.Flatten())
        self.fc = nn.Linear(4 * channels, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.layers(images))
