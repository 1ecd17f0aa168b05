from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import build_sine_tensor, fill_for_checks
from torch.nn import functional

from ignite_tasks.core.errors import DataError
from ignite_tasks.temporal import Motionformer, Shape, TimeLoss, TimeSformer, XViT
from ignite_tasks.temporal.vit import Attention, Block, ViT
from ignite_tasks.weights import load_weights

SMALL = Shape(frames=4, size=16, patch=8, width=16, depth=2, heads=2, eps=1e-12)
BACKBONES = [TimeSformer, Motionformer, XViT]


def compute_image_features(state, image, shape):
    """The image model, computed straight from the hub's keys."""

    def get_parameters(name):
        return state[f"vit.{name}.weight"], state[f"vit.{name}.bias"]

    def apply_norm(name, x):
        return functional.layer_norm(x, [shape.width], *get_parameters(name), shape.eps)

    def apply_linear(name, x):
        return functional.linear(x, *get_parameters(name))

    x = functional.conv2d(
        image, *get_parameters("embeddings.patch_embeddings.projection"), shape.patch
    )
    x = torch.cat([state["vit.embeddings.cls_token"][0], x.flatten(1).T])
    x = x + state["vit.embeddings.position_embeddings"][0]
    for prefix in (f"encoder.layer.{index}." for index in range(shape.depth)):
        y = apply_norm(prefix + "layernorm_before", x)
        parts = (
            apply_linear(f"{prefix}attention.attention.{n}", y) for n in ("query", "key", "value")
        )
        heads = zip(*(part.chunk(shape.heads, 1) for part in parts))
        y = torch.cat([(q @ k.T / q.shape[1] ** 0.5).softmax(1) @ v for q, k, v in heads], 1)
        x = x + apply_linear(prefix + "attention.output.dense", y)
        y = apply_linear(prefix + "intermediate.dense", apply_norm(prefix + "layernorm_after", x))
        x = x + apply_linear(prefix + "output.dense", functional.gelu(y))
    return apply_norm("layernorm", x)


def build_hub_state():
    torch.manual_seed(0)
    layers = {"embeddings.patch_embeddings.projection": (16, 3, 8, 8), "layernorm": (16,)}
    for prefix in ("encoder.layer.0.", "encoder.layer.1."):
        square = "attention.query", "attention.key", "attention.value", "output.dense"
        layers |= {f"{prefix}attention.{name}": (16, 16) for name in square}
        layers |= {f"{prefix}layernorm_before": (16,), f"{prefix}layernorm_after": (16,)}
        layers |= {f"{prefix}intermediate.dense": (64, 16), f"{prefix}output.dense": (16, 64)}
    sizes = {f"vit.{name}.weight": size for name, size in layers.items()}
    sizes |= {f"vit.{name}.bias": size[:1] for name, size in layers.items()}
    sizes |= {"vit.embeddings.cls_token": (1, 1, 16), "classifier.weight": (5, 16)}
    sizes |= {"vit.embeddings.position_embeddings": (1, 5, 16)}
    return {key: 0.3 * torch.randn(size) for key, size in sizes.items()}


@torch.no_grad()
def assert_still_clip_matches(source, state, shape):
    # In float32, the real ViT's high-norm tokens differ by 1e-3 between orders of summation.
    network = TimeSformer(5, shape).double().eval()
    image = build_sine_tensor((3, shape.size, shape.size))
    state = {key: tensor.double() for key, tensor in state.items()}
    load_weights(TimeLoss(network), source, complete=False)
    network.head = torch.nn.Identity()
    class_token, patches = network.classify_clips(
        image[None, :, None].repeat(1, 1, shape.frames, 1, 1)
    )
    expected = compute_image_features(state, image, shape)
    torch.testing.assert_close(class_token[0], expected[0], atol=1e-8, rtol=0)
    torch.testing.assert_close(patches[0], expected[1:].expand_as(patches[0]), atol=1e-8, rtol=0)


@pytest.mark.slow
def test_real_vit_by_name_gives_the_image_models_features(hub_vit):
    shape = Shape(frames=2, eps=1e-12)
    assert_still_clip_matches("google/vit-base-patch16-224", load_file(hub_vit), shape)


def test_local_directory_gives_the_image_models_features(tmp_path):
    save_file(build_hub_state(), tmp_path / "model.safetensors")
    assert_still_clip_matches(tmp_path, build_hub_state(), SMALL)


@pytest.fixture
def timm_state():
    vit = fill_for_checks(ViT(SMALL, lambda rate: Block(SMALL, Attention(SMALL)), 0))
    return vit.state_dict() | {"head.weight": torch.ones(5, 16), "head.bias": torch.ones(5)}


def save_and_load(model, content, tmp_path, complete=False):
    torch.save(content, tmp_path / "weights.pyth")
    load_weights(model, tmp_path / "weights.pyth", complete)
    return model.network.state_dict()


