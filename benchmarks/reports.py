"""`report`, on copies of a run of 30 epochs."""

import shutil

from benchmarks.commands import time_our_command, time_training
from benchmarks.inputs import Inputs
from benchmarks.timing import Row


def run_suite(inputs: Inputs):
    directory = inputs.directory
    yield Row("`--help`", None, time_our_command(directory, "--help")["end"])
    _, run = time_training(directory, "demo_lmt", epoch=30)
    for run_count in (10, 1000):
        output_directory = directory / str(run_count)
        for index in range(run_count):
            shutil.copytree(
                run, output_directory / str(index), ignore=shutil.ignore_patterns("*.pt", "*.png")
            )
        for options in ([], ["--html", "page.html"]):
            job = f"`report{' --html' * bool(options)}`, {run_count} runs"
            yield Row(
                job,
                None,
                time_our_command(directory, "report", "-o", output_directory, *options)["end"],
            )
