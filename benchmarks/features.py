"""`features` with S3D, against a script with PyAV and torchvision."""

import torch
from torchvision.models.video import s3d

from benchmarks.commands import WORKERS, time_our_command, time_peer
from benchmarks.inputs import Inputs, write_video_dataset
from benchmarks.timing import ON_GPU, Row

FILES, BATCHSIZE = (64, 16) if ON_GPU else (3, 2)


def run_suite(inputs: Inputs):
    directory = inputs.directory
    torch.save(s3d().state_dict(), directory / "s3d.pt")
    options = {"weights": "s3d.pt", "batchsize": BATCHSIZE, "workers": WORKERS}
    for size, videos in inputs.by_size.items():
        write_video_dataset(directory / size, videos, FILES, 0, 1)
        yield Row(
            f"`features`, {FILES} videos at {size}",
            time_peer(directory, "clips.features", videos=size, out=f"peer-{size}", **options)[
                "end"
            ],
            time_our_command(directory, "features", size, f"ours-{size}", "--weights", "s3d.pt")[
                "end"
            ],
        )
