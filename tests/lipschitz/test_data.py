import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from scipy.io import loadmat, savemat

from ignite_tasks import lipschitz
from ignite_tasks.core.errors import DataError
from ignite_tasks.data import BadSample
from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.data.resident import is_resident
from ignite_tasks.lipschitz.prediction import read_image


@pytest.mark.parametrize(
    ("subdirectory", "name", "zipped"),
    [
        (".", "{}-{}-idx{}-ubyte", False),
        (".", "{}-{}-idx{}-ubyte.gz", True),
        (".", "{}-{}-idx{}-ubyte.gz", False),
        (".", "{}-{}.idx{}-UBYTE", False),
        ("MNIST/raw", "{}-{}-idx{}-ubyte", True),
    ],
)
def test_idx_files(tmp_path, write_mnist, subdirectory, name, zipped):
    images = write_mnist(tmp_path / subdirectory, name, zipped)
    train, test = lipschitz.mnist(tmp_path)
    assert (len(train), len(test)) == (20, 6)
    assert is_resident(DatasetAdapter(train))
    assert train.tensors[0].dtype == torch.uint8
    pixels, label = train.on_device(*train[13])
    assert torch.equal(pixels[0], images[13] / 255)
    assert label == 3


@pytest.mark.parametrize(
    ("zipped", "corrupt", "message"),
    [
        (False, lambda content: content[:-5], "truncated"),
        (True, lambda content: content[:-5], "Cannot read"),
        (False, lambda content: b"<html>Not found</html>", "not an IDX file"),
        (False, lambda content: content[:7] + b"\x13" + content[8:-1], "20 images and 19 labels"),
        (False, lambda content: content[:-1] + b"\x0b", "label 11"),
    ],
)
def test_corrupt_idx_files(tmp_path, write_mnist, zipped, corrupt, message):
    write_mnist(tmp_path, zipped=zipped)
    path = tmp_path / "train-labels-idx1-ubyte"
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(DataError, match=message):
        len(lipschitz.mnist(tmp_path)[0])


def test_absent_and_ambiguous_directories(tmp_path, write_mnist):
    train, _ = lipschitz.mnist(tmp_path / "absent")
    with pytest.raises(DataError, match="absent does not exist"):
        len(train)
    write_mnist(tmp_path / "MNIST/raw")
    write_mnist(tmp_path / "FashionMNIST/raw")
    with pytest.raises(DataError, match="Set `data` to one"):
        len(lipschitz.mnist(tmp_path)[0])


def test_downloads_go_through_torchvision_once(tmp_path, monkeypatch, write_mnist, svhn_directory):
    monkeypatch.setenv("IGNITE_TASKS_CACHE", str(tmp_path / "cache"))
    calls = []

    def download_fashion_mnist(root, download):
        calls.append(download)
        write_mnist(tmp_path / root / "FashionMNIST/raw")

    def download_svhn(root, download, split):
        (tmp_path / root).mkdir()
        (svhn_directory / f"{split}_32x32.mat").rename(tmp_path / root / f"{split}_32x32.mat")

    def raise_network_error(root, download):
        raise RuntimeError("no route")

    for name, fake in (
        ("FashionMNIST", download_fashion_mnist),
        ("SVHN", download_svhn),
        ("MNIST", raise_network_error),
    ):
        monkeypatch.setattr(torchvision.datasets, name, fake)
    splits = lipschitz.mnist(source="fashion-mnist")
    assert not calls
    assert [len(split) for split in (*splits, *lipschitz.svhn())] == [20, 6, 8, 2]
    assert calls == [True]
    with pytest.raises(DataError, match="no route\nUse --set data=DIRECTORY"):
        len(lipschitz.mnist()[0])


def test_svhn(svhn_directory):
    images, labels = lipschitz.svhn(svhn_directory)[0].tensors
    assert labels.tolist() == [0, 9, 8, 7, 6, 0, 9, 8]
    extra = loadmat(svhn_directory / "extra_32x32.mat")["X"]
    assert np.array_equal(images[6].permute(1, 2, 0), extra[..., 1])
    (svhn_directory / "extra_32x32.mat").unlink()
    assert len(lipschitz.svhn(svhn_directory, extra=False)[0]) == 5
    with pytest.raises(DataError, match="extra=False"):
        len(lipschitz.svhn(svhn_directory)[0])


def test_corrupt_svhn(svhn_directory):
    path, images = svhn_directory / "test_32x32.mat", np.zeros((32, 32, 3, 2), np.uint8)
    for content, message in (
        ({"X": images}, "must contain"),
        ({"X": images, "y": [0, 1]}, "1 to 10"),
    ):
        savemat(path, content)
        with pytest.raises(DataError, match=message):
            len(lipschitz.svhn(svhn_directory)[1])
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(DataError, match="as a MATLAB file"):
        len(lipschitz.svhn(svhn_directory)[1])


def test_image_modes_and_orientations(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 6), np.uint8)
    plain, exif = Image.fromarray(pixels), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    for mode in ("L", "RGB", "RGBA", "P"):
        plain.convert(mode).save(tmp_path / f"{mode}.png")
    plain.save(tmp_path / "plain.BMP")
    plain.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(pixels.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for path in tmp_path.iterdir():
        for channels in (1, 3):
            image, size = read_image(path, (channels, 4, 6))
            assert torch.equal(image, torch.tensor(pixels).expand(channels, 4, 6) / 255), path
            assert size == (6, 4)
    path.write_text("no image")
    with pytest.raises(BadSample, match="not a readable image"):
        read_image(path, (1, 4, 6))
