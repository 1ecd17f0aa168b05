import signal
import time

import psutil
import pytest
import torch
from support import (
    EXPERIMENTS,
    find_free_port,
    read_checkpoint,
    read_json,
    read_log,
    run_command,
    run_on_ranks,
    run_training,
    start_command,
    wait_for_exit,
    wait_until,
)

from ignite_tasks.distributed.rendezvous import parse_first_host


def start_under_slurm(tasks, *arguments, cwd):
    job = {"SLURM_JOB_ID": "1", "SLURM_NTASKS": str(tasks), "SLURM_JOB_NUM_NODES": "1"}
    job |= {"SLURM_JOB_NODELIST": "127.0.0.1"}
    job["MASTER_PORT"] = str(find_free_port())
    rank_variables = [
        {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)} for rank in range(tasks)
    ]
    return [
        start_command("train", *arguments, "-g", -1, cwd=cwd, env=job | variables)
        for variables in rank_variables
    ]


def assert_close_runs(run, other):
    torch.testing.assert_close(read_checkpoint(run), read_checkpoint(other))
    assert read_log(run) == [pytest.approx(entry, rel=1e-5) for entry in read_log(other)]


def test_two_ranks_match_one_process_and_sync_once_per_update(write_experiment, tmp_path):
    extra = """
    from torch.nn.parallel import DistributedDataParallel as Parallel
    forward = Parallel.forward
    def counted(self, *batch):
        print("synced" * self.require_backward_grad_sync, end="")
        return forward(self, *batch)
    Parallel.forward = counted
    """
    one = run_training(write_experiment(), cwd=tmp_path)
    (tmp_path / "env").mkdir()  # Ignite would take a file:// address with this word for env://
    env = {"TMPDIR": str(tmp_path / "env")}
    two = run_training(write_experiment(extra), "-g", "-1,-1", cwd=tmp_path, env=env, accumulate=2)
    assert_close_runs(two.run, one.run)
    assert two.stdout.count("val/main/loss") == 1 and two.stdout.count("synced") == 21
    assert len(list((tmp_path / "results").iterdir())) == 2


def test_three_slurm_tasks_with_uneven_and_empty_shards_match_one_process(
    write_experiment, tmp_path
):
    experiment = write_experiment("dataset = dataset[0], Points(5)")
    results = [wait_for_exit(task) for task in start_under_slurm(3, experiment, cwd=tmp_path)]
    assert [bool(result.stdout) for result in results] == [True, False, False]
    assert_close_runs(tmp_path / results[0].run, run_training(experiment, cwd=tmp_path).run)


def test_precise_bn_pools_all_inputs_of_all_ranks(write_experiment, tmp_path):
    extra = """
    x = torch.randn(48, 4) + torch.arange(48.0)[:, None]
    dataset = torch.utils.data.TensorDataset(x, (x[:, 0] > 24).long()), None
    model = Classifier(nn.Sequential(nn.BatchNorm1d(4, momentum=0.3), nn.Linear(4, 2)))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    class Checked(PreciseBN):
        def __call__(self, trainer):
            before = [parameter.clone() for parameter in model.parameters()]
            super().__call__(trainer)
            layer = model.network[0]
            torch.testing.assert_close(layer.running_mean, x.mean(0))
            torch.testing.assert_close(layer.running_var, x.var(0, correction=0))
            assert all(map(torch.equal, before, model.parameters())) and layer.momentum == 0.3
            assert layer.num_batches_tracked == trainer.iteration
            Path(f"checked{trainer.rank}").touch()
    extension = [Checked(6)]
    """
    for task in start_under_slurm(2, write_experiment(extra), cwd=tmp_path):
        wait_for_exit(task)
    assert len(list(tmp_path.glob("checked*"))) == 2


FAILING = """
def fail(trainer):
    if trainer.rank == 1:
        Path("failed").touch()
        {}
extension = [(fail, (2, "epoch"))]
"""


@pytest.mark.parametrize(
    ("action", "message"),
    [("raise ValueError('the first')", "the first"), ("os.kill(os.getpid(), 9)", "by SIGKILL")],
)
def test_when_one_rank_fails_the_launcher_ends_all(write_experiment, tmp_path, action, message):
    result = run_training(
        write_experiment(FAILING.format(action)), "-g", "-1,-1", cwd=tmp_path, status=1
    )
    assert time.time() - (tmp_path / "failed").stat().st_mtime < 30
    assert message in result.stderr


def test_when_one_task_fails_the_others_show_its_error(write_experiment, tmp_path):
    tasks = start_under_slurm(
        2, write_experiment(FAILING.format("raise ValueError('the first')")), cwd=tmp_path
    )
    assert all("ValueError: the first" in wait_for_exit(task, 1).stderr for task in tasks)
    assert time.time() - (tmp_path / "failed").stat().st_mtime < 30


