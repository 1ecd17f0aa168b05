"""Runs the `gpu` tests, a check of each family of experiments and the headline benchmarks."""

import argparse
import importlib
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import glore
from benchmarks.__main__ import format_duration
from benchmarks.commands import ROOT, build_environment, write_experiment
from benchmarks.families import Family, list_families
from benchmarks.inputs import Inputs
from benchmarks.timing import Row
from ignite_tasks.core.processes import count_usable_cores

PARTS = ("tests", "checks", "benchmarks")
# How many of its first rows each suite contributes.
HEADLINE_ROW_COUNTS = {"glore": 3, "temporal": 1, "pcl": 1, "lipschitz": 1, "captioning": 1}
# These GloRe updates compile beside the checks, so that timing them starts from a warm cache.
PRECOMPILED_VARIANTS = ("fused", "expert")
VARIANT_MEMORY_GIB = 24
TEST_MEMORY_GIB = 10
CORES_PER_JOB = 2
# Enough updates to pass the warm-up, so that the check includes a captured one.
CHECK_ADDITIONS = """
import atexit, torch
from ignite_tasks.training import builder, cuda_graph

builder.CHECK_BATCHES = cuda_graph.WARM_UP_UPDATES + 2
atexit.register(lambda: print(f"peak {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB"))
"""


class Result(NamedTuple):
    name: str
    has_passed: bool
    details: str
    seconds: float


class MemoryBudget:
    """Runs jobs concurrently while their GPU memory fits. Most of a check's time is compilation."""

    def __init__(self, gibibytes: float) -> None:
        self._total = self._free = gibibytes
        self._condition = threading.Condition()

    def run_job(self, name: str, gibibytes: float, job: Callable[[], str]) -> Result:
        gibibytes = min(gibibytes, self._total)
        with self._condition:
            self._condition.wait_for(lambda: self._free >= gibibytes)
            self._free -= gibibytes
        try:
            return run_job(name, job)
        finally:
            with self._condition:
                self._free += gibibytes
                self._condition.notify_all()


def run_job(name: str, job: Callable[[], str]) -> Result:
    start_time = time.monotonic()
    try:
        has_passed, details = True, job()
    except RuntimeError as error:
        print(f"{name} failed:\n{error}", file=sys.stderr)
        has_passed, details = False, str(error).strip().splitlines()[-1][:120]
    result = Result(name, has_passed, details, time.monotonic() - start_time)
    print(f"{name}: {details} ({result.seconds:.0f} s)", file=sys.stderr, flush=True)
    return result


def run_python(*arguments: object, cwd: Path) -> str:
    env = build_environment() | {"TORCHINDUCTOR_COMPILE_THREADS": str(2 * CORES_PER_JOB)}
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(
        command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if process.returncode:
        raise RuntimeError(process.stdout[-20_000:])
    return process.stdout


def run_tests() -> str:
    process_count = max(1, count_usable_cores() // 3)
    arguments = (
        "-m",
        "pytest",
        "-m",
        "gpu",
        "-n",
        process_count,
        "--dist",
        "worksteal",
        "-q",
        "--tb=short",
    )
    return run_python(*arguments, cwd=ROOT).splitlines()[-1].partition(" in ")[0]


def check_family(family: Family, directory: Path) -> str:
    path = write_experiment(directory, family.experiment, CHECK_ADDITIONS)
    overrides = [f"--set={name}={value}" for name, value in family.settings.items()]
    output = run_python(
        ROOT / "train.py", path, "--check", "-g", 0, "-l", CORES_PER_JOB, *overrides, cwd=directory
    )
    if "cuda_graph is off" in output:
        raise RuntimeError(output + re.findall("cuda_graph is off.*", output)[0])
    return f"{re.findall(r'Device: .*?, (.*)', output)[0]}; {output.splitlines()[-1]}"


def create_inputs(directory: Path) -> Inputs:
    return Inputs(Path(tempfile.mkdtemp(dir=directory)), [], [], None, {})


def precompile_variant(time_update: Callable[[], float]) -> str:
    time_update()  # the GPU is shared, so the time is discarded
    return "compiled and ran"


def format_next_row(rows: Iterator[Row]) -> str:
    row = next(rows)
    times = f"{format_duration(row.ours)} against {format_duration(row.peer)}"
    return f"{row.job}: {times}, {row.peer / row.ours:.2f}x"


def run_headline_benchmarks(suite: str, directory: Path) -> Iterator[Result]:
    rows = importlib.import_module(f"benchmarks.{suite}").run_suite(create_inputs(directory))
    for _ in range(HEADLINE_ROW_COUNTS[suite]):
        yield (result := run_job(f"Benchmark `{suite}`", partial(format_next_row, rows)))
        if not result.has_passed:  # the error has ended the suite's generator
            break


def iterate_results(parts: list[str], directory: Path) -> Iterator[Result]:
    jobs = [("`gpu` tests", TEST_MEMORY_GIB, run_tests)] if "tests" in parts else []
    if "benchmarks" in parts:
        layout, batchsize, _ = glore.CASES[0]
        clock = glore.CLOCK[0], 1
        timers = glore.build_timers(create_inputs(directory), layout, batchsize, clock)
        for variant in PRECOMPILED_VARIANTS:
            job = partial(precompile_variant, timers[variant])
            jobs.append((f"Compile the {variant} GloRe update", VARIANT_MEMORY_GIB, job))
    for family in list_families(directory) if "checks" in parts else ():
        job = partial(check_family, family, directory)
        jobs.append((f"`--check` {family.experiment}", family.memory_gib, job))
    budget = MemoryBudget(torch.cuda.mem_get_info()[0] / 2**30)
    with ThreadPoolExecutor(max(1, len(jobs) if count_usable_cores() >= 16 else 2)) as executor:
        yield from executor.map(lambda job: budget.run_job(*job), jobs)
    for suite in HEADLINE_ROW_COUNTS if "benchmarks" in parts else ():  # alone on the GPU
        yield from run_headline_benchmarks(suite, directory)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check_gpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parts = parser.parse_args().parts
    if not torch.cuda.is_available():
        print("There is no GPU that torch can use, so nothing was checked.")
        return 0
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        results = list(iterate_results(parts, Path(directory)))
    print(
        f"{torch.cuda.get_device_name()}, {count_usable_cores()} cores, torch {torch.__version__}\n"
    )
    print("| Check | Status | Result | Seconds |\n|---|---|---|---|")
    for name, has_passed, details, seconds in results:
        print(f"| {name} | {'passed' if has_passed else 'FAILED'} | {details} | {seconds:.0f} |")
    print(f"\nTotal: {time.monotonic() - start_time:.0f} s")
    return 0 if all(result.has_passed for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
