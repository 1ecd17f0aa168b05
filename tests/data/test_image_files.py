import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from ignite_tasks.cli import main
from ignite_tasks.core.errors import BadSample, DataError
from ignite_tasks.data import image_files
from ignite_tasks.data.image_crops import CenterCrops
from ignite_tasks.data.image_files import crop_center, read_image
from ignite_tasks.data.image_folder import ImageFolders
from ignite_tasks.video import read_frames

RAMP = np.arange(48).reshape(6, 8)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_and_frames_follow_their_exif_orientation(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray((5 * RAMP).astype(np.uint8)).save(path := tmp_path / f"1{suffix}", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    assert np.array_equal(read_image(path), expected)
    if suffix != ".tif":
        assert np.array_equal(read_frames(tmp_path, [0])[0], expected)


def test_a_mistyped_exif_tag_does_not_hide_the_orientation(tmp_path):
    # Orientation 6, and XResolution as ASCII instead of a rational.
    entries = bytes.fromhex("0002 0112 0003 00000001 00060000 011a 0002 00000003 37320000 00000000")
    Image.new("RGB", (8, 4)).save(tmp_path / "a.jpg", exif=b"Exif\0\0MM\0*\0\0\0\x08" + entries)
    assert read_image(tmp_path / "a.jpg").shape == (8, 4, 3)


def test_16_bit_frames_keep_their_levels(tmp_path):
    Image.fromarray((5 * 257 * RAMP).astype(np.uint16)).save(tmp_path / "1.png")
    assert np.array_equal(read_frames(tmp_path, [0])[0, ..., 0], 5 * RAMP)


@pytest.mark.parametrize(
    ("name", "pixels", "message"),
    [
        ("a.tif", (RAMP * 10**6).astype(np.int32), "32-bit"),
        ("a.tif", (RAMP - 20).astype(np.int32), "signed"),
        ("a.png", (RAMP * 80).astype(np.uint16), "end at 3760"),
    ],
)
def test_integer_pixels_of_unknown_range_are_refused(tmp_path, name, pixels, message):
    Image.fromarray(pixels).save(tmp_path / name)
    with pytest.raises(BadSample, match=message):
        read_image(tmp_path / name)


@pytest.mark.parametrize("transposed", [False, True])
def test_an_elongated_image_is_cropped_before_it_is_resized(monkeypatch, transposed):
    pixels = torch.zeros(2, 60_000, 3, dtype=torch.uint8)
    pixels[:, 29_997:30_003] = 200
    resize_image = image_files.resize_image

    def resize_within_limit(pixels, height, width):
        assert height * width < 10**6
        return resize_image(pixels, height, width)

    monkeypatch.setattr(image_files, "resize_image", resize_within_limit)
    crop = crop_center(pixels.transpose(0, 1) if transposed else pixels, 256, 224)
    assert crop.equal(torch.full((224, 224, 3), 200, dtype=torch.uint8))


@pytest.fixture
def root(tmp_path):
    for index, name in enumerate(["train/a/0", "train/b/1", "val/a/0", "val/b/3"]):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("L", (6, 4), index).save(tmp_path / f"{name}.png")
    return tmp_path


def test_unsupported_formats_are_counted_and_named(root, capsys):
    for name in ("x.HEIC", "y.heic", "z.CR2"):
        (root / "train/a" / name).touch()
    assert len(ImageFolders(root).split("train")) == 2
    note = capsys.readouterr().err
    assert "3 images are skipped" in note
    assert "2 .heic, 1 .cr2" in note
    assert "train/a/x.HEIC" in note


def test_a_training_image_is_left_out_of_validation(root, capsys):
    shutil.copy(root / "train/b/1.png", root / "val/b")
    (root / "val/a/link.png").symlink_to(root / "train/a/0.png")
    validation = ImageFolders(root).split("val")
    assert validation.paths == [str(root / "val/a/0.png"), str(root / "val/b/3.png")]
    assert validation.labels.tolist() == [0, 1]
    assert "2 of 4 validation files" in capsys.readouterr().err


def test_an_unknown_heading_in_the_class_file_is_refused(root):
    (root / "classes.txt").write_text("species\na\nb")
    with pytest.raises(DataError, match="'species' may be a heading"):
        _ = ImageFolders(root).classes


def test_inspect_counts_and_verifies_images(root, capsys):
    (root / "train/b/broken.png").write_text("broken")
    assert main(["inspect", str(root), "--verify-decode"]) == 2
    report = " ".join(capsys.readouterr().out.split())
    assert "0 1 1 'a' 1 2 1 'b'" in report
    assert "6x4 (4)" in report
    assert "broken.png: not a readable image Decoded 5 files: 1 unreadable" in report


def test_crops_serve_another_split_or_directory(root, tmp_path_factory):
    dataset = CenterCrops(ImageFolders(root).split("val"), 4)
    other = shutil.copytree(root / "train/b", tmp_path_factory.mktemp("other") / "b").parent
    dataset.select_samples("train", None)
    assert dataset.describe(1) == str(root / "train/b/1.png")
    dataset.select_samples(None, other)
    assert [dataset[index][1] for index in range(len(dataset))] == [1]
