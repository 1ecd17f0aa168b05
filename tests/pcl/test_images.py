import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as reference

from ignite_tasks.core.errors import BadSample, DataError, UserError
from ignite_tasks.data import image_views as views
from ignite_tasks.data.image_files import crop_center, read_image, sample_crop_box
from ignite_tasks.data.image_folder import ImageFolders
from ignite_tasks.pcl import LabelledWarmUp, ViewPairs

ADJUSTMENTS = [
    getattr(reference, f"adjust_{name}") for name in ("brightness", "contrast", "saturation", "hue")
]


@given(st.lists(st.permutations(range(4)), min_size=1, max_size=3), st.integers(0, 1000))
def test_colours_match_torchvision(orders, seed):
    torch.manual_seed(seed)
    images = torch.rand(len(orders), 3, 5, 5)
    amounts = torch.rand(len(orders), 4) * 0.8 + torch.tensor([0.6, 0.6, 0.6, -0.4])
    results = views.adjust_colours(images, amounts, torch.tensor(orders))
    for image, result, image_amounts, order in zip(images, results, amounts.tolist(), orders):
        for kind in order:
            image = ADJUSTMENTS[kind](image, image_amounts[kind])
        torch.testing.assert_close(result, image, atol=5e-4, rtol=0)


def test_blur_and_rotation_match_torchvision():
    torch.manual_seed(0)
    images, amounts = torch.rand(2, 3, 20, 20), torch.tensor([0.5, 2.0])
    for image, blurred, rotated, amount in zip(
        images,
        views.apply_blur(images, amounts),
        views.rotate(images, 20 * amounts),
        amounts.tolist(),
    ):
        expected = reference.gaussian_blur(image, 13, amount)
        torch.testing.assert_close(blurred[:, 6:-6, 6:-6], expected[:, 6:-6, 6:-6])
        assert (rotated == reference.rotate(image, 20 * amount)).float().mean() > 0.99


@pytest.mark.parametrize("name", ["v1", "v2"])
def test_each_image_has_its_own_draw(name):
    torch.manual_seed(0)
    image = torch.tensor([0.5, 0.3, 0.2]).view(1, 3, 1, 1) * torch.tensor([1.0, 1, 0.2, 0.2])
    results = views.VIEWS[name](image.expand(1000, 3, 4, 4))
    is_grey = (results.amax(1) - results.amin(1)).amax((1, 2)) < 1e-5
    is_flipped = results[..., 0].mean((1, 2)) < results[..., 3].mean((1, 2))
    assert is_grey.float().mean().item() == pytest.approx(0.2, abs=0.04)
    assert is_flipped.float().mean().item() == pytest.approx(0.5, abs=0.05)
    assert len(results.unique(dim=0)) > 800
    assert 0 <= results.min() <= results.max() <= 1 + 1e-06


@pytest.mark.slow
@pytest.mark.parametrize("name", views.VIEWS)
def test_views_compile_as_one_graph(name):
    on_device, results = ViewPairs(None, name).on_device, []
    pixels = torch.randint(256, (2, 3, 8, 8, 3), dtype=torch.uint8)
    for function in (on_device, torch.compile(on_device, backend="eager", fullgraph=True)):
        torch.manual_seed(0)
        results.append(function(*pixels, torch.arange(3)))
    torch.testing.assert_close(*results)


@given(st.integers(1, 500), st.integers(1, 500))
def test_boxes_lie_inside(height, width):
    top, left, rows, columns = sample_crop_box(height, width, 0.2)
    assert 0 <= top < top + rows <= height
    assert 0 <= left < left + columns <= width


