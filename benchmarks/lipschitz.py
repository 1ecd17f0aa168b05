"""The MNIST net against Lightning, the trainer's overhead, certificates, and attacks."""

from benchmarks.commands import (
    time_our_command,
    time_our_update,
    time_peer,
    time_peer_update,
    time_training,
)
from benchmarks.inputs import Inputs, write_digit_dataset
from benchmarks.timing import DEVICE, ON_GPU, Row, time_call
from ignite_tasks.lipschitz import Certifier, wide_resnet

CLOCK = (50, 1100)  # within one epoch
MARGIN = ["lmt", "lmt-fc"]
ATTACKED = {"deepfool": (100, 1000), "cw_100_1": (20, 1000 if ON_GPU else 200)}
WITHOUT_STEP = """
class WithoutStep(Observer):
    def initialize(self, trainer):
        batch = next(trainer._iterator.read_extra_batches(1, 0))
        metrics = trainer._updater.run_update(batch, 0)
        trainer._updater.run_update = lambda batch, iteration: metrics


extension = [WithoutStep()]
"""


def run_suite(inputs: Inputs):
    directory, data = (
        inputs.directory,
        write_digit_dataset(inputs.directory / "data", 60_000, 10_000),
    )
    for job, mode, target in (("", ["default"], "10x"), (" with the margin", MARGIN, "8x")):
        yield Row(
            f"MNIST net update{job}, batch 50",
            time_peer_update(directory, "mnist.train", CLOCK, data=data, mode=mode),
            time_our_update(
                directory, "mnist_default", "", CLOCK, data=data, mode=mode, **inputs.settings
            ),
            target if ON_GPU else "2x",
        )
    overhead = time_our_update(directory, "mnist_default", WITHOUT_STEP, CLOCK, data=data)
    yield Row("All of an update but the step", None, overhead, "100 µs")

    _, run = time_training(directory, "mnist_default", data=data, mode=MARGIN, epoch=1)
    yield Row(
        "`evaluate`: certifying 10,000 images",
        None,
        time_our_command(directory, "evaluate", run, attacks=[])["end"],
    )
    network = wide_resnet().to(DEVICE)
    yield Row("The bound of WideResNet-16-4", None, time_call(Certifier, network, (3, 32, 32))[0])
    for name, counts in ATTACKED.items():
        for count in counts:
            options = {"data": data, "weights": run / "model.pt", "name": name, "count": count}
            yield Row(
                f"`evaluate` with {name} on {count}, against Foolbox",
                time_peer(directory, "attacks.run_attack", **options)["end"],
                time_our_command(
                    directory, "evaluate", run, attacks=[name], attacked=count, nograd=True
                )["end"],
            )
    sampled = time_our_command(directory, "evaluate", run, attacks=["deepfool"], attacked=100)[
        "end"
    ]
    yield Row("`evaluate` with deepfool and sampled gradients on 100", None, sampled)
