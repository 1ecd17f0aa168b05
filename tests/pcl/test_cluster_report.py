"""The clusters of a flat directory of images."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support import read_csv, run_command, run_training

SETTINGS = {"weights": None, "size": 16, "clusters": 3, "epoch": 1, "batchsize": 8, "lr": 1e-5}


def test_evaluate_writes_the_clusters_that_predict_gives(tmp_path, write_images):
    write_images(tmp_path / "colors", red=8, green=6, blue=4)
    (data := tmp_path / "flat").mkdir()
    for path in (tmp_path / "colors").glob("*/*"):
        path.rename(data / f"{path.parent.name}_{path.name}")
    (data / "broken.png").write_text("no image")
    run = run_training("cluster_pcl", "-l", 0, cwd=tmp_path, data="flat", **SETTINGS).run
    run_command("evaluate", run, "-g", -1, "-l", 0, cwd=tmp_path)

    rows, embeddings = read_csv(run / "clusters.csv"), np.load(run / "embeddings.npy")
    clusters = np.array([int(row["cluster"]) for row in rows])
    colors = [row["path"].removeprefix("flat/").partition("_")[0] for row in rows]
    assert colors == [["red", "green", "blue"][cluster] for cluster in clusters]
    centroids = np.stack([embeddings[clusters == cluster].mean(0) for cluster in range(3)])
    distances = np.linalg.norm(embeddings - centroids[clusters], axis=1)
    assert [float(row["distance"]) for row in rows] == pytest.approx(distances, abs=1e-4)
    for cluster in range(3):
        sheet = np.asarray(Image.open(run / f"clusters/cluster_00{cluster}.png").convert("RGB"))
        assert sheet.mean((0, 1)).argmax() == cluster

    shutil.move(data, tmp_path / "moved")
    result = run_command("predict", run, "moved", "--json", "-g", -1, cwd=tmp_path, status=2)
    predictions = [item for item in json.loads(result.stdout) if "error" not in item]
    assert [item["cluster"] for item in predictions] == clusters.tolist()
    assert [item["distance"] for item in predictions] == pytest.approx(distances, abs=1e-4)
