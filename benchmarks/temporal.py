"""Updates with the TIME losses against explicit attention, and training from video files."""

import random

import numpy as np

from benchmarks.commands import time_our_update, time_peer_update
from benchmarks.inputs import Inputs, write_video_dataset
from benchmarks.timing import ON_GPU, Row, time_call
from ignite_tasks.temporal import RandAugment, SegmentClips, Shape, flow_labels
from ignite_tasks.video import VideoFolder

CLASSES, PROFILED_CLIPS = 174, 40
BATCHSIZE, DEPTH, CLOCK = (8, 12, (8, 50)) if ON_GPU else (1, 4, (2, 3))
# On a GPU the warm-up also consumes the batches that were prefetched during compilation.
LOADING_CLOCK = (150, 300) if ON_GPU else (2, 6)
RESIDENT = """
import torch
from benchmarks.resident import build_resident_clips

targets = torch.randint(174, (batchsize,)), torch.randint(9, (batchsize, 7, 196))
dataset = build_resident_clips(batchsize, size, *targets), None
"""


def run_suite(inputs: Inputs):
    directory, videos = inputs.directory, inputs.segment_videos or inputs.by_size["340x256"]
    # The epoch is longer than the timed run, so the loaders are busy until the timer stops.
    data = write_video_dataset(
        directory / "data", videos, len(videos), 2 * BATCHSIZE * sum(LOADING_CLOCK), CLASSES
    )
    recipe = {"data": data, "weights": None, "micro_batchsize": BATCHSIZE} | inputs.settings
    for backbone in ("timesformer", "motionformer", "xvit"):
        shape = {"backbone": backbone, "depth": DEPTH, "batchsize": BATCHSIZE}
        peer_time = time_peer_update(directory, "steps.train_explicit_attention", CLOCK, **shape)
        resident_time = time_our_update(
            directory, "ssv2_timesformer", RESIDENT, CLOCK, **shape, **recipe
        )
        has_target = ON_GPU and backbone == "timesformer"
        yield Row(
            f"{backbone} update, {DEPTH} blocks, batch {BATCHSIZE}",
            peer_time,
            resident_time,
            "2.2x" * has_target,
        )
        if backbone == "timesformer":
            loading_time = time_our_update(
                directory, "ssv2_timesformer", "", LOADING_CLOCK, **shape, **recipe
            )
            yield Row(
                "The same from files, against our bare step",
                resident_time,
                loading_time,
                "0.9x" * ON_GPU,
            )

    random.seed(0)
    clips = SegmentClips(VideoFolder(data), "train", rand_augment=RandAugment())
    loads = [time_call(clips.__getitem__, index % len(clips)) for index in range(PROFILED_CLIPS)]
    flows = [time_call(flow_labels, clip, Shape.patch)[0] for _, (clip, _) in loads]
    yield Row("Loader: decoding and augmenting a clip", None, np.mean([time for time, _ in loads]))
    yield Row("Loader: its flow labels", None, np.mean(flows))
