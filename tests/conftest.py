import os
import signal
import uuid

import pytest
import torch
from hypothesis import settings
from hypothesis.internal import constants_ast
from hypothesis.internal.conjecture import providers
from torch.utils.data import TensorDataset

import extensions
import ignite_tasks

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
# Hypothesis also draws the literals of imported modules, so examples would follow the test order.
providers.HypothesisProvider._local_constants = constants_ast.Constants()

# Tests run side by side, and threads that spin for a busy core are far slower than one thread.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Under `nohup`, the commands would inherit an ignored SIGHUP.
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["IGNITE_TASKS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def session_queue(tmp_path_factory):
    """For runs that module and session fixtures start."""
    os.environ["IGNITE_TASKS_QUEUE"] = str(tmp_path_factory.mktemp("queue"))


@pytest.fixture(autouse=True)
def private_queue(monkeypatch):
    directory = os.path.join(os.environ["IGNITE_TASKS_QUEUE"], uuid.uuid4().hex)
    monkeypatch.setenv("IGNITE_TASKS_QUEUE", directory)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def train_objects(tmp_path):
    """`run_experiment` in this process, on the CPU, with a small classifier for what is omitted."""

    def train_with_defaults(**settings):
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(96, 4, generator=generator)
        y = (x.sum(1) > 0).long()
        defaults = {"batchsize": 16, "epoch": 3, "gpu": -1, "loader_threads": 0}
        defaults["dataset"] = TensorDataset(x[:64], y[:64]), TensorDataset(x[64:], y[64:])
        if "model" not in settings:
            torch.manual_seed(0)
            settings["model"] = ignite_tasks.Classifier(torch.nn.Linear(4, 2))
        if "optimizer" not in settings:
            settings["optimizer"] = torch.optim.SGD(settings["model"].parameters(), lr=0.1)
        no_plots = extensions.PlotReport("absent")  # drawing would take most of the time
        settings["extension"] = [*settings.get("extension", []), no_plots]
        return ignite_tasks.run_experiment(
            output_directory=tmp_path / "results", **defaults | settings
        )

    return train_with_defaults
