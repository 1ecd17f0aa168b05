"""k-NN accuracy on Fashion-MNIST: raw pixels, the untrained encoder, MoCo and PCL.

Arguments, such as `-l 0` or `--set seed=1`, go to both training runs.
"""

import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from ignite_tasks.pcl.knn import compute_knn_accuracy

EXPERIMENT = Path(__file__).parents[1] / "experiments" / "fashion_pcl.py"


def run_training(output_directory: str, name: str, *options: str) -> None:
    command = [
        sys.executable,
        "-m",
        "ignite_tasks",
        "train",
        str(EXPERIMENT),
        "-o",
        output_directory,
    ]
    subprocess.run([*command, "--name", name, *options, *sys.argv[1:]], check=True, stdout=2)
    score = json.loads((Path(output_directory) / name / "log").read_text())[-1]["val/knn_accuracy"]
    print(f"{name:18} {score:.4f}", flush=True)


@torch.no_grad()
def print_baselines() -> None:
    torch.manual_seed(0)  # as the trainer does, so this is the encoder that training starts from
    experiment = runpy.run_path(str(EXPERIMENT))
    model, images, val_set = experiment["model"].eval(), experiment["images"], experiment["val_set"]

    def extract_untrained_features(pixels: torch.Tensor) -> torch.Tensor:
        return torch.cat([model.features(images.on_device(x, x)[0]) for x in pixels.split(256)])

    (bank, bank_labels), (queries, labels) = images.tensors, val_set.tensors
    for name, features in (
        ("pixels", lambda x: x.flatten(1).float()),
        ("untrained", extract_untrained_features),
    ):
        score = compute_knn_accuracy(features(bank), bank_labels, features(queries), labels)
        print(f"{name:18} {score:.4f}", flush=True)


def main() -> None:
    print_baselines()
    with tempfile.TemporaryDirectory() as output_directory:
        run_training(output_directory, "PCL")
        run_training(output_directory, "MoCo", "--set", "clusters=[]")


if __name__ == "__main__":
    main()
