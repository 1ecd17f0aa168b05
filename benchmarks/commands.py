"""Runs our commands and the peers, each in a process of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import ON_GPU
from ignite_tasks.distributed.context import DistributedContext

ROOT = Path(__file__).parents[1]
WORKERS = DistributedContext(0 if ON_GPU else -1).get_default_worker_count()
Marks = dict[str, float]  # seconds from the launch; the process's `end` is one of them


def build_environment() -> dict[str, str]:
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def time_command(directory: Path, *arguments, env: dict[str, str] | None = None) -> Marks:
    command = [sys.executable, *map(str, arguments)]
    env = build_environment() | (env or {})
    with tempfile.TemporaryFile("w+") as output:
        started = time.time()
        status = subprocess.call(command, cwd=directory, env=env, stdout=output, stderr=output)
        marks = {"end": time.time() - started}
        output.seek(0)
        text = output.read()
    if status not in (0, 128 + signal.SIGTERM):
        raise RuntimeError(f"{' '.join(command)} failed:\n{text[-4000:]}")
    lines = (line.split() for line in text.splitlines() if line.startswith("mark "))
    return marks | {name: float(moment) - started for _, name, moment in lines}


def time_our_command(directory: Path, *arguments, **settings) -> Marks:
    return time_command(directory, "-m", "ignite_tasks", *arguments, *_as_options(settings))


def time_peer(directory: Path, job: str, env: dict[str, str] | None = None, **options) -> Marks:
    """`job` is a module in benchmarks/peers and one of its functions."""
    module, function = job.split(".")
    call = (
        f"import json, sys, benchmarks.peers.{module} as m; m.{function}(**json.loads(sys.argv[1]))"
    )
    return time_command(directory, "-c", call, json.dumps(options, default=str), env=env)


def write_experiment(directory: Path, name: str, added: str) -> Path:
    """Copy the bundled experiments into a new directory, and append `added` to one of them."""
    copy = shutil.copytree(
        ROOT / "experiments", tempfile.mkdtemp(dir=directory), dirs_exist_ok=True
    )
    with (path := Path(copy) / f"{name}.py").open("a") as file:
        file.write(f"\nfrom benchmarks.timing import *\n{added}")
    return path


def time_training(
    directory: Path, recipe: str, added: str = "", env: dict[str, str] | None = None, **settings
) -> tuple[Marks, Path]:
    """train.py on a bundled experiment with `added` lines. Also gives the run directory."""
    path = write_experiment(directory, recipe, added)
    out = path.parent
    arguments = path, "-o", out, "--name", "run", *_as_options(settings)
    return time_command(directory, ROOT / "train.py", *arguments, env=env), out / "run"


def time_our_update(
    directory: Path, recipe: str, added: str, clock: tuple[int, int], **settings
) -> float:
    """Seconds per update, with the default extensions on. `clock` is Stopwatch's arguments."""
    added += f"\nextension = [*globals().get('extension', []), Stopwatch{clock}]"
    return _get_seconds_per_update(time_training(directory, recipe, added, **settings)[0], clock)


def time_peer_update(directory: Path, job: str, clock: tuple[int, int], **options) -> float:
    return _get_seconds_per_update(time_peer(directory, job, clock=clock, **options), clock)


def _get_seconds_per_update(marks: Marks, clock: tuple[int, int]) -> float:
    return (marks["stop"] - marks["start"]) / clock[1]


def _as_options(settings: dict) -> list[str]:
    return [f"--set={name}={value}" for name, value in settings.items()]
