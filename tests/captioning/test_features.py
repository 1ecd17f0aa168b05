import json
import shutil

import numpy as np
import pytest
import torch
from support import EXPERIMENTS, read_json, run_command, run_training
from torch import nn
from torchvision.models.video import S3D_Weights, s3d

from ignite_tasks.captioning.extraction import videos_by_id, write_features
from ignite_tasks.captioning.extractor import Backbone, Extractor
from ignite_tasks.core.errors import UserError
from ignite_tasks.video import read_frames
from ignite_tasks.video.motion import write_video

CPU = torch.device("cpu")
COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}
CLASSIFIER = """
import torch
from torch import nn
from ignite_tasks import Classifier
from ignite_tasks.video import clip_datasets

batchsize, epoch = 3, 1
dataset = clip_datasets("clips", frames=2, stride=2, crop=16)
layers = nn.Conv3d(3, 12, 1), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(12, 3)
model = Classifier(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""


def write_colours(path, *names):
    """Write a video with one second of each named colour."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_video(
        path, (np.full((32, 48, 3), COLOURS[n], np.uint8) for n in names for _ in range(25))
    )


def build_mean_colour_extractor(rate):
    network = nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(3, 2))
    nn.init.zeros_(network[2].weight), nn.init.zeros_(network[2].bias)
    clip = {"frames": 4, "stride": 2, "short_side": 16, "crop": 16}
    backbone = Backbone(network, clip | {"mean": [10] * 3, "scale": [0.5] * 3}, None)
    return Extractor("run", None, rate, CPU, lambda run, weights: backbone)


def test_each_feature_comes_from_its_timestamp(tmp_path):
    write_colours(tmp_path / "a.mp4", "red", "blue", "green")
    features, duration = build_mean_colour_extractor(rate=2)(tmp_path / "a.mp4")
    expected = np.repeat([COLOURS[name] for name in ("red", "blue", "green")], 2, 0)
    np.testing.assert_allclose(features, (expected - 10) / 2, atol=2)
    assert duration == 3


def test_extraction_resumes_and_refuses_another_rate(tmp_path):
    source, target = tmp_path / "videos", tmp_path / "features"
    write_colours(source / "sub/a.b.MP4", "red")
    (source / "broken.mp4").write_bytes(b"no video")
    failures = write_features(videos_by_id(source), target, build_mean_colour_extractor(1))
    assert [failure.name for failure in failures] == [str(source / "broken.mp4")]
    written = (target / "a.b.npy").stat().st_ino
    write_colours(source / "broken.mp4", "blue", "blue")
    assert write_features(videos_by_id(source), target, build_mean_colour_extractor(1)) == []
    assert np.load(target / "broken.npy").shape == (2, 3)
    assert (target / "a.b.npy").stat().st_ino == written
    with pytest.raises(UserError, match="another rate"):
        write_features(videos_by_id(source), target, build_mean_colour_extractor(2))
    write_colours(source / "a.b.mkv", "red")
    with pytest.raises(UserError, match="would share a.b.npy"):
        videos_by_id(source)


@pytest.mark.slow
@torch.no_grad()
def test_s3d_features_equal_torchvisions_own_pipeline(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "videos").mkdir()
    write_video(tmp_path / "videos/a.mp4", rng.integers(256, size=(25, 32, 48, 3), dtype=np.uint8))
    indices = np.floor(12.5 + (np.arange(16) - 7.5) * 25 / 15).clip(0, 24)
    frames = read_frames(tmp_path / "videos/a.mp4", indices).permute(0, 3, 1, 2)
    clip = S3D_Weights.KINETICS400_V1.transforms()(frames)[None]
    torch.manual_seed(0)
    network = s3d().eval()
    for layer in network.modules():
        if isinstance(layer, nn.Conv3d):  # keeps the activations from vanishing
            nn.init.kaiming_normal_(layer.weight)
    torch.save(network.state_dict(), tmp_path / "s3d.pth")
    run_command("features", "videos", "out", "--weights", "s3d.pth", "-g", -1, cwd=tmp_path)
    expected = network.features(clip).mean((2, 3, 4)).numpy()
    features = np.load(tmp_path / "out/a.npy")
    assert features.shape == (1, 1024)
    assert np.linalg.norm(features - expected) < 0.005 * np.linalg.norm(expected)


@pytest.mark.slow
def test_from_videos_to_captions_with_a_trained_run(tmp_path):
    for name in COLOURS:
        for copy in range(2):
            write_colours(tmp_path / f"clips/{name}/{copy}.mp4", name)
    (tmp_path / "colours.py").write_text(CLASSIFIER)
    classifier = run_training("colours.py", "-l", 0, cwd=tmp_path).run

    rng, annotations = np.random.default_rng(0), {}
    for number in range(12):
        names = rng.choice(list(COLOURS), 3)
        write_colours(tmp_path / f"videos/{number}.mp4", *names)
        sentences = [f"the wall is {name}" for name in names]
        spans = [[0, 1], [1, 2], [2, 3]]
        annotations[f"v_{number}"] = {"duration": 3, "timestamps": spans, "sentences": sentences}
    (tmp_path / "data").mkdir()
    (tmp_path / "data/events.json").write_text(json.dumps(annotations))
    run_command(
        "features", "videos", "data/features", "--run", classifier, "--rate", 2, cwd=tmp_path
    )
    assert np.load(tmp_path / "data/features/0.npy").shape == (6, 12)

    files = {"data": "data", "train_file": "events.json", "val_file": "events.json"}
    small = {"width": 32, "heads": 2, "dropout": 0, "precision": "fp32", "pad_to": 1}
    recipe = {"batchsize": 12, "epoch": 12, "lr": 0.003}
    run = run_training(
        EXPERIMENTS / "youcook2_hcn", "-l", 0, cwd=tmp_path, **files, **small, **recipe
    ).run
    assert read_json(run / "log")[-1]["val/bleu4"] > 0.9

    shutil.rmtree(tmp_path / "data")
    shutil.rmtree(tmp_path / "clips")
    write_colours(tmp_path / "new.mp4", "blue", "red", "green")
    arguments = "predict", run, "new.mp4", "--json", "--set", "events=[[0,1],[1,2],[2,3]]"
    events = json.loads(run_command(*arguments, cwd=tmp_path).stdout)[0]["events"]
    assert [e["sentence"] for e in events] == [f"The wall is {n}" for n in ("blue", "red", "green")]

    state = torch.load(classifier / "best.pt")
    torch.save({key: value + 1 for key, value in state.items()}, classifier / "best.pt")
    assert "has changed since" in run_command(*arguments, cwd=tmp_path, status=2).stderr
