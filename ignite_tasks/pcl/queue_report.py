"""Reports a key queue that is longer than the training set."""

from typing import cast

from extensions.extension import Extension
from ignite_tasks.core.errors import print_note
from ignite_tasks.core.protocols import Trainer
from ignite_tasks.pcl.model import PCL


class QueueReport(Extension):
    """Prints a note before training if the PCL model's queue is longer than the training set."""

    read_only = True
    reads_checkpoints = False

    def trigger(self, trainer: Trainer) -> bool:
        return False

    def initialize(self, trainer: Trainer) -> None:
        model, image_count = cast(PCL, trainer.model), len(trainer.train_set)
        if trainer.rank != 0 or model.negatives <= image_count:
            return
        if model.mask_same_image:
            consequence = "Those keys are masked, so no image is its own negative."
        else:
            consequence = "With mask_same_image=False, every image is its own negative."
        print_note(
            f"negatives={model.negatives} exceeds the {image_count} training images, so the queue "
            f"holds earlier keys of every image. {consequence}"
        )