@pytest.mark.parametrize("backbone", BACKBONES)
def test_image_weights_fill_only_the_vit_and_its_temporal_attention(backbone, timm_state, tmp_path):
    model = TimeLoss(backbone(5, SMALL))
    expected = {key: value.clone() for key, value in model.network.state_dict().items()}
    for key, value in timm_state.items():
        temporal_key = key.replace(".attn", ".temporal_attn").replace(".norm1", ".temporal_norm1")
        if not key.startswith("head"):
            expected[backbone.vit_prefix + key] = value
            expected |= {temporal_key: value} if backbone is TimeSformer else {}
    torch.testing.assert_close(
        dict(save_and_load(model, timm_state, tmp_path)), expected, atol=0, rtol=0
    )
    with pytest.raises(DataError, match="no trained values"):
        save_and_load(model, timm_state, tmp_path, complete=True)


def test_weights_that_do_not_fit_are_refused(timm_state, tmp_path):
    model = TimeLoss(TimeSformer(5, SMALL))
    del timm_state["blocks.1.mlp.fc1.weight"]
    for state in (timm_state, Motionformer(5, SMALL).state_dict(), {"conv": torch.ones(1)}):
        with pytest.raises(DataError, match="lacks"):
            save_and_load(model, state, tmp_path)
    deeper = TimeSformer(5, replace(SMALL, depth=3)).state_dict()
    with pytest.raises(DataError, match="3 blocks"):
        save_and_load(model, deeper, tmp_path)
    with pytest.raises(DataError, match="does not exist"):
        load_weights(model, "results/mistyped", complete=False)


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("prefix", ["", "module.model."])
def test_published_checkpoint(backbone, prefix, tmp_path):
    trained = fill_for_checks(TimeLoss(backbone(5, SMALL)).network).state_dict()
    content = {"model_state": {prefix + k: v for k, v in trained.items()}, "epoch": 34, "cfg": "A"}
    loaded = save_and_load(TimeLoss(backbone(5, SMALL)), content, tmp_path, complete=True)
    torch.testing.assert_close(loaded, trained, atol=0, rtol=0)


def test_baseline_checkpoint_needs_no_extra_heads(tmp_path, capsys):
    trained = fill_for_checks(XViT(5, SMALL)).state_dict()
    loaded = save_and_load(TimeLoss(XViT(5, SMALL)), trained, tmp_path, complete=True)
    torch.testing.assert_close({key: loaded[key] for key in trained}, dict(trained))
    assert "temp_head" in capsys.readouterr().err


@pytest.mark.parametrize("backbone", BACKBONES)
def test_other_sizes_resize_positions_and_time(backbone, tmp_path):
    trained = fill_for_checks(TimeLoss(backbone(5, SMALL)))
    larger = TimeLoss(backbone(5, replace(SMALL, frames=8, size=32)))
    new, old = (
        save_and_load(larger, trained.state_dict(), tmp_path, True),
        trained.network.state_dict(),
    )
    (time,) = (key for key in old if key.endswith(("time_embed", "temp_embed")))
    assert torch.equal(new[time], old[time].repeat_interleave(2, 1))
    new, old = (state[backbone.vit_prefix + "pos_embed"][0] for state in (new, old))
    grid = functional.interpolate(old[1:].T.reshape(1, 16, 2, 2), 4, mode="bicubic")
    torch.testing.assert_close(new, torch.cat([old[:1], grid.reshape(16, 16).T]))


@pytest.mark.parametrize("backbone", BACKBONES)
def test_only_discarded_heads_are_dropped(backbone, timm_state):
    network, unknown = backbone(5, SMALL), {"blocks.0.ls1.gamma": torch.ones(16)}
    hub_state = build_hub_state() | {"vit.pooler.dense.weight": torch.ones(16, 16)}
    with_auxiliary_heads = TimeLoss(backbone(5, SMALL)).state_dict()
    for state in (timm_state, hub_state, with_auxiliary_heads):
        adapted = network.adapt_weights(state | unknown)
        assert adapted.keys() == network.state_dict().keys() | unknown.keys()


def test_projected_value_weights_are_refused_by_a_legacy_motionformer(tmp_path):
    projected = TimeLoss(Motionformer(5, SMALL, legacy_values=False))
    state = projected.state_dict()
    with pytest.raises(DataError, match="trained with legacy_values=False"):
        save_and_load(TimeLoss(Motionformer(5, SMALL)), state, tmp_path)
    unmarked = fill_for_checks(TimeLoss(Motionformer(5, SMALL))).state_dict()
    loaded = save_and_load(projected, unmarked, tmp_path, complete=True)
    assert torch.equal(loaded["head.weight"], unmarked["network.head.weight"])
    assert not projected.load_state_dict(unmarked).missing_keys
