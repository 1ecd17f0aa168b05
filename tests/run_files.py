"""Writes run directories with known contents, for tests that need no training."""

import json
import random

SOURCE = "lr = 0.1\nseed = 0\nepoch = 5\n"


def write_run(path, log=(), evaluation=None, source=SOURCE, record=None, **settings):
    """Write a finished run whose `settings` came from --set, and return `path`."""
    path.mkdir(parents=True)
    full_record = {
        "format": 1,
        "status": "finished",
        "experiment": "example.py",
        "created": 0,
        "starts": [{}],
        "overrides": {name: str(value) for name, value in settings.items()},
        "settings": {"lr": 0.1, "seed": 0, "epoch": 5} | settings,
    }
    (path / "run.json").write_text(json.dumps(full_record | (record or {})))
    (path / "config.py").write_text(source)
    (path / "log").write_text(json.dumps(list(log)))
    if evaluation is not None:
        (path / "evaluation.json").write_text(json.dumps(evaluation))
    return path


def build_log(values, key="val/main/accuracy"):
    return [
        {key: value, "epoch": epoch, "iteration": 100 * epoch, "elapsed_time": 7.0 * epoch}
        for epoch, value in enumerate(values, start=1)
    ]


def write_sweep(output_directory, run_count, seed_count=5, epoch_count=30):
    """Write `run_count` runs of noisy curves, with `seed_count` seeds for each rate."""
    for index in range(run_count):
        generator = random.Random(index)
        lr, seed = (index // seed_count + 1) / 100, index % seed_count
        losses = [2 / (1 + 9 * lr * e) + generator.random() / 5 for e in range(epoch_count)]
        log = [
            {"val/main/loss": loss, **entry}
            for loss, entry in zip(losses, build_log([1 - loss / 2.5 for loss in losses]))
        ]
        evaluation = {"top1": generator.random()}
        write_run(output_directory / f"run-{index}", log, evaluation, lr=lr, seed=seed)
