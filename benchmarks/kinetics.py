"""Each stage of a Kinetics run, `prepare` to `predict`, against Lightning and plain scripts.

Training has a second peer, the expert's: Lightning with `channels_last_3d`, `torch.compile`, and
torchcodec on our prepared files.
"""

from pathlib import Path
from typing import NamedTuple

from benchmarks import glore
from benchmarks.commands import (
    ROOT,
    WORKERS,
    time_command,
    time_our_command,
    time_our_update,
    time_peer,
    time_training,
)
from benchmarks.inputs import Inputs, write_video_dataset
from benchmarks.timing import ON_GPU, Row

VIEWS = 10
SLIM = """
from benchmarks.peers.glore import SLIM
from ignite_tasks.glore import GloReResNet

model = Classifier(GloReResNet(400, **SLIM), topk=5)
optimizer = torch.optim.SGD(model.parameters(), lr, momentum, nesterov=True)
"""
PHASE_MARKERS = """
phases = {"trained": 1000, "normalised": 350, "validated": 250, "saved": -200}
extension += [FirstUpdate(2), *(Phase(*phase) for phase in phases.items())]
"""
PHASES = {
    "training": ("saved1", "trained2"),
    "precise BN": ("trained2", "normalised2"),
    "validation": ("normalised2", "validated2"),
    "log and snapshot": ("validated2", "saved2"),
    "whole epoch": ("saved1", "saved2"),
}


class Case(NamedTuple):
    layout: str
    size: str
    crop: int
    batchsize: int
    updates: int  # per epoch
    precise_bn: int  # batches; validation has the same number
    files: int


CASES = [Case("ResNet-50", "340x256", 224, 4, 6, 4, 8), Case("slim", "720p", 112, 8, 24, 8, 8)]
if ON_GPU:
    CASES = [Case("ResNet-50", size, 224, 64, 300, 100, 256) for size in ("340x256", "720p")]


def run_suite(inputs: Inputs):
    for number, case in enumerate(CASES):
        (directory := inputs.directory / str(number)).mkdir()
        samples = case.batchsize * case.updates
        write_video_dataset(
            directory / "data", inputs.by_size[case.size], case.files, samples, glore.CLASSES
        )
        for job, peer_time, our_time, *target in _time_stages(directory, case, inputs.settings):
            yield Row(f"{case.layout}, {case.size}: {job}", peer_time, our_time, *target)


def _time_stages(directory: Path, case: Case, overrides: dict[str, object]):
    yield (
        f"`prepare`, {2 * case.files} videos",
        time_peer(directory, "pyav.prepare", source="data", target="mpeg4")["end"],
        time_our_command(directory, "prepare", "data", "prepared")["end"],
    )

    rows = (directory / "data" / "val.txt").read_text()
    for copy in ("mpeg4", "prepared"):
        (directory / copy / "val.txt").write_text(
            rows * (case.precise_bn * case.batchsize // case.files)
        )

    network = SLIM if case.layout == "slim" else ""
    settings = glore.build_settings(case.layout, case.batchsize, case.crop) | overrides
    settings |= {"data": "prepared", "precise_bn": case.precise_bn}
    common_options = {"layout": case.layout, "crop": case.crop, "batchsize": case.batchsize}
    common_options |= {"workers": WORKERS}
    lightning = common_options | {
        "data": "mpeg4",
        "precise_bn": case.precise_bn,
        "epochs": 2,
        "out": "peer",
    }
    expert = lightning | {"data": "prepared", "out": "expert", "expert": True}
    expert["compile"] = glore.should_compile_expert(overrides)
    plain_marks = time_peer(directory, "kinetics.train", **lightning)
    expert_marks = time_peer(directory, "kinetics.train", **expert)
    our_marks, run = time_training(directory, "kinetics_r50", network + PHASE_MARKERS, **settings)
    for suffix, peer_marks in (("", plain_marks), (", against the expert's", expert_marks)):
        yield f"start to the first update{suffix}", peer_marks["first"], our_marks["first"]
        for phase, (start, end) in PHASES.items():
            job = phase + suffix
            times = (marks[end] - marks[start] for marks in (peer_marks, our_marks))
            yield job, *times, "2.5x" if job == "training" and ON_GPU else ""
    resident_time = time_our_update(
        directory, "kinetics_r50", network + glore.RESIDENT, glore.CLOCK, **settings
    )
    training = our_marks["trained2"] - our_marks["saved1"]
    yield "training, against our bare step", resident_time * case.updates, training, "0.9x" * ON_GPU
    yield (
        "resume to the first update",
        time_peer(directory, "kinetics.train", **lightning)["first"],
        time_command(directory, ROOT / "train.py", "--resume", run)["first"],
    )

    common_options |= {"weights": run / "best.pt"}
    yield (
        f"`evaluate`, {VIEWS} views of {case.files} original videos",
        time_peer(directory, "clips.test", data="data", views=VIEWS, **common_options)["end"],
        time_our_command(directory, "evaluate", run, data="data", clips=VIEWS)["end"],
    )
    files = [path for path in sorted((directory / "data").glob("val*")) if path.suffix != ".txt"]
    for input_files in (files[:1], files * (1 if ON_GPU else 6)):
        yield (
            f"`predict` on {len(input_files)}",
            time_peer(directory, "clips.predict", files=input_files, **common_options)["end"],
            time_our_command(directory, "predict", run, *input_files)["end"],
        )
