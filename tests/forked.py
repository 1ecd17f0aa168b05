"""Starts the real program in a real process, forked from one that has already imported torch.

That saves four seconds a command. Nothing of this project is imported ahead.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["torch", "torch._dynamo", "torchvision", "ignite.engine", "matplotlib.figure", "av", "pytest"]
)


class Forked:
    """The part of Popen that the tests use, and `output()` for a process that still runs."""

    def __init__(self, arguments, cwd, env):
        self.args, self._directory = arguments, tempfile.TemporaryDirectory()
        self._paths = [Path(self._directory.name) / name for name in ("stdout", "stderr")]
        for path in self._paths:
            path.touch()
        self._process = CONTEXT.Process(target=_run, args=(arguments, str(cwd), env, self._paths))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def output(self):
        return tuple(path.read_text() for path in self._paths)

    def communicate(self, timeout=None):
        self.wait(timeout)
        return self.output()

    def send_signal(self, number):
        os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def _run(arguments, cwd, env, paths):
    os.setpgid(0, 0)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in enumerate(paths, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = ["ignite-tasks", *arguments]
    runpy.run_module("ignite_tasks", run_name="__main__")
