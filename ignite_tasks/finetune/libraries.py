"""Loads models from timm, torchvision and transformers, behind one interface."""

import json
import math
from pathlib import Path
from typing import Any, Protocol, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from ignite_tasks.core.errors import DataError, UserError, format_truncated_list, import_extra

EXTRA = "finetune"
TORCHVISION_CLIP_LENGTH = 16
PROBE_SIDE = 256


class Description(TypedDict):
    """All that is needed to build a backbone without its files. JSON can hold it."""

    config: dict[str, Any]
    size: int
    mean: list[float]  # of pixels in [0, 1]
    std: list[float]
    clip_length: int | None  # the frames that a video model takes; None for an image model


class Library(Protocol):
    def load_pretrained(self, name: str) -> tuple[nn.Module, Description]: ...

    def build_untrained(self, config: dict[str, Any]) -> nn.Module: ...

    def run_model(self, model: Any, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return N x D global features and, if the model has one, its N x C x H x W feature map."""


def _split_tokens(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the class token, or else the mean, and the square grid that ends the sequence."""
    side = math.isqrt(tokens.shape[1])
    grid = tokens[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
    return tokens[:, 0] if tokens.shape[1] > side * side else tokens.mean(1), grid


class Timm:
    def load_pretrained(self, name: str) -> tuple[nn.Module, Description]:
        timm, options = import_extra("timm", EXTRA), {}
        if Path(name).is_dir():
            options = json.loads(Path(name, "config.json").read_bytes()).get("model_args", {})
            name = f"local-dir:{name}"
        model = timm.create_model(name, pretrained=True, num_classes=0)
        data = timm.data.resolve_model_data_config(model)
        config = {"model_name": model.pretrained_cfg["architecture"], **options, "num_classes": 0}
        if not name.startswith("local-dir:") and (tag := model.pretrained_cfg.get("tag")):
            config["model_name"] += f".{tag}"  # a tag may imply an input size
        mean, std = list(data["mean"]), list(data["std"])
        size = data["input_size"][-1]
        return model, Description(config=config, size=size, mean=mean, std=std, clip_length=None)

    def build_untrained(self, config: dict[str, Any]) -> nn.Module:
        return import_extra("timm", EXTRA).create_model(**config)

    def run_model(self, model: Any, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        features = model.forward_features(inputs)
        pooled = model.forward_head(features, pre_logits=True)
        if not isinstance(features, Tensor):
            return pooled, None
        if features.ndim == 3:
            return pooled, _split_tokens(features)[1]
        is_channels_last = getattr(model, "output_fmt", None) == "NHWC"
        return pooled, features.permute(0, 3, 1, 2) if is_channels_last else features


class Torchvision:
    def load_pretrained(self, name: str) -> tuple[nn.Module, Description]:
        from torchvision import models

        is_video = name in models.list_models(models.video)
        if not is_video and name not in models.list_models(models):
            raise UserError(f"torchvision has no classification model {name!r}.")
        weights = models.get_model_weights(name).DEFAULT
        model, transform = models.get_model(name, weights=weights), weights.transforms()
        config: dict[str, Any] = {"name": name}
        if hasattr(model, "transform_input"):  # GoogLeNet's and Inception's weights imply these
            config |= {"transform_input": model.transform_input, "init_weights": False}
        return self._remove_classifier(model), Description(
            config=config,
            size=transform.crop_size[0],
            mean=list(transform.mean),
            std=list(transform.std),
            clip_length=TORCHVISION_CLIP_LENGTH if is_video else None,
        )

    def build_untrained(self, config: dict[str, Any]) -> nn.Module:
        from torchvision import models

        return self._remove_classifier(models.get_model(**config))

    def _remove_classifier(self, model: Any) -> nn.Module:
        for name in ("aux_logits", "aux1", "aux2", "AuxLogits"):
            if hasattr(model, name):
                setattr(model, name, None)
        layer_types = nn.Linear | nn.Conv2d | nn.Conv3d
        names = [name for name, layer in model.named_modules() if isinstance(layer, layer_types)]
        model.set_submodule(names[-1], nn.Identity())
        return model

    def run_model(self, model: Any, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        return model(inputs), None


class Transformers:
    def load_pretrained(self, name: str) -> tuple[nn.Module, Description]:
        transformers = import_extra("transformers", EXTRA)
        model, loading = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
        if missing := [key for key in loading["missing_keys"] if "pooler" not in key]:
            raise DataError(f"{name} lacks the tensors {format_truncated_list(sorted(missing))}.")
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        size, mean, std = _measure_preprocessing(processor)
        config = json.loads(model.config.to_json_string(use_diff=False))
        clip_length = config.get("num_frames")
        return self._select_encoder(model), Description(
            config=config, size=size, mean=mean, std=std, clip_length=clip_length
        )

    def build_untrained(self, config: dict[str, Any]) -> nn.Module:
        transformers = import_extra("transformers", EXTRA)
        parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(dict(config))
        return self._select_encoder(transformers.AutoModel.from_config(parsed, dtype=torch.float32))

    def _select_encoder(self, model: Any) -> nn.Module:
        model = getattr(model, "vision_model", model)  # CLIP and its like also have a text model
        pooler = getattr(model, "pooler", None)
        if isinstance(pooler, nn.Module) and list(pooler.parameters()):
            model.pooler = None  # a classifier's file has no weights for it
        return model

    def run_model(self, model: Any, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        if inputs.ndim == 5:
            return model(pixel_values=inputs.transpose(1, 2)).last_hidden_state.mean(1), None
        hidden = model(pixel_values=inputs).last_hidden_state
        return _split_tokens(hidden) if hidden.ndim == 3 else (hidden.mean((2, 3)), hidden)


def _measure_preprocessing(processor: Any) -> tuple[int, list[float], list[float]]:
    """Return the size, mean and std from the processor's outputs, since its options vary."""
    colors = np.array([[0, 0, 0], [255, 255, 255], [255, 0, 0]], np.uint8)
    images = [np.tile(color, (PROBE_SIDE, PROBE_SIDE, 1)) for color in colors]
    pixels = processor(images, return_tensors="pt")["pixel_values"]
    size = pixels.shape[-1]
    black, white, red = pixels[..., pixels.shape[-2] // 2, size // 2].reshape(3, 3).double()
    if pixels.shape[-2] != size or not torch.isclose(red[0], white[0], atol=1e-3):
        raise UserError(f"{type(processor).__name__} does not give square RGB images.")
    std = 1 / (white - black)
    return size, (-black * std).round(decimals=5).tolist(), std.round(decimals=5).tolist()


LIBRARIES: dict[str, Library] = {
    "timm": Timm(),
    "torchvision": Torchvision(),
    "transformers": Transformers(),
}


def resolve_backbone_name(name: str) -> tuple[str, str]:
    """Return the key in LIBRARIES, and the model's name or directory for that library."""
    if (path := Path(name).expanduser()).is_dir():
        if not (path / "config.json").is_file():
            raise DataError(f"backbone={name} is a directory without a config.json.")
        is_timm = "architecture" in json.loads((path / "config.json").read_bytes())
        return "timm" if is_timm else "transformers", str(path)
    owner, separator, model_name = name.partition("/")
    if owner in ("timm", "torchvision") and separator:
        return owner, model_name
    if owner in ("", ".", "..", "~") or "/" in model_name or path.exists():
        raise DataError(f"backbone={name} is not a model's directory.")
    if separator:
        return "transformers", name
    from torchvision.models import list_models

    is_timm = import_extra("timm", EXTRA).is_model(name)
    if is_timm == (name in list_models()):
        raise UserError(
            f"backbone={name} is a model of {'both timm and' if is_timm else 'neither timm nor'} "
            f"torchvision. Write timm/{name}, torchvision/{name}, a Hugging Face name such as "
            "facebook/dinov2-small, or a directory."
        )
    return "timm" if is_timm else "torchvision", name
