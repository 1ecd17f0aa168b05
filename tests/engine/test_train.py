import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import (
    ROOT,
    assert_same_run,
    read_checkpoint,
    read_json,
    read_log,
    run_command,
    run_training,
)

OWN_EXPERIMENT = """
import torch
from torch import nn
from torch.utils.data import TensorDataset

class Regression(nn.Linear):
    def forward(self, x, y):
        return (super().forward(x) - y).square().mean()

x = torch.randn(101, 3)
y = x.sum(1, keepdim=True)
batchsize = 10
epoch = 4
dataset = TensorDataset(x, y), TensorDataset(x[:33], y[:33])
model = Regression(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""


def test_an_experiment_without_our_imports_leaves_every_report(tmp_path):
    (tmp_path / "own.py").write_text(OWN_EXPERIMENT)
    arguments = [sys.executable, ROOT / "train.py", "own", "-g", "-1"]
    lines = subprocess.check_output(arguments, cwd=tmp_path, text=True).splitlines()
    assert lines[0] == "Run: results/own-00"
    assert lines[2:6] == [
        "Samples: training 101, validation 33",
        "Parameters: 4 trainable, 0 frozen",
        "Device: cpu, fp32, eager",
        "Updates: batch of 10, 11 per epoch, until epoch 4 (44 in all); seed 0",
    ]
    assert lines[-1] == "Result: results/own-00"
    run = tmp_path / "results/own-00"
    log = read_json(run / "log")
    assert [entry["iteration"] for entry in log] == [11, 22, 33, 44]
    assert log[-1]["val/main/loss"] < 1e-3 and log[-1]["lr"] == 0.1
    assert log[-1]["samples_per_second"] > 0 and 0 < log[-1]["data_wait"] < 1
    assert read_json(run / "run.json")["status"] == "finished"
    assert (run / "config.py").read_text() == OWN_EXPERIMENT
    assert "weight [1, 3]" in (run / "cg.dot").read_text()
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert b"val/main/loss" in next((run / "tensorboard").iterdir()).read_bytes()
    assert lines[-2] in (run / "train.log").read_text()
    files = {path.name: torch.load(path, weights_only=True) for path in run.glob("*.pt")}
    assert files.keys() == {"best.pt", "model.pt", *(f"snapshot_iter_{n}.pt" for n in (22, 33, 44))}


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ("del epoch, optimizer", [], "does not define: epoch, optimizer"),
        ("model = Classifier(nn.Linear(4, 2))", [], "parameters that are not in `model`"),
        ("hooks = [WeightDecay(1.0)]", [], "`hooks` would go unused"),
        ("scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)", [], "would go unused"),
        ("mode = ['lmt']", [], "no mode 'lmt'"),
        ("def broken(:", [], "SyntaxError"),
        ("open('absent.csv')", [], "absent.csv"),
        ("", ["--set", "widht=3"], "Did you mean 'width'?"),
        ("", ["--set", "noise=maybe"], "not true or false"),
        ("", ["--set", "weights=absent.pt"], "absent.pt does not exist"),
        ("", ["-g", "99"], "no GPU 99"),
        ("", ["--wait", "1"], "would never end"),
        ("", ["--wait", "nowhere"], "no run nowhere"),
    ],
)
def test_a_mistake_gets_one_short_message_and_leaves_no_run(
    write_experiment, tmp_path, extra, options, message
):
    result = run_training(write_experiment(extra), *options, cwd=tmp_path, status=2)
    assert message in result.stderr and "Traceback" not in result.stderr
    assert not list(tmp_path.glob("results/*"))


def test_variants_and_set_reach_the_base_and_frozen_source_outlives_it(write_experiment, tmp_path):
    write_experiment("import helper\nextension = [helper.observe]")
    (tmp_path / "helper.py").write_text("def observe(trainer): trainer.observation['seven'] = 7")
    (tmp_path / "variant.py").write_text("from small import *\nlr = 2 * 0.01\nepoch = 1")
    run = run_training("variant.py", cwd=tmp_path, width=3, noise="false").run
    assert [(entry["lr"], entry["seven"]) for entry in read_log(run)] == [(0.02, 7)]
    assert read_checkpoint(run)["network.2.weight"].shape == (2, 3)
    for path in tmp_path.glob("*.py"):
        path.write_text("raise SystemExit('edited')")
    run_command("train", "--resume", run, "-g", -1, "--set", "epoch=2", "--set", "lr=1e-3", cwd=run)
    assert [(entry["lr"], entry["seven"]) for entry in read_log(run)] == [(0.02, 7), (1e-3, 7)]
    assert read_json(run / "run.json")["settings"]["lr"] == 1e-3


def test_a_variant_cannot_compute_what_the_base_has_used(write_experiment, tmp_path):
    write_experiment()
    (tmp_path / "variant.py").write_text("from small import *\nlr = lr / 2")
    assert "already used `lr`" in run_training("variant.py", cwd=tmp_path, status=2).stderr


def test_check_updates_validates_and_deletes_only_closed_files(write_experiment, tmp_path):
    extra = """
    import shutil, psutil
    def remove_tree(path, *arguments, remove=shutil.rmtree, **options):
        open_paths = [file.path for file in psutil.Process().open_files()]
        if ".check-" in str(path):
            print("open files:", [name for name in open_paths if name.startswith(str(path))])
        remove(path, *arguments, **options)
    shutil.rmtree = remove_tree
    def print_state(trainer):
        print("state:", trainer.iteration, "val/main/loss" in trainer.observation, trainer.out)
    extension = [(print_state, (1, "epoch"))]
    """
    result = run_training(write_experiment(extra), "--check", cwd=tmp_path)
    (line,) = [line for line in result.stdout.splitlines() if line.startswith("state:")]
    _, iteration, has_validated, directory = line.split()
    assert (iteration, has_validated) == ("2", "True")
    assert "Check passed" in result.stdout
    assert "open files: []" in result.stdout
    assert not Path(directory).parent.exists()
    assert not (tmp_path / "results").exists()


def test_check_fails_if_the_snapshot_does_not_load(write_experiment, tmp_path):
    extra = """
    class Broken(Extension):
        def state_dict(self):
            return {"old_key": 1}
        def load_state_dict(self, state):
            state["new_key"]
    extension = [Broken()]
    """
    assert (
        "new_key" in run_training(write_experiment(extra), "--check", cwd=tmp_path, status=1).stderr
    )


def test_draws_repeat_for_a_seed_whatever_the_loaders(write_experiment, tmp_path):
    runs = [
        run_training(write_experiment(), "-l", count, cwd=tmp_path, noise=True).run
        for count in (0, 2)
    ]
    assert_same_run(*runs)
    assert read_log(
        run_training(write_experiment(), cwd=tmp_path, noise=True, seed=1).run
    ) != read_log(runs[0])


def test_draws_differ_across_samples_ranks_and_epochs(write_experiment, tmp_path):
    extra = """
    def record(self, index):
        with open("draws", "a") as file:
            print(random.random(), np.random.rand(), torch.rand((), dtype=float).item(), file=file)
        return self.x[index], 0
    Points.__getitem__ = record
    dataset = dataset[0], None
    """
    run_training(write_experiment(extra), "-g", "-1,-1", "-l", 2, cwd=tmp_path)
    draws = (tmp_path / "draws").read_text().split()
    assert len(draws) == len(set(draws)) == 3 * 3 * 56


@pytest.mark.parametrize("weighted", [False, True])
def test_micro_batches_match_one_batch_under_a_schedule(write_experiment, tmp_path, weighted):
    extra = "extension = [Schedule(Cosine(20, 'iteration'))]\nhook = [GradientClipping(0.5)]"
    if weighted:
        extra += """
