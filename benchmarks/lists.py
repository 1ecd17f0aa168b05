"""Start-up time and memory for lists of one and ten times Kinetics' length."""

import json

import numpy as np

from benchmarks.commands import time_training
from benchmarks.inputs import Inputs, write_video_dataset
from benchmarks.timing import Row
from ignite_tasks.video.motion import write_video

MEMORY = """
import json, psutil

def memory(trainer):
    main = psutil.Process()
    loaders = [child.memory_full_info().uss for child in main.children()]
    (trainer.out / "memory").write_text(json.dumps([main.memory_info().rss, max(loaders)]))

extension += [(memory, (20, "iteration")), Stopwatch(20, 1)]
"""


def run_suite(inputs: Inputs):
    video = inputs.directory / "blank.mp4"
    write_video(video, [np.zeros((16, 16, 3), np.uint8)])
    for count in (240_000, 2_400_000):
        data = write_video_dataset(inputs.directory / str(count), [video], 400, count, 400)
        marks, run = time_training(inputs.directory, "demo", MEMORY, data=data)
        main, loader = (size / 2**20 for size in json.loads((run / "memory").read_text()))
        yield Row(f"Start to the first update, {count:,} listed videos", None, marks["first"])
        yield f"With {count:,}: {main:.0f} MB in the main process, {loader:.0f} MB in each loader."