def test_crops_match_torchvision():
    random.seed(0), torch.manual_seed(0)
    pixels = torch.randint(256, (75, 100, 3), dtype=torch.uint8)
    image = pixels.permute(2, 0, 1)
    expected = reference.center_crop(reference.resize(image, 32), 28)
    torch.testing.assert_close(
        crop_center(pixels, 32, 28).permute(2, 0, 1), expected, atol=1, rtol=0
    )
    ours = [sample_crop_box(75, 100, 0.2) for _ in range(1000)]
    theirs = [v2.RandomResizedCrop.get_params(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in ours]
    assert np.mean(ours, 0) == pytest.approx(np.mean(theirs, 0), abs=2)


@pytest.mark.parametrize(
    "name, mode, colour, expected",
    [
        ("a.png", "L", 90, (90, 90, 90)),
        ("a.png", "I;16", 90 * 257, (90, 90, 90)),
        ("a.png", "RGBA", (200, 10, 30, 255), (200, 10, 30)),
        ("a.png", "RGBA", (200, 10, 30, 0), (255, 255, 255)),
        ("a.gif", "RGB", (200, 10, 30), (200, 10, 30)),
        ("a.JPG", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
    ],
)
def test_colour_modes(tmp_path, name, mode, colour, expected):
    Image.new(mode, (6, 4), colour).save(tmp_path / name)
    pixels = read_image(tmp_path / name)
    assert pixels.shape == (4, 6, 3)
    assert pixels[1, 1].tolist() == pytest.approx(expected, abs=2)


def test_exif_rotation(tmp_path):
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6  # the left side is the top
    image.save(tmp_path / "a.jpg", exif=exif)
    pixels = read_image(tmp_path / "a.jpg")
    assert pixels.shape == (32, 16, 3)
    assert pixels[:14].min() > 240
    assert pixels[18:].max() < 15


@pytest.mark.parametrize("kept", [0, 10, 900])
def test_truncated_files(tmp_path, kept):
    path = tmp_path / "a.jpg"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(BadSample, match="a.jpg"):
        read_image(path)


def test_listing(tmp_path, write_images):
    write_images(tmp_path / "train", zebra=1, big_cat=2, empty=0, **{".ipynb_checkpoints": 1})
    write_images(tmp_path / "val", zebra=1, **{"big cat": 1})
    write_images(tmp_path / "test", zebra=1)
    write_images(tmp_path / "other", zebras=1)
    cats = tmp_path / "train" / "big_cat"
    (cats / "01.png").rename(cats / "01.PNG")
    for stray in ("Thumbs.db", "._00.png", "notes.txt"):
        (cats / stray).touch()
    folders = ImageFolders(tmp_path)
    assert folders.classes == ["big_cat", "zebra"]
    labels = {name: folders.split(name).labels.tolist() for name in ("train", "val", "test")}
    assert labels == {"train": [0, 0, 1], "val": [0, 1], "test": [1]}
    assert len(folders.split("train/big_cat", labelled=False)) == 2
    assert len(folders.split("absent", optional=True)) == 0
    for name, message in ("other", "Did you mean 'zebra'"), ("absent", "does not exist"):
        with pytest.raises(DataError, match=message):
            len(folders.split(name))
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbf1 zebra\r\n\r\n2 big cat\r\n")
    assert ImageFolders(tmp_path).split("train").labels.tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    "names", [["2 wheeler", "4 wheeler", "truck"], ["van", "1 axle", "2 axles"], ["label", "cap"]]
)
def test_a_line_that_names_a_folder_is_no_number_or_heading(tmp_path, write_images, names):
    write_images(tmp_path / "train", **dict.fromkeys(names, 1))
    (tmp_path / "classes.txt").write_text("\n".join(names))
    assert ImageFolders(tmp_path).classes == names


def test_the_two_views_differ(tmp_path, write_images):
    write_images(tmp_path / "train", a=1)
    random.seed(0)
    query, key, index = ViewPairs(ImageFolders(tmp_path).split("train"), size=8)[0]
    assert query.shape == key.shape == (8, 8, 3)
    assert not query.equal(key)
    assert index == 0


@pytest.fixture
def warm_up(tmp_path, write_images):
    write_images(tmp_path / "train", a=9, b=12)
    images = ImageFolders(tmp_path).split("train")
    return LabelledWarmUp(images, images, warmup=20, size=8)


def test_labelled_warm_up(warm_up):
    epochs = [warm_up.order(n, 8, np.random.default_rng(n)) for n in range(21)]
    labels = warm_up.labelled.labels
    for steps in epochs[:20]:
        assert np.shape(steps) == (2, 4, 2)
        assert len(np.unique(steps)) == 16
        for step in steps:
            assert sorted(labels[np.array(step)].tolist()) == [[0, 0], [0, 0], [1, 1], [1, 1]]
    assert len(np.unique(epochs[:20])) == 21
    assert epochs[0] != epochs[1]
    assert epochs[20].shape == (6, 4)


def test_warm_up_pairs_are_not_rotated(warm_up):
    white, rows = torch.full((9, 8, 8, 3), 255, dtype=torch.uint8), torch.arange(9)
    assert warm_up.on_device(white, white, rows, rows)[0].min() > 2
    assert warm_up.on_device(white, white, rows)[0].min() < 0


@pytest.mark.parametrize("batch, message", [(3, "batchsize=4"), (6, "batchsize=8"), (20, "has 9")])
def test_batches_that_do_not_fit_the_classes(warm_up, batch, message):
    with pytest.raises(UserError, match=message):
        warm_up.order(0, batch, np.random.default_rng(0))