def forward(x, y):
    weights = 1 + 3 * y
    losses = nn.functional.cross_entropy(model.network(x), y, reduction="none")
    return {"loss": ((losses * weights).sum() / weights.sum(), weights.sum())}
model.forward = forward"""
    whole, split = (
        run_training(write_experiment(extra), cwd=tmp_path, accumulate=n).run for n in (1, 3)
    )
    torch.testing.assert_close(read_checkpoint(whole), read_checkpoint(split))
    assert read_log(split) == [pytest.approx(entry, rel=1e-5) for entry in read_log(whole)]


def test_validation_changes_no_weight_and_frozen_bn_stays_frozen(write_experiment, tmp_path):
    frozen = (
        "model.network[1].eval()\nextension = [PreciseBN(2), Evaluator(trigger=(2, 'iteration'))]"
    )
    scored = run_training(write_experiment(frozen), "-l", 0, cwd=tmp_path, noise=True).run
    plain = run_training(
        write_experiment("model.network[1].eval()\ndataset = dataset[0], None"),
        cwd=tmp_path,
        noise=True,
    )
    torch.testing.assert_close(read_checkpoint(scored), read_checkpoint(plain.run), rtol=0, atol=0)
    assert not read_checkpoint(scored)["network.1.running_mean"].any()


def test_a_change_to_the_dataset_reaches_the_next_batch(write_experiment, tmp_path):
    extra = """
    Points.__getitem__ = lambda self, index: (self.x[index], self.mark[0], os.getpid())
    Points.order = lambda self, epoch, batchsize, rng: [[0, 1]] * (2 + epoch)
    dataset = dataset[0], None
    dataset[0].mark = np.zeros(1)
    model.forward = lambda x, m, p: {"loss": model.network(x).sum(), "mark": m[0], "pid": p[0]}
    def mark(trainer):
        dataset[0].mark[0] = trainer.iteration
    extension = [(mark, ManualScheduleTrigger([2, 3], "iteration")), LogReport((1, "iteration"))]
    """
    log = read_log(run_training(write_experiment(extra), "-l", 1, cwd=tmp_path).run)
    assert [entry["main/mark"] for entry in log] == [0, 0, 2, 3, 3, 3, 3, 3, 3]
    assert [entry["epoch"] for entry in log] == [0, 1, 1, 1, 2, 2, 2, 2, 3]
    assert len({entry["main/pid"] for entry in log[3:]}) == 1  # not restarted without need


def test_every_on_error_and_finalize_runs_once(write_experiment, tmp_path):
    extra = """
    class Noisy:
        def __call__(self, trainer):
            1 / 0
        def on_error(self, trainer, error, traceback):
            print("on_error", type(error).__name__)
            raise KeyError
        def finalize(self):
            print("finalize")
            raise KeyError
    extension = [Noisy(), Noisy()]
    """
    result = run_training(write_experiment(extra), cwd=tmp_path, status=1)
    assert result.stdout.count("on_error ZeroDivisionError") == result.stdout.count("finalize") == 2
    assert "small.py" in result.stderr and "1 / 0" in result.stderr
    assert read_json(result.run / "run.json")["status"] == "failed"


def test_a_non_finite_loss_is_named_and_spares_the_snapshots(write_experiment, tmp_path):
    extra = """
    Points.describe = lambda self, index: f"point{index}"
    def spoil(trainer):
        model.network[0].bias.data.fill_(float("nan"))
    extension = [(spoil, ManualScheduleTrigger(9, "iteration"))]
    extension += [Snapshot(keep=1, trigger=(4, "iteration"))]
    """
    result = run_training(write_experiment(extra), cwd=tmp_path, status=1)
    assert "loss is nan at update 10" in result.stderr and result.stderr.count("point") == 8
    assert [path.name for path in result.run.glob("snapshot*")] == ["snapshot_iter_8.pt"]


def test_early_stopping_keeps_the_best_weights(write_experiment, tmp_path):
    extra = """
    def score(trainer):
        trainer.observation["score"] = [1, 3, 3, 2, 9][trainer.epoch - 1]
    best = "score", "max"
    extension = [(score, (1, "epoch")), EarlyStopping(patience=2)]
    """
    run = run_training(write_experiment(extra), cwd=tmp_path, epoch=5).run
    assert len(read_log(run)) == 4
    second = read_checkpoint(run, "snapshot_iter_14.pt")["model"]
    torch.testing.assert_close(read_checkpoint(run, "best.pt"), second, rtol=0, atol=0)


def test_weights_load_from_wrapped_models_and_missing_ones_are_refused(write_experiment, tmp_path):
    run = run_training(write_experiment(), cwd=tmp_path).run
    state = read_checkpoint(run)
    for prefix, drop in (("module._orig_mod.", ""), ("_orig_mod.module.", "network.")):
        renamed = {prefix + key.removeprefix(drop): value for key, value in state.items()}
        torch.save({"state_dict": renamed}, tmp_path / "wrapped.pth")
        scored = run_command(
            "evaluate", run, "--weights", "wrapped.pth", "-g", -1, cwd=tmp_path
        ).run
        assert read_json(scored)["val/main/loss"] == read_log(run)[-1]["val/main/loss"]
    assert not (run / "evaluation.json").exists()
    torch.save({"0.bias": torch.zeros(8)}, tmp_path / "part.pth")
    assert (
        "lacks 3"
        in run_training(write_experiment(), cwd=tmp_path, weights="part.pth", status=2).stderr
    )


def test_slow_loading_is_pointed_out_once(write_experiment, tmp_path):
    experiment = write_experiment("Points.loading_advice = 'Use the faster copy.'")
    result = run_training(experiment, "-l", 0, cwd=tmp_path, pause=0.01)
    assert result.stderr.count("waiting for data") == 1
    assert "Use the faster copy." in result.stderr