def test_two_torchrun_nodes_train_the_video_demo(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nnodes", "2", "--master-addr", "127.0.0.1"]
    torchrun += ["--master-port", str(find_free_port()), "--node-rank"]
    arguments = ["train", EXPERIMENTS / "demo.py", "-g", -1, "--set", "epoch=3"]
    cache = {
        "IGNITE_TASKS_CACHE": str(tmp_path / "cache")
    }  # so that both ask for the clips at once
    nodes = [
        start_command(*arguments, cwd=tmp_path, env=cache, launcher=[*torchrun, rank])
        for rank in "01"
    ]
    run = tmp_path / [wait_for_exit(node) for node in nodes][0].run
    assert list((tmp_path / "results").iterdir()) == [run]
    assert read_log(run)[-1]["val/main/accuracy"] > 0.6


def test_srun_uses_an_exported_port_and_a_missing_rank_is_named(write_experiment, tmp_path):
    port = find_free_port()
    env = {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "2", "SLURM_JOB_NODELIST": "127.0.0.1"}
    env |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "MASTER_PORT": str(port)}
    env["IGNITE_TASKS_JOIN_TIMEOUT"] = "1"
    result = run_training(write_experiment(), cwd=tmp_path, env=env, status=1)
    assert "rank 1 of 2 did not arrive" in result.stderr
    assert f"127.0.0.1:{port}" in result.stderr


def test_a_signal_ends_the_wait_for_a_missing_rank(write_experiment, tmp_path):
    port = find_free_port()
    env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    process = start_command("train", write_experiment(), "-g", -1, cwd=tmp_path, env=env)
    wait_until(
        lambda: port in [c.laddr.port for c in psutil.Process(process.pid).net_connections()]
    )
    process.send_signal(signal.SIGTERM)
    wait_for_exit(process, -signal.SIGTERM, timeout=10)


@pytest.mark.parametrize(
    ("node_list", "expected"),
    [("gpu[07-09,12],login1", "gpu07"), ("a1,b2", "a1"), ("r[2,4]n[01-08].ib", "r2n01.ib")],
)
def test_the_first_slurm_host(node_list, expected):
    assert parse_first_host(node_list) == expected


@pytest.mark.slow
def test_ranks_write_a_snapshot_when_a_signal_kills_torchrun(write_experiment, tmp_path):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-port",
        str(find_free_port()),
    ]
    arguments = ["train", write_experiment(), "-g", -1, "-l", 0, "--set", "epoch=99999"]
    process = start_command(*arguments, cwd=tmp_path, launcher=torchrun)
    run = tmp_path / "results/small-00"
    wait_until(lambda: list(run.glob("snapshot*")))
    process.send_signal(signal.SIGUSR1)
    process.communicate(timeout=60)  # the ranks hold its pipes until they exit
    assert read_json(run / "run.json")["status"] == "stopped"


def test_a_layer_that_is_unfrozen_is_averaged_over_the_ranks(write_experiment, tmp_path):
    extra = """
    model.network[0].requires_grad_(False)
    extension = [(lambda trainer: model.network[0].requires_grad_(True), (1, "epoch"))]
    """
    experiment = write_experiment(extra)
    two = run_on_ranks(2, "train", experiment, "-l", 0, cwd=tmp_path)
    assert_close_runs(two.run, run_training(experiment, cwd=tmp_path).run)


def test_a_last_batch_with_fewer_samples_than_ranks_is_trained_on(write_experiment, tmp_path):
    experiment = write_experiment("dataset = torch.utils.data.DataLoader(Points(17), 8), None")
    two = run_on_ranks(2, "train", experiment, "-l", 0, cwd=tmp_path)
    assert read_log(two.run)[0]["iteration"] == 3
    assert_close_runs(two.run, run_training(experiment, cwd=tmp_path).run)


SUMMED_UPDATE = """
model.loss = nn.CrossEntropyLoss(reduction="sum")
def update_model(context, x, y):
    context.backward(loss := model(x, y)["loss"])
    context.step_optimizer()
    return loss
"""


def test_a_summed_loss_in_update_model_matches_one_process(write_experiment, tmp_path):
    arguments = (
        "train",
        write_experiment(SUMMED_UPDATE),
        "-l",
        0,
        "--set",
        "lr=0.01",
        "--set",
        "batchsize=7",
    )
    expected = read_log(run_command(*arguments, "-g", -1, cwd=tmp_path).run)
    log = read_log(run_on_ranks(2, *arguments, cwd=tmp_path).run)
    assert log == [pytest.approx(entry, rel=1e-4) for entry in expected]
