"""Start to the first update with the compiler on, against Lightning with torch.compile."""

from benchmarks import glore, kinetics
from benchmarks.commands import WORKERS, time_peer, time_training
from benchmarks.inputs import Inputs, write_video_dataset
from benchmarks.timing import ON_GPU, Row

LAYOUT, CROP, BATCHSIZE = ("ResNet-50", 224, 64) if ON_GPU else ("slim", 112, 8)


def run_suite(inputs: Inputs):
    directory = inputs.directory
    write_video_dataset(
        directory / "data", inputs.by_size["340x256"], 1, 2 * BATCHSIZE, glore.CLASSES
    )
    extra_source = kinetics.SLIM * (LAYOUT == "slim") + "extension.append(FirstUpdate(0))"
    settings = glore.build_settings(LAYOUT, BATCHSIZE, CROP) | {"data": "data", "compile": "always"}
    options = {"data": "data", "layout": LAYOUT, "crop": CROP, "batchsize": BATCHSIZE}
    options |= {"precise_bn": 1, "workers": WORKERS, "epochs": 0, "out": "peer", "compile": True}
    # The compiler keeps all its caches under the temporary directory.
    caches = [{"TMPDIR": str(directory / side)} for side in ("a", "b")]
    for side in ("a", "b"):
        (directory / side).mkdir()
    for state in ("cold", "warm"):
        yield Row(
            f"{LAYOUT}: start to the first update, {state} compile cache",
            time_peer(directory, "kinetics.train", caches[0], **options)["first"],
            time_training(directory, "kinetics_r50", extra_source, caches[1], **settings)[0][
                "first"
            ],
        )
