"""Backbones of each library, the motion features and the feature store."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from ignite_tasks.core.import_context import ImportContext, use_import_context
from ignite_tasks.data import learned
from ignite_tasks.finetune import Backbone
from ignite_tasks.finetune.feature_store import FeatureStore
from ignite_tasks.finetune.flow import estimate_flow
from ignite_tasks.finetune.motion import MotionDescriptor
from ignite_tasks.video.intervals import split_duration
from ignite_tasks.video.motion import _generate_texture

TEXTURE = torch.from_numpy(_generate_texture(np.random.default_rng(0))).permute(2, 0, 1)
SMALL_VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
PROCESSING = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}


def load_and_rebuild(name):
    """Return the backbone, after checking that what a run stores is enough to build it again."""
    stored = learned.start_recording({})
    try:
        backbone = Backbone(name)
        learned.start_recording(stored)
        with use_import_context(ImportContext(restores_weights=True)):
            rebuilt = Backbone(name)
    finally:
        learned.stop_recording()
    assert not rebuilt.compute_probe_output()[0].equal(backbone.compute_probe_output()[0])
    rebuilt.load_state_dict(backbone.state_dict())
    torch.testing.assert_close(rebuilt.compute_probe_output(), backbone.compute_probe_output())
    return backbone


def test_a_timm_model_gets_its_own_size_and_normalisation(timm_directory):
    import timm

    backbone, pixels = load_and_rebuild(timm_directory), TEXTURE[None, :, :32, :32]
    model = timm.create_model(f"local-dir:{timm_directory}", pretrained=True, num_classes=0)
    mean, std = torch.tensor(list(PROCESSING.values()))[..., None, None]
    assert backbone.size == 32
    torch.testing.assert_close(backbone(pixels)[0], model.eval()((pixels / 255 - mean) / std))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["ViT", "VideoMAE"])
def test_a_transformers_model_gets_what_its_processor_gives(tmp_path, family):
    import transformers

    options = SMALL_VIT | {"image_size": 32} | ({"num_frames": 2} if family == "VideoMAE" else {})
    config = getattr(transformers, f"{family}Config")(**options)
    model = transformers.AutoModel.from_config(config).eval()
    crop = (
        {"size": {"shortest_edge": 32}, "crop_size": 32} if family == "VideoMAE" else {"size": 32}
    )
    processor = getattr(transformers, f"{family}ImageProcessor")(**PROCESSING, **crop)
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    backbone, frames = load_and_rebuild(tmp_path), torch.stack(TEXTURE[:, :32].chunk(2, 2))
    images = [Image.fromarray(frame.permute(1, 2, 0).numpy()) for frame in frames]
    hidden = model(**processor(images, return_tensors="pt")).last_hidden_state
    if family == "ViT":
        torch.testing.assert_close(backbone(frames)[0], hidden[:, 0], atol=1e-4, rtol=0)
    else:
        actual = backbone(frames.transpose(0, 1)[None])[0]
        torch.testing.assert_close(actual, hidden.mean(1), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "width"),
    [("mobilenet_v3_small", 224, 1024), ("googlenet", 224, 1024), ("r3d_18", 112, 512)],
)
def test_a_torchvision_model_loses_only_its_classifier(monkeypatch, name, size, width):
    from torchvision import models

    options = {"init_weights": True} if name == "googlenet" else {}
    state = models.get_model(name, **options).state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    backbone = load_and_rebuild(f"torchvision/{name}")
    assert (backbone.size, backbone.compute_probe_output()[0].shape[1]) == (size, width)


@settings(max_examples=20)
@given(st.integers(-4, 4), st.integers(-4, 4))
def test_flow_recovers_a_shift(right, down):
    first = TEXTURE[None, :1] / 255
    flow = estimate_flow(first, first.roll((down, right), (2, 3)))
    assert flow.flatten(2).median(2).values[0].tolist() == pytest.approx([right, down], abs=0.2)


@pytest.mark.parametrize("is_invariant", [True, False])
def test_mirroring_changes_the_motion_features_only_if_it_may(is_invariant):
    frames = TEXTURE[:, None].repeat(1, 5, 1, 1)
    for index in range(5):
        frames[:, index, 20:40, 5 + 2 * index : 25 + 2 * index] = TEXTURE[:, :20, :20]
    descriptor, runs = MotionDescriptor(64, is_invariant), frames[None, :, None]
    difference = (descriptor(runs)[0] - descriptor(runs.flip(-1))[0]).abs().mean()
    assert (difference < 1e-3) == is_invariant


def test_the_store_recomputes_exactly_what_has_changed():
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(12, 4), nn.LeakyReLU(0.1))
    encoder.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    pixels = torch.randint(256, (5, 3, 2, 2), dtype=torch.uint8)

    @torch.no_grad()
    def count_computed():
        store = FeatureStore(encoder, pixels)
        torch.testing.assert_close(store.encode_batch(pixels), encoder(pixels))
        return store.computed_count

    assert [count_computed(), count_computed()] == [5, 0]
    pixels[3, 2, 1, 1] ^= 1
    assert count_computed() == 1
    encoder[2].negative_slope = 0.2
    assert count_computed() == 5
    encoder[1].bias.data[0] += 1e-3
    assert count_computed() == 5
    next(FeatureStore(encoder.requires_grad_(False), pixels).directory.iterdir()).write_bytes(b"")
    assert count_computed() == 1


@given(st.floats(0.04, 1e3), st.floats(0.5, 100))
def test_intervals_cover_a_video_once(duration, interval):
    starts, ends, _ = zip(*split_duration(duration, interval))
    assert starts == (0, *ends[:-1])
    assert ends[-1] == pytest.approx(duration, abs=1e-6)
    assert min(interval / 2, duration) - 1e-5 <= ends[-1] - starts[-1] <= 1.5 * interval + 1e-5
