"""Running the real commands, and reading what they leave."""

import csv
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from forked import Forked

ROOT = Path(__file__).parents[1]
EXPERIMENTS = ROOT / "experiments"
SHARED = ROOT.parent / "shared" / "data"
TIMINGS = ("elapsed_time", "samples_per_second", "data_wait")

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the real data files are absent")


def start_command(*arguments, cwd, env=None, launcher=(), **options):
    """Start `ignite-tasks ARGUMENTS` from this checkout."""
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | (env or {})
    if not launcher and not options:
        return Forked([str(argument) for argument in arguments], cwd, env)
    return subprocess.Popen(
        [sys.executable, *launcher, "-m", "ignite_tasks", *map(str, arguments)],
        cwd=cwd,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def wait_for_exit(process, status=0, timeout=300):
    """Wait for a command and check its exit status. `.run` is the path that it printed last."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, f"exit {process.returncode}\n{stdout}\n{stderr}"
    result = subprocess.CompletedProcess(process.args, status, stdout, stderr)
    last = stdout.rstrip().rpartition("\n")[2]
    result.run = Path(last.removeprefix("Result: ")) if last.startswith("Result: ") else None
    return result


def run_command(*arguments, cwd, status=0, env=None):
    result = wait_for_exit(start_command(*arguments, cwd=cwd, env=env), status)
    result.run = result.run and Path(cwd) / result.run
    return result


def run_training(experiment, *options, cwd, status=0, env=None, **settings):
    """Train on the CPU, unless `options` has a -g. Keyword arguments become --set."""
    overrides = [part for name, value in settings.items() for part in ("--set", f"{name}={value}")]
    return run_command(
        "train", experiment, "-g", -1, *options, *overrides, cwd=cwd, status=status, env=env
    )


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(world_size, *arguments, cwd, env=None):
    """Start the ranks of a job as torchrun does. That is much faster than `-g -1,-1`."""
    job = {
        "WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
    }
    variables = [
        job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} | (env or {})
        for rank in range(world_size)
    ]
    return [start_command(*arguments, cwd=cwd, env=rank_variables) for rank_variables in variables]


def run_on_ranks(world_size, *arguments, cwd, status=0, env=None):
    """Run a command on the CPU, and return rank 0's result."""
    processes = start_ranks(world_size, *arguments, "-g", -1, cwd=cwd, env=env)
    try:
        result, *_ = [wait_for_exit(process, status) for process in processes]
    finally:
        for process in processes:
            process.kill()
    result.run = result.run and Path(cwd) / result.run
    return result


def read_json(path):
    def reject_constant(constant):
        raise AssertionError(f"{path} holds {constant}")

    return json.loads(Path(path).read_text(), parse_constant=reject_constant)


def read_log(run):
    """The log without its timings."""
    entries = read_json(run / "log")
    return [{k: v for k, v in entry.items() if not k.endswith(TIMINGS)} for entry in entries]


def read_checkpoint(run, name="model.pt"):
    return torch.load(run / name, weights_only=True)


def assert_same_run(run, other):
    assert read_log(run) == read_log(other)
    torch.testing.assert_close(read_checkpoint(run), read_checkpoint(other), rtol=0, atol=0)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"The condition was not met within {seconds} s."
        time.sleep(0.02)


def fill_for_checks(module):
    """The fixed weights with which the published code's check values were measured."""
    for key, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            wave = build_sine_tensor(tensor.shape, sum(key.encode()))
            if key.endswith("weight") and tensor.ndim >= 2:
                tensor.copy_(wave / tensor[0].numel() ** 0.5)
            else:
                tensor.copy_(0.1 * wave + key.endswith(("weight", "running_var")))
    return module


def build_sine_tensor(shape, offset=0):
    index = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return torch.sin(index**2 + offset).view(shape)


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def run_script(path, *inputs, status=0):
    """Run an exported script where importing this project, torch or Pillow fails."""
    blocked = "dict.fromkeys(['torch', 'ignite_tasks', 'extensions', 'PIL'])"
    code = (
        f"import runpy, sys; sys.modules.update({blocked}); sys.argv.pop(0); "
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    command = [sys.executable, "-I", "-c", code, path, *inputs]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)
